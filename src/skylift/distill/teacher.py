"""The teacher of `--method distill`, whichever of its four kinds it is."""

import time
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch

from skylift import losses
from skylift.console import say
from skylift.data.cache import cache_folder
from skylift.distill.alignment import Aligner
from skylift.distill.server import TeacherServer
from skylift.distill.top_k_cache import VERSION, TopKCache, key_of
from skylift.engine import resolve
from skylift.engine.base import LossFunction
from skylift.errors import SkyliftError
from skylift.files import fingerprint
from skylift.models.source import open_source
from skylift.monitoring.progress_bar import ProgressBar
from skylift.trainer import Trainer
from skylift.types import Sample, Sequence

_SERVER_TOP_K = 20  # the most that vLLM gives by default, and that OpenAI's API allows
_FILE_BYTES = 2**24  # of the cache


class Teacher:
    """What a student learns from, by the student's `distill` options. Every rank makes the same calls.

    A step is `student.forward_backward(teacher.annotate(samples), teacher.loss, teacher=teacher.in_step,
    temperature=...)`. A model with the student's tokenizer gives its logits within the step. One with `top_k`, a
    server, or a model with another tokenizer gives its numbers beforehand, as inputs of the samples.
    """

    model: Trainer | None  # None for a server. As `state` of a `Run`, it lets a resume notice another teacher.
    in_step: Trainer | None  # that model, if it runs within the student's step
    loss: LossFunction

    def __init__(self, student: Trainer) -> None:
        config, options = student.config, student.config.distill
        if not options.teacher:
            raise SkyliftError("--distill.teacher is required.")
        self._student, self._options, self._k = student, options, options.top_k or 0
        self._server: TeacherServer | None = None
        self._aligner: Aligner | None = None
        self._cache: TopKCache | None = None
        self.model = None
        if options.teacher_is_server:
            with student._world.propagate_errors():
                source = open_source(options.tokenizer, {}) if options.tokenizer else student._loader.source
            self._server = TeacherServer(options.teacher, config.parallel.timeout)
            if student._loader.source.with_media:
                raise SkyliftError(
                    "a server is sent tokens, and the data has media. Give --distill.teacher as a model."
                )
        else:
            self.model = Trainer.from_pretrained(options.teacher, like=student, frozen=True)
            source = self.model._loader.source
        if not resolve.same_tokens(student.tokenizer, source.tokenizer):
            config.refuse_changed(["distill.top_k"], "needs a teacher with the student's tokenizer")
            say("The teacher has another tokenizer, so the two are compared on the pieces of text that both have.")
            stops = [*student._loader.source.stop_ids(), *student._stop_ids]
            self._aligner = Aligner(
                student.tokenizer, source.tokenizer, stops, source.positions and source.positions - 1
            )
        elif self._server:
            self._k = self._k or _SERVER_TOP_K
        if self._k > (size := source.text_config.vocab_size):
            raise SkyliftError(f"--distill.top-k is more than the teacher's {size:,} tokens. Lower it.")
        if self._server:
            with student._world.propagate_errors():
                self._server.check(source.tokenizer, max(self._k, 1))
        self.in_step = None if self._k or self._aligner else self.model
        kind = (
            losses.aligned_distillation
            if self._aligner
            else losses.top_k_distillation
            if self._k
            else losses.distillation
        )
        self.loss = partial(kind, divergence=options.divergence, beta=options.beta)

    def prepare(self, batches: Callable[[], Iterable[list[Sample]]]) -> None:
        """With `top_k` and a model: cache what `batches()` yields, which must be all there is, and unload the model."""
        if not (self._k and (model := self.model)):
            return
        world, config = model._world, model.config
        with world.propagate_errors(), world.long_task():
            owner = [model._model_fingerprint().values, config.precision, vars(config.media)]
            name = fingerprint([*owner, self._k, self._options.temperature])
            self._cache = cache = TopKCache(cache_folder(config.data, f"teachers-v{VERSION}") / name)
            cache.refresh()
            lacking = [number for number, batch in enumerate(batches()) if not all(x in cache for x in chain(*batch))]
        if numbers := set(chain(*world.all_gather_object(lacking))):
            self._fill(cache, (batch for number, batch in enumerate(batches()) if number in numbers), len(numbers))
        model._unload()

    def _fill(self, cache: TopKCache, batches: Iterable[list[Sample]], count: int) -> None:
        world, done, waiting = self._student._world, set[bytes](), list[tuple[Sequence, np.ndarray]]()
        with ProgressBar("teacher", count) as bar:
            for number, batch in enumerate(batches, 1):
                began, new = time.perf_counter(), {key: x for x in chain(*batch) if (key := key_of(x)) not in done}
                waiting += zip(new.values(), self._top_k(list(new.values())) if new else (), strict=True)
                done.update(new)  # A further epoch has the same sequences.
                bar.advance(sum(map(len, new.values())), time.perf_counter() - began)
                if waiting and (number == count or sum(x.nbytes for _, x in waiting) > _FILE_BYTES):
                    with world.propagate_errors():
                        if world.local_rank == 0:
                            cache.write(waiting)
                    waiting.clear()
        with world.long_task():
            cache.refresh()

    def annotate(self, samples: list[Sample]) -> list[Sample]:
        """The samples with the inputs that `loss` reads."""
        sequences = list(chain(*samples))
        if self._aligner:
            inputs = iter(self._aligned(self._aligner, sequences))
        elif self._k:
            values = [self._cache[x] for x in sequences] if self._cache else self._top_k(sequences)
            inputs = map(self._top_k_inputs, values)
        else:
            return samples
        return [Sample(x.with_inputs(**next(inputs)) for x in sample) for sample in samples]

    def _top_k(self, sequences: list[Sequence]) -> list[np.ndarray]:
        if not self.model:
            return [x[:, 1:] for x in self._ask_server(sequences)]
        found = self.model.top_logprobs(
            [Sample([x]) for x in sequences], self._k, temperature=self._options.temperature
        )
        return [torch.cat(pair, dim=1).cpu().numpy() for pair in found]

    def _top_k_inputs(self, values: np.ndarray) -> dict[str, Any]:
        """A token that the student lacks joins the rest."""
        logprobs, tokens = np.split(values, 2, axis=1)
        return {
            "teacher_logprobs": logprobs,
            "teacher_tokens": np.where(tokens < self._student._reading.vocabulary, tokens, -1),
        }

    def _aligned(self, aligner: Aligner, sequences: list[Sequence]) -> list[dict[str, Any]]:
        answers = list(map(aligner.align, sequences))
        own = [answer.teacher for answer in chain(*answers)]
        if self.model:
            found = self.model.logprobs([Sample([x]) for x in own], temperature=self._options.temperature)
            logprobs = (x.cpu().numpy() for x in found)
        else:
            logprobs = (x[:, 0] for x in self._ask_server(own))
        inputs = [np.hstack([np.zeros((2, 0)), *(x.inputs(next(logprobs)) for x in each)]) for each in answers]
        return [{"starts_piece": starts, "teacher_logprobs": values} for starts, values in inputs]

    def _ask_server(self, sequences: list[Sequence]) -> list[np.ndarray]:
        """Each rank asks for its share, and a sum over the ranks gives all of them every answer."""
        assert self._server
        student, world = self._student, self._student._world
        values = [np.zeros((x.num_supervised, 1 + 2 * self._k), np.float32) for x in sequences]
        with world.propagate_errors(), world.long_task():
            values[world.rank :: world.size] = self._server.score(sequences[world.rank :: world.size], self._k)
        summed = student._engine.mesh.all_ranks.all_reduce(
            student._device.put(torch.from_numpy(np.concatenate(values)))
        )
        return np.split(summed.cpu().numpy(), np.cumsum([len(x) for x in values])[:-1])
