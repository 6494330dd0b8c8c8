"""A run's data: which samples each step takes, and which are held out for validation."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

from skylift.config import DataConfig, MediaConfig, mix
from skylift.console import say, warn
from skylift.data.dataset import TokenizedData, open_entries
from skylift.data.order import ConcatSamples, SampleOrder, Samples
from skylift.data.read_options import ReadOptions
from skylift.data.rows.schemas import KIND_NAMES
from skylift.data.stream import Stream
from skylift.errors import SkyliftError
from skylift.files import fingerprint
from skylift.types import weighted_mean

# What to suggest for data of a kind that the recipe does not take.
ADVICE = {
    "chats": "Use --method sft or distill.",
    "documents": "Use --method sft, pretrain or distill.",
    "captions": "Use --method sft, pretrain or distill.",
    "pairs": "Use --method sft, dpo, reward or distill.",
    "labelled": "Use --method sft, dpo, reward or distill.",
    "steps": "Use --method reward.",
    "prompts": "Use --method grpo, dapo, ppo or distill. Or map their answers with --data.columns answer=YOURS.",
}


@dataclass(frozen=True)
class Batching:
    """How a stream of samples is shuffled and cut into steps. Without `steps`, the length is `epochs`, or one."""

    batch_size: int
    steps: int | None
    epochs: float | None
    seed: int
    shuffle: bool
    ramp: tuple[int, ...] = ()  # the first batch size, its increment, and the samples after which it is `batch_size`

    def size_at(self, position: int) -> tuple[int, int | None]:
        """The size of a step that starts after `position` samples, and from where it is larger, as in Megatron."""
        if not self.ramp or position >= self.ramp[2]:
            return self.batch_size, None
        start, increment, samples = self.ramp
        increments = (self.batch_size - start) // increment
        done = position * increments // samples
        return start + done * increment, -(-(done + 1) * samples // increments)

    def end_of(self, position: int, steps: int) -> int:
        """The position after `steps` steps from `position`."""
        return self.starts(position, steps)[-1].stop if steps else position

    def starts(self, position: int, steps: int | None, limit: int = 0, fill: bool = False) -> list[range]:
        """Where steps start, with a range for each batch size: `steps` of them or, if None, up to sample `limit`.

        The last step before the limit is short, unless it is to `fill` its batch.
        """
        runs: list[range] = []
        while position < limit if steps is None else steps > 0:
            size, grows_at = self.size_at(position)
            count = -(-(limit - position) // size) if steps is None else steps
            count = min(count, -(-(grows_at - position) // size)) if grows_at else count
            stop = position + count * size
            runs.append(range(position, stop if fill or steps else min(stop, limit), size))
            position, steps = stop, steps and steps - count
        return runs


@dataclass(eq=False)
class DataLoader:
    """An endless stream of samples in a seeded order, and a position in it. `load_data` makes one.

    Every rank reads the same samples, and the trainer divides them. A `Run` with this loader saves its position.
    """

    _order: SampleOrder
    _validation: Samples
    _batching: Batching
    _kinds: dict[str, str]  # of each source, by its name
    _fingerprint: str
    _longest: int = 0
    _stop_ids: list[int] = field(default_factory=list)
    _has_media: bool = False
    _manifests: list[dict[str, Any]] = field(default_factory=list)  # of the parts of the training data
    _opened: Any = None  # the model's source and the ReadOptions, so that a trainer need not open them again
    position: int = 0  # how many samples have been taken
    _validation_sizes: dict[str, int] = field(default_factory=dict)  # by the source's name, if there are several
    _stream: Stream | None = None

    def __len__(self) -> int:
        """The number of samples in one epoch."""
        return self._order.epoch

    @property
    def kind(self) -> str:
        """What the rows hold: chats, documents, captions, pairs, labelled, steps, prompts or pictures."""
        return next((kind for kind in self._kinds.values() if kind != "documents"), "documents")

    def require(self, kinds: Collection[str], purpose: str, *, mixed: bool = True) -> None:
        """Fail unless every source holds one of `kinds` and, without `mixed`, all hold the same."""
        (first, first_kind), *_ = self._kinds.items()
        for name, kind in self._kinds.items():
            if kind not in kinds:
                raise SkyliftError(f"{name} holds {KIND_NAMES[kind]}, which {purpose} cannot train on. {ADVICE[kind]}")
            if kind != first_kind and not mixed:
                raise SkyliftError(
                    f"{first} holds {KIND_NAMES[first_kind]} and {name} holds {KIND_NAMES[kind]}, "
                    "which take different losses. Train on one kind at a time."
                )

    def samples(self, start: int, count: int) -> list[Any]:
        """The samples from position `start` on. It does not move the position."""
        return self._order.samples(start, count)

    def next_batch(self) -> list[Any]:
        """The next `batch_size` samples, or fewer on a ramp. After the last epoch the stream goes on, shuffled anew."""
        size = self._batching.size_at(self.position)[0]
        self.position += size
        return self.samples(self.position - size, size)

    def remaining_batches(self, steps_done: int) -> Iterator[list[Any]]:
        """The batches from the present position to the end of `steps` or `epochs`. It does not move the position."""
        runs = self._starts(steps_done, self.position)
        return (self.samples(start, min(run.step, run.stop - start)) for run in runs for start in run)

    def validation_batches(self) -> Iterator[list[Any]]:
        """The held-out samples, `batch_size` at a time. A batch never spans two sources."""
        return (batch for _, batch in self._validation_by_source())

    def validation_metrics(self, evaluate: Callable[[list[Any]], Mapping[str, float]]) -> dict[str, float]:
        """The mean of `evaluate(batch)` over the held-out samples and, of several sources, each one's "loss/NAME"."""
        results = [(name, evaluate(batch)) for name, batch in self._validation_by_source()]
        metrics = weighted_mean(x for _, x in results)
        for name in self._validation_sizes if "loss" in metrics else ():
            metrics[f"loss/{name}"] = weighted_mean(x for source, x in results if source == name)["loss"]
        return metrics

    def _validation_by_source(self) -> Iterator[tuple[str, list[Any]]]:
        end, size = 0, self._batching.batch_size
        for name, count in (self._validation_sizes or {"": len(self._validation)}).items():
            indices, end = range(end, end + count), end + count
            for start in range(0, count, size):
                yield name, [self._validation[x] for x in indices[start : start + size]]

    def state_dict(self) -> dict[str, int]:
        return {"position": self.position}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.position = state["position"]

    def _starts(self, steps_done: int, position: int) -> list[range]:
        """Where each remaining step starts. Only epochs over rows can end in a short step: windows of text fill it."""
        batching = self._batching
        if batching.steps:
            return batching.starts(position, batching.steps - steps_done)
        return batching.starts(
            position, None, max(1, round((batching.epochs or 1) * len(self))), self.kind == "documents"
        )

    def _steps_left(self, steps_done: int, position: int) -> int:
        return sum(map(len, self._starts(steps_done, position)))

    def _next_size(self, steps_done: int, position: int) -> int:
        """How many samples the next step takes, or 0 if the run is over."""
        runs = self._starts(steps_done, position)
        return min(runs[0].step, runs[0].stop - position) if runs else 0


