"""The run folder's files, lock and identity. It takes one run, and refuses any other by naming the difference."""

import json
import secrets
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any

from skylift.checkpoint import export_files
from skylift.checkpoint.inputs import RunInputs
from skylift.checkpoint.storage_groups import StorageGroups
from skylift.config import Config, yaml_file
from skylift.config.changed import DEFAULTS
from skylift.config.values import FIELDS, flag, flatten
from skylift.console import say, warn
from skylift.distributed.world import World
from skylift.errors import SkyliftError, first_line
from skylift.files import fingerprint, lock_output, read_versioned, verify_checksum, with_checksum, write_text

VERSION = 2  # which adds "inputs", "export_files" and a checksum
_OWN_FILES = ("metrics.jsonl", "checkpoints", "model", "exports", "rollouts", "config.yaml")
# With those, all that a run writes. Only --overwrite needs to know, and it removes run.json last.
_FURTHER_FILES = (
    "model-int[48] tensorboard reference.dat usage.jsonl profile modules evals samples .budget-v1-* run.json"
)
_LENGTH = ("steps", "epochs")  # compared as the number of steps that they come to


class RunFolder:
    def __init__(self, path: Path, world: World) -> None:
        self.path, self._world = path, world
        self.exports = path / "exports"
        self.rollouts = path / "rollouts"
        self.samples = path / "samples"
        self.model = path / "model"
        self.checkpoints = path / "checkpoints"
        self.metrics = path / "metrics.jsonl"
        self.tensorboard = path / "tensorboard"
        self.reference = path / "reference.dat"
        self._record_file = path / "run.json"
        self._record: dict[str, Any] = {}
        self._asked_steps: int | None = None  # the length that was asked for, as the record would have it
        self.was_exported = False  # whether the run had ended with an export, even if that is no longer whole

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Also finds which ranks share storage: each writer leaves a note, and its readers share its folder."""
        world, note = self._world, self.path / ".keeper"
        job = self._job = world.all_gather_object(secrets.token_hex(8))[0]
        refusal = f"another run is writing to {self.path}. Stop it, or choose another --output."

        def writer() -> int | None:
            words = note.read_text().split() if note.exists() else []
            return int(words[1]) if words[:1] == [job] else None

        with ExitStack() as stack:
            for turn in (world.rank == 0, world.local_rank == 0)[: world.size]:
                with world.propagate_errors():
                    if turn and writer() is None:
                        stack.callback(lock_output(self.path / ".lock", self.path, refusal).release)
                        stack.callback(note.unlink, missing_ok=True)
                        write_text(note, f"{job} {world.rank}")
            writers = world.all_gather_object(writer())
            if None in writers:
                raise SkyliftError(
                    f"rank {writers.index(None)} does not see {self.path} as its machine's first rank does."
                )
            self.storage = StorageGroups(world, writers)
            yield
            world.all_gather_object()

    def clear(self, config: Config) -> None:
        """`--overwrite`: delete what a run has written here. Other files stay, and so does a folder that has no run."""
        with self._world.propagate_errors():
            patterns = (*_OWN_FILES, *_FURTHER_FILES.split()) if self._record_file.exists() else ()
            doomed = [path for pattern in patterns for path in self.path.glob(pattern)]
            for key, value in flatten(config).items():
                for name in value if isinstance(value, tuple) else [value]:
                    path = Path(name.removeprefix("model:")) if isinstance(name, str) and key != "output" else Path()
                    inside = path.is_absolute() and any(path.resolve().is_relative_to(x.resolve()) for x in doomed)
                    if inside or (
                        doomed and key in ("fork", "rl.replay") and name and path.resolve() == self.path.resolve()
                    ):
                        raise SkyliftError(f"--overwrite would delete {flag(key)} {name}. Choose another --output.")
        with self._world.propagate_errors():
            for path in doomed if self.storage.is_writer else ():
                shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
        if doomed:
            say(f"Deleted the run in {self.path}.")

    def check(self, config: Config, steps: int | None, inputs: RunInputs) -> None:
        """Fail unless the folder is free or holds this run, and warn of the changes that a run can go on with."""
        # These may differ by machine.
        paths = dict.fromkeys(("model", "data.files", "rl.reward", "rl.tools", "rl.agent", "rl.env", "loss"))
        paths |= dict.fromkeys(("fork", "distill.teacher", "distill.tokenizer"))
        self._selection = [config.checkpoint.best, config.early_stop]
        view = fingerprint([_identity(config) | paths, steps, inputs.same_on_all_ranks()])
        views = self._world.all_gather_object(view)
        if odd := [rank for rank, view in enumerate(views) if view != views[0]]:
            raise SkyliftError(
                f"rank {odd[0]} has other options, data or weights than rank 0. Give every machine the same."
            )
        with self._world.propagate_errors():
            warnings = self._check(config, steps, inputs) if self.storage.is_writer else []
        for warning in dict.fromkeys(chain(*self._world.all_gather_object(warnings))):
            warn(warning)

    def _check(self, config: Config, steps: int | None, inputs: RunInputs) -> list[str]:
        if not self._record_file.exists():
            for name in _OWN_FILES:
                if (self.path / name).exists():
                    raise SkyliftError(
                        f"{self.path} already has a {name} of its own, and no run.json. Choose another --output."
                    )
            return []
        try:
            self._record = record = read_record(self.path)
            changes = inputs.compare(record, self._record_file.stat().st_mtime)
            if changes.data_is_reread and steps and self._has_same_epochs(config):
                steps = record["steps"]  # The same epochs may now come to more steps, or to fewer.
            differences = _other_options(record, config) or changes.refusals
            if steps is not None and steps < record["steps"]:
                differences.append(f"--steps is {record['steps']} there and {steps} here")
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise SkyliftError(
                f"{self._record_file} is damaged or was edited ({first_line(error)}). Restore it. Or export the newest "
                f"checkpoint with `skylift convert --model {self.path}`, and train from that into another --output."
            ) from None
        self._asked_steps = steps
        if not (
            self.checkpoints.exists() or self.model.exists() or (self.metrics.exists() and self.metrics.stat().st_size)
        ):
            if differences:  # The run that never took a step gives way, and so must what it has computed.
                self.reference.unlink(missing_ok=True)
                self._record = {}
            return []
        if differences:
            raise SkyliftError(
                f"{self.path} holds a different run: {'; '.join(differences)}. "
                "Choose another --output, or repeat that run's options and inputs to resume it. --fork goes on from it "
                "with other options, and --overwrite deletes it."
            )
        if self.model.exists() and not any(self.checkpoints.glob("step-*")):
            if not self._has_ended():
                raise SkyliftError(
                    f"{self.path} holds a trained model but no checkpoint, so that run cannot go on. "
                    f"Train from --model {self.model} into another --output."
                )
            if fault := self._export_fault(self.model):
                raise SkyliftError(
                    f"{fault}, and {self.path} has no checkpoint to export it from. "
                    "Restore it, or train again into another --output."
                )
        return changes.warnings

    def _has_same_epochs(self, config: Config) -> bool:
        file = self.path / "config.yaml"
        return not config.steps and (not file.exists() or yaml_file.load(file).get("epochs") == config.epochs)

    def is_finished(self, integers: str) -> bool:
        """Whether the run has taken its steps, and its exports are whole. Rank 0's storage has those."""
        ended = self._world.rank == 0 and self._has_ended()
        faults = map(self._export_fault, self.final_exports(integers).values() if ended else ())
        self.was_exported, fault = self._world.all_gather_object((ended, next(filter(None, faults), None)))[0]
        if fault:
            warn(f"{fault}. The model is exported from the checkpoint.")
        return self.was_exported and not fault

    def final_exports(self, integers: str) -> dict[str, Path]:
        """The folders that a run ends by writing, by the integer type of their weights."""
        return {"none": self.model} | ({} if integers == "none" else {integers: self.path / f"model-{integers}"})

    def note_budget(self, setting: str, tokens: int) -> None:
        """Several ranks may do this at once, so the file is empty and its name holds the values."""
        (self.path / f".budget-v1-{setting}-{tokens}").touch()

    def budget_that_fits(self, setting: str) -> int:
        notes = [file.name.rpartition("-")[2] for file in self.path.glob(f".budget-v1-{setting}-*")]
        return min(self._world.all_gather_object(min(map(int, filter(str.isdecimal, notes)), default=2**62)))

    def _has_ended(self) -> bool:
        same_choice = self._record.get("selection", [None, None]) == self._selection
        return same_choice and self._asked_steps is not None and self._record.get("exported") == self._asked_steps

    @property
    def recorded_steps(self) -> int:
        """The length that the run had when it last started, or 0. Only rank 0 is sure to know."""
        return self._record.get("steps", 0)

    def _export_fault(self, folder: Path) -> str | None:
        if "export_files" not in self._record:
            options = self._record["options"]
            return export_files.fault_without_list(folder, options["method"], bool(options["lora.rank"]))
        return export_files.fault(folder, self._record["export_files"].get(folder.name))

    def begin(self, config: Config, steps: int | None, inputs: RunInputs) -> None:
        with self._world.propagate_errors():
            if self.storage.is_writer:
                # Trackers know the run by this. A record without one is older, and its id came from these paths.
                older = fingerprint([config.output, config.model, config.data.files])
                self.run_id = self._record.get("id", older) if self._record else self._job
                self._update(
                    version=VERSION,
                    id=self.run_id,
                    options=_identity(config),
                    steps=steps or self._record.get("steps", 0),
                    **inputs.record(),
                )
                write_text(self.path / "config.yaml", yaml_file.dump(config.updated({"overwrite": False})))

    def mark_exported(self, step: int | None, integers: str, model_step: int) -> None:
        """`step` is the planned length if the run is over, and `model_step` the step whose weights were exported."""
        if self._world.rank == 0:
            sizes = {folder.name: export_files.sizes(folder) for folder in self.final_exports(integers).values()}
            self._update(exported=step, export_files=sizes, model_step=model_step, selection=self._selection)

    def _update(self, **changes: Any) -> None:
        self._record |= changes
        write_text(self._record_file, with_checksum(self._record))


