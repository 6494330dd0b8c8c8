"""Callbacks that send a run's options and metrics to Weights & Biases, SwanLab or MLflow. See docs/trackers.md."""

import os
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from skylift.config import Config
from skylift.config.values import flatten
from skylift.console import warn
from skylift.errors import Interrupted, SkyliftError, require_extra

Outcome = Literal["finished", "stopped", "failed"]


class Tracker(ABC):
    """`Run` opens a tracker on rank 0 alone, and calls it after the other callbacks, so that it sees their metrics."""

    _package: str  # also the name of its extra and of its flag
    _advice: str  # for a failure to start

    def __init__(self, project: str, **options: Any) -> None:
        require_extra(self._package, type(self).__name__, self._package)
        self._project, self._options = project, options
        self._is_open = self._has_warned = False

    def __call__(self, run: Any, metrics: Mapping[str, float]) -> None:
        if not self._is_open:
            raise SkyliftError(f"{type(self).__name__} must itself be among the `callbacks` of a Run or of train.")
        with self._only_warning():
            self._log(dict(metrics), run.step)

    @contextmanager
    def _opened(self, run_id: str, folder: Path, config: Config) -> Iterator[None]:
        """`run_id` belongs to the run's folder, so a resume continues the same run in the tracker."""
        try:
            self._start(run_id, folder, flatten(config))
        except Exception as error:  # The trackers' errors have no common base.
            raise SkyliftError(f"{self._package} cannot start a run: {_gist(error)}. {self._advice}") from None
        self._is_open, self._has_warned = True, False
        outcome: Outcome = "failed"
        try:
            yield
            outcome = "finished"
        except (Interrupted, KeyboardInterrupt):
            outcome = "stopped"
            raise
        finally:
            self._is_open = False
            with self._only_warning():
                self._finish(outcome)

    @contextmanager
    def _only_warning(self) -> Iterator[None]:
        """A tracker that fails is no reason to lose hours of training."""
        try:
            yield
        except Exception as error:
            if not self._has_warned:
                warn(f"{self._package} failed, and may lack some of what metrics.jsonl has: {_gist(error)}.")
            self._has_warned = True

    @abstractmethod
    def _start(self, run_id: str, folder: Path, config: dict[str, Any]) -> None: ...

    @abstractmethod
    def _log(self, line: dict[str, float], step: int) -> None: ...

    @abstractmethod
    def _finish(self, outcome: Outcome) -> None: ...


class WandbCallback(Tracker):
    """`WandbCallback(project, **options)` logs to Weights & Biases, as `--wandb` does. `options` go to `wandb.init`."""

    _package, _advice = "wandb", "Check the project's name. Run `wandb login`, or set WANDB_MODE=offline."

    def _start(self, run_id: str, folder: Path, config: dict[str, Any]) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        given = {"project": self._project, "name": folder.name, "config": config, "dir": str(folder)}
        given |= {"id": os.environ.get("WANDB_RUN_ID") or run_id, "resume": "allow"}
        # Its survey of the machine may ask the cloud's metadata service. The charts of the machine's load remain.
        given["settings"] = {"x_disable_meta": os.environ.get("WANDB__DISABLE_META", True)}
        self._run: Any = wandb.init(**given | self._options)

    def _log(self, line: dict[str, float], step: int) -> None:
        self._run.log(line, step=step)

    def _finish(self, outcome: Outcome) -> None:
        run, self._run = self._run, None
        if outcome == "failed":
            run.finish(exit_code=1)
        else:
            run.finish()


class SwanLabCallback(Tracker):
    """`SwanLabCallback(project, **options)` logs to SwanLab, as `--swanlab` does. `options` go to `swanlab.init`."""

    _package, _advice = "swanlab", "Check the project's name. Run `swanlab login`, or set SWANLAB_MODE=offline."

    def _start(self, run_id: str, folder: Path, config: dict[str, Any]) -> None:
        import swanlab  # It has no telemetry to turn off.

        given = {"project": self._project, "name": folder.name, "config": config, "log_dir": str(folder / "swanlog")}
        given |= {"id": os.environ.get("SWANLAB_RUN_ID") or run_id, "resume": "allow"}
        self._run: Any = swanlab.init(**given | self._options)

    def _log(self, line: dict[str, float], step: int) -> None:
        self._run.log({name: value for name, value in line.items() if name != "step"}, step=step)

    def _finish(self, outcome: Outcome) -> None:
        run, self._run = self._run, None
        run.finish({"finished": "success", "stopped": "aborted", "failed": "crashed"}[outcome])


class MLflowCallback(Tracker):
    """`MLflowCallback(experiment, **options)` logs to MLflow, as `--mlflow` does. `options` go to `MlflowClient`."""

    _package = "mlflow"
    _advice = "Set MLFLOW_TRACKING_URI to your server. For a local database instead, `pip install mlflow`."
    _ID_TAG = "skylift_run_id"  # MLflow chooses a run's id itself, so ours is a tag.

    def __init__(self, experiment: str, **options: Any) -> None:
        super().__init__(experiment, **options)

    def _start(self, run_id: str, folder: Path, config: dict[str, Any]) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")  # before the import, which starts it
        from mlflow import MlflowClient
        from mlflow.entities import Param, RunTag

        self._client: Any = MlflowClient(**self._options)
        run = self._find_or_create(run_id, folder.name)
        self._id, stored = run.info.run_id, run.data.params
        self._client.update_run(self._id, status="RUNNING")
        # A parameter cannot change, so an option that a resume has changed becomes a tag.
        texts = {name: str(value) for name, value in config.items()}
        new = [Param(name, text) for name, text in texts.items() if name not in stored]
        changed = [RunTag(name, x) for name, x in texts.items() if stored.get(name, x) != x or name in run.data.tags]
        self._client.log_batch(self._id, params=new, tags=changed, synchronous=True)

    def _find_or_create(self, run_id: str, name: str) -> Any:
        client = self._client
        if named := os.environ.get("MLFLOW_RUN_ID"):
            return client.get_run(named)
        found = client.get_experiment_by_name(self._project)
        experiment = found.experiment_id if found else client.create_experiment(self._project)
        runs = client.search_runs([experiment], f"tags.{self._ID_TAG} = '{run_id}'", max_results=1)
        return runs[0] if runs else client.create_run(experiment, tags={self._ID_TAG: run_id}, run_name=name)

    def _log(self, line: dict[str, float], step: int) -> None:
        from mlflow.entities import Metric

        now = int(1000 * time.time())
        # MLflow refuses a whole batch for one name such as pass@1.
        metrics = [Metric(re.sub(r"[^\w./ -]", "_", name), x, now, step) for name, x in line.items() if name != "step"]
        self._client.log_batch(self._id, metrics, synchronous=False)  # A slow server must not hold up the step.

    def _finish(self, outcome: Outcome) -> None:
        client, self._client = self._client, None
        # This also waits for the metrics that are still queued.
        client.set_terminated(self._id, {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}[outcome])


def trackers_of(config: Config) -> list[Tracker]:
    """Those that the options ask for."""
    asked = (WandbCallback, config.wandb), (SwanLabCallback, config.swanlab), (MLflowCallback, config.mlflow)
    return [kind(project) for kind, project in asked if project]


def _gist(error: Exception) -> str:
    """More than the first line, which in pydantic's errors only counts them."""
    return " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__