def open_loader(
    entries: list[Any], held_out: tuple[str, ...], reading: ReadOptions, batching: Batching, media: MediaConfig
) -> DataLoader:
    """Tokenises `entries` unless the cache has them, and says what became of their rows."""
    sources, options = open_entries(entries, reading), reading.options
    parts = [part for source in sources for part in source]
    held_out_sources = open_entries(held_out, reading, training=False)
    every = parts + [part for source in held_out_sources for part in source]
    report(every)
    for part in every:
        if not len(part.samples):
            raise SkyliftError(
                f"{part.name} gives no samples: no answer to learn from lies within --max-length {reading.max_length}. "
                "Raise it, or look at the rows with `skylift inspect`."
            )
    training, validation = [], [ConcatSamples([part.samples for part in x]) for x in held_out_sources]
    for source in sources:
        size = sum(len(part.samples) for part in source)
        splits = [_split(part, options, size) for part in source]
        training.append(ConcatSamples([kept for kept, _ in splits]))
        validation += [ConcatSamples([held for _, held in splits])] if options.validation else []
    names = _short_names([str(entry) for entry in held_out or entries])
    changes = mix.changes(options)
    weights = options.weights or (tuple(map(len, training)) if changes else ())
    order = SampleOrder(training, weights, batching.seed, batching.shuffle, media.together)
    contents = [fingerprint([part.manifest["content"] for part in source]) for source in sources]
    longest = max(reading.max_length if part.kind == "documents" else int(part.lengths.max()) for part in every)
    stop_ids = [stop for part in parts for stop in part.manifest.get("stop_ids", ())]
    if any(part.kind == "documents" for part in parts) and reading.tokenizer.eos_token_id is not None:
        stop_ids.append(reading.tokenizer.eos_token_id)
    return DataLoader(
        order,
        ConcatSamples(validation),
        batching,
        {part.name: part.kind for part in every},
        fingerprint([part.manifest["content"] for part in parts]),
        min(longest, reading.max_length),
        list(dict.fromkeys(stop_ids)),
        bool(reading.processor) if reading.raw_rows else has_media(every, media),
        [part.manifest for part in parts],
        _validation_sizes=dict(zip(names, map(len, validation), strict=True)) if len(validation) > 1 else {},
        _stream=Stream(order, list(zip(contents, map(len, training), strict=True)), changes, batching.end_of),
    )


def _short_names(entries: list[str]) -> list[str]:
    """Each file's or folder's name, numbered where two would be the same."""
    names = [re.sub(r"[^\w.-]+", "_", PurePath(x).name.partition(".")[0]).strip("_") or "data" for x in entries]
    return [name if names.count(name) == 1 else f"{name}.{number}" for number, name in enumerate(names, 1)]


def report(parts: list[TokenizedData]) -> None:
    for part in parts:
        say(part.summary())
        for note in part.warnings():
            warn(note)


def has_media(parts: list[TokenizedData], options: MediaConfig) -> bool:
    """Also objects to an option for media of a kind that the data does not have."""
    kinds = {kind for part in parts for kind in part.manifest.get("media_kinds", ())}
    for name, value in vars(options).items():
        needs_video = name.startswith("video_")
        if value != getattr(MediaConfig(), name) and not ("video" in kinds if needs_video else kinds):
            needs = "video" if needs_video else "images, video or audio"
            message = f"--media.{name.replace('_', '-')} has no effect here: it needs data with {needs}."
            # Other trainers' configs set these whatever their data is, and a translation cannot see the data.
            if not (needs_video or name.endswith("_pixels") or (name == "freeze" and "language" not in value)):
                raise SkyliftError(message)
            warn(message)
    return bool(kinds)


def _split(part: TokenizedData, options: DataConfig, source_size: int) -> tuple[Any, Any]:
    if not options.validation:
        return part.samples, ()
    return part.samples.split(held_out_count(part.name, len(part.samples), options.validation, source_size))


def held_out_count(name: str, size: int, wanted: float, source_size: int) -> int:
    """`wanted` is a share, or a count for the whole source, of which this part takes its share."""
    count = max(1, round(wanted * size if wanted < 1 else wanted * size / source_size))
    if count >= size:
        raise SkyliftError(f"--data.validation would hold out all {size} samples of {name}. Lower it.")
    return count
