"""Any task of lm-eval. It makes the prompts and marks the answers, and Skylift runs the model."""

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
from skylift.evals.results import Figures, Results
from skylift.sampling.base import SamplingParams

_MAX_NEW = 256  # lm-eval's own default
_LOCAL = "skylift_local_copy"


class Harness:
    def __init__(self, wanted: EvalTask, encoder: Encoder) -> None:
        require_extra("lm_eval", f"--task {wanted.name}", "eval")
        self.name, self.longest, self.writes = wanted.name, encoder.length, True
        self._wanted, self._encoder = wanted, encoder
        with self._explained():
            self._manager, loaded = _load(wanted)
        self._tasks, self._groups = loaded["tasks"], loaded["groups"]
        if not wanted.code_seconds and any(getattr(task, "UNSAFE_CODE", False) for task in self._tasks.values()):
            raise SkyliftError(f"{self.name} runs the code that the model writes. Allow that with --allow-code true.")
        if wanted.max_new_tokens and all(x.get_config("output_type") != "generate_until" for x in self._tasks.values()):
            raise SkyliftError(f"--max-new-tokens has no effect here: {self.name} generates nothing.")
        if wanted.shots and all(task.get_config("num_fewshot") == 0 for task in self._tasks.values()):
            raise SkyliftError(f"--shots has no effect here: {self.name} takes no examples.")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            with redirect_stdout(sys.stderr):
                yield
        except (SkyliftError, MemoryError):
            raise
        except Exception as error:  # a task is a program, with its own data and dependencies
            raise SkyliftError(f"{self.name} failed: {type(error).__name__}: {first_line(error)}") from None

    def take(self, examinee: EvalModel) -> Results:
        import lm_eval

        wanted, name = self._wanted, self.name.removeprefix(HARNESS)
        options = {"num_fewshot": wanted.shots, "limit": wanted.limit, "task_manager": self._manager}
        options["confirm_run_unsafe_code"] = bool(wanted.code_seconds)
        tasks = [self._groups[name]] if name in self._groups else list(self._tasks.values())
        with self._explained():
            model = _model(Requests(examinee, self._encoder, wanted.max_new_tokens))
            found = lm_eval.simple_evaluate(model, tasks=tasks, **options) or defaultdict(dict)  # on other ranks, None
        figures = {task: _figures(own) for task, own in found["results"].items()}
        answers = [{"subject": task} | sample for task, samples in found["samples"].items() for sample in samples]
        settings = {"task": self.name, "data": wanted.path, "shots": found["n-shot"], "limit": wanted.limit}
        settings |= {"max_length": self._encoder.length, "lm_eval": lm_eval.__version__}
        overall = figures.pop(name) if name in figures and len(figures) > 1 else figures.get(name, {})
        return Results(settings, overall, figures, answers)


def _load(wanted: EvalTask) -> tuple[Any, dict[str, Any]]:
    """`wanted.path` is a folder of task definitions, a local copy of the task's data set, or nothing."""
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    name, folder = wanted.name.removeprefix(HARNESS), Path(wanted.path).expanduser()
    if wanted.path and not folder.is_dir():
        raise SkyliftError(f"--data {wanted.path} is not a folder. Give that of the task's data set or its definition.")
    defines = bool(wanted.path) and any(x for x in folder.rglob("*.yaml") if not x.name.startswith("."))
    if (defines or (wanted.path and any(folder.glob("*.py")))) and not wanted.code_seconds:
        raise SkyliftError(f"{folder} holds task definitions or scripts, which run. Allow that with --allow-code true.")
    from lm_eval.tasks import TaskManager

    if defines and name in (manager := TaskManager(include_path=folder, include_defaults=False)).all_subtasks:
        return manager, manager.load(name)  # without the seconds that it takes to list lm-eval's own
    with tempfile.TemporaryDirectory() as scratch:
        group = {"group": _LOCAL, "task": [name], "dataset_path": str(folder.absolute())}  # its members inherit that
        Path(scratch, "local.yaml").write_text(yaml.safe_dump(group))
        manager = TaskManager(include_path=folder if defines else scratch)
        if name not in manager.all_tasks:
            raise SkyliftError(f"lm-eval has no task {name!r}. `lm-eval ls tasks` lists them.")
        return manager, manager.load(_LOCAL if wanted.path and not defines else name)


def _figures(found: dict[str, Any]) -> Figures:
    numbers = {name: value for name, value in found.items() if isinstance(value, int | float)}
    return {name.removesuffix(",none"): value for name, value in numbers.items()}


class Requests:
    """The three kinds of request that lm-eval makes of a model."""

    def __init__(self, examinee: EvalModel, encoder: Encoder, max_new: int | None) -> None:
        self._examinee, self._encoder, self._max_new = examinee, encoder, max_new

    def loglikelihood(self, requests: list[Any]) -> list[Any]:
        spans = self._encoder.spans([request.args[:2] for request in requests])
        return list(map(tuple, self._examinee.score("lm-eval", spans)))

    def loglikelihood_rolling(self, requests: list[Any]) -> list[float]:
        encoder = self._encoder
        texts = encoder.encode([request.args[0] for request in requests])
        documents = [encoder.windows(encoder.opening()[:1], tokens) for tokens in texts]
        scores = iter(self._examinee.score("lm-eval", [span for windows in documents for span in windows]))
        return [sum(next(scores).logprob for _ in windows) for windows in documents]

    def generate_until(self, requests: list[Any]) -> list[str]:
        alike = defaultdict(list)
        texts: dict[int, tuple[str, bool]] = {}
        for index, request in enumerate(requests):
            alike[json.dumps(request.args[1], sort_keys=True)].append(index)
        for options, indices in alike.items():
            max_new, sampling = self._sampling(json.loads(options))
            prompts = self._encoder.prompts([requests[index].args[0] for index in indices], max_new)
            texts.update(zip(indices, self._examinee.write("lm-eval", prompts, max_new, sampling), strict=True))
        return [texts[index][0] for index in range(len(requests))]

    def _sampling(self, options: dict[str, Any]) -> tuple[int, SamplingParams]:
        limits = [options.pop(name) for name in ("max_gen_toks", "max_new_tokens", "max_tokens") if name in options]
        until, draws = options.pop("until", None) or [], options.pop("do_sample", None)
        heat = float(options.pop("temperature", 1.0 if draws else 0.0))
        cuts = max(0, options.pop("top_k", 0)), options.pop("top_p", 1.0)
        if unknown := [name for name, value in options.items() if (name, value) != ("num_beams", 1)]:
            raise SkyliftError(
                f"the task sets {unknown[0]}, which Skylift's generator lacks. Run it in lm-eval itself."
            )
        stops = tuple(filter(None, [until] if isinstance(until, str) else until))
        max_new = self._max_new or int(next(iter(limits), _MAX_NEW))
        return max_new, SamplingParams(0.0 if draws is False else heat, *cuts, stop_texts=stops)


def _model(requests: Requests) -> Any:
    from lm_eval.api.model import LM

    class Skylift(LM):
        loglikelihood = staticmethod(requests.loglikelihood)
        loglikelihood_rolling = staticmethod(requests.loglikelihood_rolling)
        generate_until = staticmethod(requests.generate_until)

    return Skylift()
