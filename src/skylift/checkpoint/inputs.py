"""What a run reads besides its options: models, data and the user's code. A resume compares them with its record."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from skylift.config import Config
from skylift.config.rl_rules import JUDGE
from skylift.data import origin
from skylift.data.cache import files_checksum
from skylift.data.loader import DataLoader
from skylift.engine.base_trainer import BaseTrainer
from skylift.models.fingerprint import ModelFingerprint


@dataclass
class Changes:
    refusals: list[str] = field(default_factory=list)  # with any of these it is another run
    warnings: list[str] = field(default_factory=list)
    data_is_reread: bool = False  # whether the same files now give other tokens


@dataclass(frozen=True)
class RunInputs:
    contents: dict[str, str]  # fingerprints of a sample of the weights, and of the data's tokens
    models: dict[str, ModelFingerprint]  # by the prefix of their entries in a checkpoint
    data: list[dict[str, Any]]  # the manifests of its parts
    samples: int  # in an epoch
    entries: list[Path]  # of --data
    editable: dict[str, str]  # checksums of what people mend mid-run: rewards, tools, loss and generation config

    @classmethod
    def of(cls, config: Config, trainers: Mapping[str, BaseTrainer], data: DataLoader | None) -> "RunInputs":
        functions = filter(None, [config.loss, config.rl.agent, config.rl.env])
        names = [*(x for x in config.rl.reward if not x.startswith(JUDGE)), *config.rl.tools, *functions]
        paths = (x.removeprefix("model:") if x.startswith("model:") else x.rpartition(":")[0] for x in names)
        models = {prefix: trainer._model_fingerprint() for prefix, trainer in trainers.items()}
        generation = [str(file.with_name("generation_config.json")) for file in models[""].config_files[:1]]
        editable = {path: _files(Path(path).expanduser()) for path in (*paths, *generation) if path}
        return cls(
            {"model": trainers[""]._fingerprint, **({"data": data._fingerprint} if data else {})},
            models,
            data._manifests if data else [],
            len(data) if data else 0,
            list(map(Path, config.data.files)),
            {path: files_checksum(config.data, files) for path, files in editable.items() if files},
        )

    def record(self) -> dict[str, Any]:
        """Its entries in run.json. Version 1 had only the first."""
        models = {prefix: model.values for prefix, model in self.models.items()}
        data = origin.describe(self.data) | {"samples": self.samples}
        return {"contents": self.contents, "inputs": {"models": models, "data": data, "editable": self.editable}}

    def same_on_all_ranks(self) -> Any:
        values = [model.values for model in self.models.values()]
        models = [(x["configs"], x["weights"], x["tokenizer"]["vocabulary"]) for x in values]
        return self.contents, models, origin.describe(self.data)["prepared"]

    def compare(self, record: dict[str, Any], since: float, models_only: bool = False) -> Changes:
        """`since` is when `record` was written. It stands in for the checksums that version 1 lacks."""
        changes, recorded = Changes(), record["inputs"] if record["version"] >= 2 else None
        for prefix, model in self.models.items():
            then = recorded and recorded["models"].get(prefix)
            change = model.change_since(then) if then else None
            if not prefix and record["contents"]["model"] != self.contents["model"]:
                change = change or "its weights differ"
            if change:
                changes.refusals.append(f"the {prefix.rstrip('/') or 'model'} has changed since ({change})")
            files = [] if recorded else [*model.config_files, *model.tokenizer_files, *model.weight_files]
            changes.warnings += [
                f"{file} is newer than run.json, whose format has no checksum of it. If its content has changed, "
                "this is no longer the same run."
                for file in origin.newer(files, since)[:1]
            ]
        for path, value in self.editable.items():
            if recorded["editable"].get(path, value) != value if recorded else origin.newer(_files(Path(path)), since):
                changes.warnings.append(f"{path} has changed since the run last started. It is used as it is now.")
        if "data" in self.contents and not (changes.refusals or models_only):
            self._compare_data(record["contents"].get("data"), recorded and recorded["data"], since, changes)
        return changes

    def _compare_data(
        self, content: str | None, recorded: dict[str, Any] | None, since: float, changes: Changes
    ) -> None:
        now = origin.describe(self.data)
        if content == self.contents["data"]:
            # The fingerprint of the tokens has only a sample of a Megatron set's.
            pairs = zip(recorded["prepared"], now["prepared"], strict=False) if recorded else ()
            if any(old[1] and new[1] and old != new for old, new in pairs):
                changes.refusals.append("the data has changed since (its tokens differ)")
            return
        if content is None:
            change: str | None = "the run had none"
        elif recorded:
            change = origin.change(recorded, self.data, since)
        else:
            change = origin.unrecorded_change(content, self.data, self.entries, self.models[""].tokenizer_files, since)
        if change:
            changes.refusals.append(f"the data has changed since ({change})")
            return
        changes.data_is_reread = True
        changes.warnings.append(self._reread_warning(recorded, now["reading"]))

    def _reread_warning(self, recorded: dict[str, Any] | None, reading: int) -> str:
        files = "its files are the same" if recorded else "its files show no change"
        if recorded and recorded["reading"] == reading:
            cause = "a tool's schema, a date in the template or a library has changed"
        else:
            cause = "this version of Skylift reads them in a corrected way"
        warning = (
            f"the data now gives other tokens than the run has trained on: {files}, but {cause}. "
            "Further steps take the new tokens, from the same position."
        )
        effect = "this epoch may repeat or miss some, and --data.validation holds out others."
        if not recorded:
            return f"{warning} If the number of samples has changed, {effect}"
        if recorded["samples"] != self.samples:
            return f"{warning} There were {recorded['samples']:,} samples and are {self.samples:,}, so {effect}"
        return warning


def _files(path: Path) -> list[Path]:
    return sorted(file for file in (path.iterdir() if path.is_dir() else [path]) if file.is_file())