def read_record(folder: Path) -> dict[str, Any]:
    """A run's run.json. Raises ValueError if it is damaged or was edited."""
    record = read_versioned(folder / "run.json", VERSION)
    verify_checksum(record, required=record["version"] >= 2)
    return record


def recorded_options(record: dict[str, Any]) -> dict[str, Any]:
    """An option that was added since the run began had its default."""
    return json.loads(json.dumps(DEFAULTS)) | record["options"]


def recorded_precision(config: Config) -> dict[str, str]:
    """What the run in `config.output` took for the types that `config` leaves open, if it has a checkpoint."""
    folder = Path(config.output).expanduser()
    with suppress(OSError, KeyError, TypeError, ValueError, SkyliftError):  # `RunFolder.check` reports any damage.
        options = recorded_options(read_record(folder))
        if options["precision"] in ("fp32", "bf16") and any((folder / "checkpoints").glob("step-*")):
            return {key: options[key] for key in ("precision", "export_dtype") if getattr(config, key) == "auto"}
    return {}


def _identity(config: Config) -> dict[str, Any]:
    """The options that make a run what it is, as JSON holds them."""
    values = {key: value for key, value in flatten(config).items() if not FIELDS[key].metadata["free"]}
    return json.loads(json.dumps({key: value for key, value in values.items() if key not in _LENGTH}))


def _other_options(record: dict[str, Any], config: Config) -> list[str]:
    stored = recorded_options(record)
    return [
        f"{flag(key)} is {json.dumps(stored[key])} there and {json.dumps(value)} here"
        for key, value in _identity(config).items()
        if stored[key] != value
    ]
