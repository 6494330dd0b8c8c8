"""A run's validations: what each one computes, which was the best, and when to stop early."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from skylift.checkpoint import checkpoints, state
from skylift.checkpoint.run_folder import RunFolder
from skylift.console import say, warn
from skylift.data.loader import DataLoader
from skylift.errors import SkyliftError
from skylift.evals.answers import HeldOutAnswers
from skylift.evals.during_training import DuringTraining
from skylift.files import step_name
from skylift.monitoring.best import BestValidation, metric_name


class Validation:
    def __init__(
        self,
        trainer: Any,
        data: DataLoader | None,
        validate: Callable[[], Mapping[str, float]] | None,
        folder: RunFolder,
    ) -> None:
        """Fails if an option needs a validation that this run does not have."""
        config, self._trainer, self._folder = trainer.config, trainer, folder
        self._validate = None if data and not len(data._validation) else validate
        self._every, self._patience = config.eval_every or 100, config.early_stop or math.inf
        self._answers = HeldOutAnswers(trainer, data)
        if not (self._validate or config.eval_tasks):
            reason = "needs validation: --eval-data, --data.validation or --eval-tasks"
            config.refuse_changed(["checkpoint.best", "early_stop"], reason)
        if config.eval_samples and not self._answers.count:
            config.refuse_changed(["eval_samples"], "needs a language model and held-out chats")
        self.tasks = DuringTraining(trainer) if config.eval_tasks else None
        self.best = BestValidation(config.checkpoint.best, is_kept=bool(config.checkpoint.best or config.early_stop))

    def is_due(self, step: int, is_last: bool) -> bool:
        return bool(self._validate or self.tasks) and (is_last or step % self._every == 0)

    def run(self, step: int, log: Callable[[Mapping[str, float]], None]) -> None:
        if self._validate:
            log(metrics := {f"eval_{name}": value for name, value in self._validate().items()})
            shown = [name for name in ("eval_loss", "eval_reward", "eval_reward_accuracy") if name in metrics]
            say(f"step {step}" + "".join(f"  {name} {metrics[name]:.4f}" for name in shown))
        if self.tasks:
            log(self.tasks.run(step, self._folder))
        self._answers.write(self._folder.samples / step_name(step))

    def compare_with_best(self, step: int, line: dict[str, float]) -> str | None:
        """Returns the message to stop with, if the step lacks the metric that the best is chosen by."""
        line = self._trainer._world.all_gather_object(line)[0]  # A callback may log on one rank alone.
        if self.best.observe(step, line) or not self.best.is_kept:
            return None
        return (
            f"step {step} has no {metric_name(self.best.metric or 'eval_loss')}. Set --checkpoint.best to one of "
            f"{', '.join(sorted(line.keys() - {'step'}))}. The run is saved, and then goes on."
        )

    @property
    def has_run_out_of_patience(self) -> bool:
        return self.best.since >= self._patience

    def stops_early(self) -> bool:
        if self.has_run_out_of_patience:
            say(f"Stopping early: {self.best.since} validations have not beaten {self.best.describe()}.")
        return self.has_run_out_of_patience

    def take_best(self, last_step: int) -> int:
        """Give the trainer the weights that the run ends with, and return their step."""
        best, root = self.best, self._folder.checkpoints
        if not best.is_kept and best.ends_notably_worse:
            warn(best.advice())
        if not (best.is_kept and best.step):
            return last_step
        say(f"The best validation was {best.describe()}, so the model is that step's.")
        if best.step < last_step:
            if not (checkpoint := checkpoints.latest_intact(root, self._folder.storage, step_name(best.step))):
                raise SkyliftError(
                    f"{root / step_name(best.step)} is gone. Put it back, or repeat the command without "
                    "--checkpoint.best and --early-stop to export the last step."
                )
            state.restore_weights(self._trainer._engine, checkpoint)
        return best.step
