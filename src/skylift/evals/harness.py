"""Tasks of lm-evaluation-harness (lm-eval). It builds the prompts and grades the answers; Skylift runs the model."""

import json
import os
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

import yaml

from skylift.config.eval_tasks import HARNESS, EvalTask
from skylift.errors import SkyliftError, first_line, require_extra
from skylift.evals.encoding import Encoder
from skylift.evals.eval_model import EvalModel
from skylift.evals.results import Metrics, Results
from skylift.sampling.base import SamplingParams

_DEFAULT_MAX_NEW_TOKENS = 256  # This is lm-eval's own default.
_LOCAL = "skylift_local_copy"


class LmEvalBenchmark:
    def __init__(self, spec: EvalTask, encoder: Encoder) -> None:
        require_extra("lm_eval", f"--task {spec.name}", "eval")
        self.name, self.longest, self.generates = spec.name, encoder.length, True
        self._spec, self._encoder = spec, encoder
        with self._explaining_errors():
            self._manager, loaded = _load(spec)
        self._tasks, self._groups = loaded["tasks"], loaded["groups"]
        if not spec.code_seconds and any(getattr(task, "UNSAFE_CODE", False) for task in self._tasks.values()):
            raise SkyliftError(f"{self.name} runs the code that the model writes. Allow that with --allow-code true.")
        if spec.max_new_tokens and all(x.get_config("output_type") != "generate_until" for x in self._tasks.values()):
            raise SkyliftError(f"--max-new-tokens has no effect here: {self.name} generates nothing.")
        if spec.shots and all(task.get_config("num_fewshot") == 0 for task in self._tasks.values()):
            raise SkyliftError(f"--shots has no effect here: {self.name} takes no examples.")

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            with redirect_stdout(sys.stderr):
                yield
        except (SkyliftError, MemoryError):
            raise
        except Exception as error:  # A task is a program with its own data and dependencies, and may raise anything.
            raise SkyliftError(f"{self.name} failed: {type(error).__name__}: {first_line(error)}") from None

    def evaluate(self, model: EvalModel) -> Results:
        import lm_eval
        from lm_eval.api.model import LM

        class SkyliftLM(_Requests, LM):
            """lm-eval is an optional dependency, so its base class is mixed in here."""

        spec, name = self._spec, self.name.removeprefix(HARNESS)
        options = {"num_fewshot": spec.shots, "limit": spec.limit, "task_manager": self._manager}
        options["confirm_run_unsafe_code"] = bool(spec.code_seconds)
        tasks = [self._groups[name]] if name in self._groups else list(self._tasks.values())
        with self._explaining_errors():
            lm = SkyliftLM(model, self._encoder, spec.max_new_tokens)
            found = lm_eval.simple_evaluate(lm, tasks=tasks, **options) or defaultdict(dict)  # Other ranks get None.
        metrics = {task: _metrics(own) for task, own in found["results"].items()}
        answers = [{"subject": task} | sample for task, samples in found["samples"].items() for sample in samples]
        settings = {"task": self.name, "data": spec.path, "shots": found["n-shot"], "limit": spec.limit}
        settings |= {"max_length": self._encoder.length, "lm_eval": lm_eval.__version__}
        overall = metrics.pop(name) if name in metrics and len(metrics) > 1 else metrics.get(name, {})
        return Results(settings, overall, metrics, answers)


def _load(spec: EvalTask) -> tuple[Any, dict[str, Any]]:
    """`spec.path` is a folder of task definitions, or a local copy of the task's data set, or empty."""
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    name, folder = spec.name.removeprefix(HARNESS), Path(spec.path).expanduser()
    has_yaml = bool(spec.path) and any(x for x in folder.rglob("*.yaml") if not x.name.startswith("."))
    if (has_yaml or (spec.path and any(folder.glob("*.py")))) and not spec.code_seconds:
        raise SkyliftError(f"{folder} holds task definitions or scripts, which run. Allow that with --allow-code true.")
    from lm_eval.tasks import TaskManager

    if has_yaml and name in (manager := TaskManager(include_path=folder, include_defaults=False)).all_subtasks:
        return manager, manager.load(name)  # This saves the seconds that it takes to list lm-eval's own tasks.
    with tempfile.TemporaryDirectory() as scratch:
        group = {"group": _LOCAL, "task": [name], "dataset_path": str(folder.absolute())}  # Its tasks inherit the path.
        Path(scratch, "local.yaml").write_text(yaml.safe_dump(group))
        manager = TaskManager(include_path=folder if has_yaml else scratch)
        if name not in manager.all_tasks:
            raise SkyliftError(f"lm-eval has no task {name!r}. `lm-eval ls tasks` lists them.")
        return manager, manager.load(_LOCAL if spec.path and not has_yaml else name)


def _metrics(found: dict[str, Any]) -> Metrics:
    numbers = {name: value for name, value in found.items() if isinstance(value, int | float)}
    return {name.removesuffix(",none"): value for name, value in numbers.items()}


class _Requests:
    """The three kinds of request that lm-eval makes of a model."""

    def __init__(self, model: EvalModel, encoder: Encoder, max_new: int | None) -> None:
        super().__init__()
        self._model, self._encoder, self._max_new = model, encoder, max_new

    def loglikelihood(self, requests: list[Any]) -> list[Any]:
        spans = self._encoder.spans([request.args[:2] for request in requests])
        scores = zip(self._model.score("lm-eval", spans), spans, strict=True)
        return [(score.logprob, score.correct == len(span.targets)) for score, span in scores]

    def loglikelihood_rolling(self, requests: list[Any]) -> list[float]:
        encoder = self._encoder
        texts = encoder.encode([request.args[0] for request in requests])
        documents = [encoder.windows(encoder.start_tokens()[:1], tokens) for tokens in texts]
        scores = iter(self._model.score("lm-eval", [span for windows in documents for span in windows]))
        return [sum(next(scores).logprob for _ in windows) for windows in documents]

    def generate_until(self, requests: list[Any]) -> list[str]:
        by_options = defaultdict(list)
        texts: dict[int, tuple[str, bool]] = {}
        for index, request in enumerate(requests):
            by_options[json.dumps(request.args[1], sort_keys=True)].append(index)
        for options, indices in by_options.items():
            max_new, sampling = self._sampling(json.loads(options))
            prompts = self._encoder.prompts([requests[index].args[0] for index in indices], max_new)
            texts.update(zip(indices, self._model.generate("lm-eval", prompts, max_new, sampling), strict=True))
        return [texts[index][0] for index in range(len(requests))]

    def _sampling(self, options: dict[str, Any]) -> tuple[int, SamplingParams]:
        limits = [options.pop(name) for name in ("max_gen_toks", "max_new_tokens", "max_tokens") if name in options]
        until, do_sample = options.pop("until", None) or [], options.pop("do_sample", None)
        temperature = float(options.pop("temperature", 1.0 if do_sample else 0.0))
        top_k, top_p = max(0, options.pop("top_k", 0)), options.pop("top_p", 1.0)
        if unknown := [name for name, value in options.items() if (name, value) != ("num_beams", 1)]:
            raise SkyliftError(f"the task sets {unknown[0]}, which Skylift's sampler lacks. Run it in lm-eval itself.")
        stops = tuple(filter(None, [until] if isinstance(until, str) else until))
        max_new = self._max_new or int(next(iter(limits), _DEFAULT_MAX_NEW_TOKENS))
        return max_new, SamplingParams(0.0 if do_sample is False else temperature, top_k, top_p, stop_texts=stops)
