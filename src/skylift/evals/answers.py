"""A few greedy answers to held-out prompts at each validation, for the report."""

from pathlib import Path
from typing import Any

import numpy as np

from skylift import sample_list
from skylift.console import warn
from skylift.data.loader import DataLoader
from skylift.errors import first_line
from skylift.sampling.base import Request, SamplingParams
from skylift.sampling.local import LocalSampler
from skylift.trainer import Trainer
from skylift.types import Sample, Sequence

_DEFAULT_COUNT, _MOST_TOKENS, _SHOWN_CHARACTERS = 3, 128, 2000


class HeldOutAnswers:
    def __init__(self, trainer: Any, data: DataLoader | None) -> None:
        """By default there are none where generating would take a second copy of the model."""
        self._trainer, self._data, asked = trainer, data, trainer.config.eval_samples
        has_chats = data and len(data._validation) and data.kind in ("chats", "pairs", "labelled")
        if not (has_chats and isinstance(trainer, Trainer)) or trainer._loader.options.is_reward:
            self.count = 0
        else:
            by_default = _in_place(trainer) and not trainer.config.is_benchmark
            self.count = _DEFAULT_COUNT * by_default if asked is None else asked

    def write(self, folder: Path) -> None:
        """Every rank calls it. Answers that nobody has asked for must not end a run."""
        try:
            if self.count and self._data:
                _write_answers(self._trainer, self._data, self.count, folder)
        except Exception as error:  # Not every model that trains can generate, and memory may be short.
            if self._trainer.config.eval_samples:
                raise
            self.count = 0
            warn(f"the report gets no sample answers, since generating fails: {first_line(error)}")


def _in_place(trainer: Trainer) -> bool:
    return trainer.world_size == 1 and trainer.config.precision != "fp8"


def _write_answers(trainer: Trainer, data: DataLoader, count: int, folder: Path) -> None:
    """The samples are spread evenly over the held-out ones, and so over their sources."""
    size, decode = len(data._validation), trainer.tokenizer.decode
    samples = [data._validation[index] for index in sorted({size * n // count for n in range(count)})]
    sequences = [sample[0 if data.kind == "pairs" else -1] for sample in samples]
    prompts = [sequence.prompt() for sequence in sequences]
    references = [x.tokens[len(prompt) :][x.mask[len(prompt) :]] for x, prompt in zip(sequences, prompts, strict=True)]
    answers = _generate(trainer, prompts, min(_MOST_TOKENS, 2 * max(map(len, references))))
    shown = [
        {"prompt": decode(_without_media(x))[-_SHOWN_CHARACTERS:], "answer": decode(y), "reference": decode(z)}
        for x, y, z in zip(prompts, answers, references, strict=True)
    ]
    if trainer.rank == 0:
        folder.mkdir(parents=True, exist_ok=True)
        sample_list.write(folder, shown)


def _without_media(prompt: Sequence) -> np.ndarray:
    """One token stands for each image, video or sound."""
    return np.delete(prompt.tokens, [at for item in prompt.media for at in range(item.start + 1, item.end)])


def _generate(trainer: Trainer, prompts: list[Sequence], most: int) -> list[list[int]]:
    if not _in_place(trainer):
        groups = trainer.sample([Sample([x]) for x in prompts], temperature=0.0, max_new_tokens=most)
        trainer.close()  # which frees the copy
        return [group[0].tokens for group in groups]
    engine, reading = trainer._engine, trainer._reading
    sampler = LocalSampler(engine.decoder, trainer.tokenizer, reading.processor, trainer._device, engine.dtype, False)
    requests = [Request(x.tokens.tolist(), [0], min(most, reading.max_length - len(x)), media=x.media) for x in prompts]
    stop_ids = (*trainer._loader.source.stop_ids(), *trainer._stop_ids)
    with engine._eval_mode():
        return [group[0].tokens for group in sampler.generate(requests, SamplingParams(0.0, stop_ids=stop_ids))]
