"""What `skylift eval` and --eval-tasks may be asked for."""

import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from skylift.errors import SkyliftError

HARNESS = "lm-eval:"
_LARGEST = 10**9
# The tasks of `skylift eval`, and what each takes besides a limit.
EVAL_TASKS: dict[str, tuple[str, ...]] = {
    "chat": (),
    "perplexity": (),
    **dict.fromkeys(("mmlu", "ceval", "cmmlu", "boolq"), ("shots",)),
    **dict.fromkeys(("bbh", "gsm8k"), ("shots", "max_new_tokens")),
    "humaneval": ("max_new_tokens", "code_seconds"),
}


@dataclass(frozen=True)
class EvalTask:
    name: str
    path: str
    shots: int | None = None
    limit: int | None = None
    max_new_tokens: int | None = None
    code_seconds: float | None = None  # for each program, if code may be run at all

    @classmethod
    def parse(cls, entry: str) -> "EvalTask":
        """An entry of --eval-tasks."""
        name, _, rest = entry.partition("=")
        if name == "humaneval" or name.startswith(HARNESS):
            raise SkyliftError(
                f"--eval-tasks {name} may run code, which training does not allow. "
                "Write models with --checkpoint.export-every, and give them to `skylift eval`."
            )
        if name == "chat":
            raise SkyliftError("--eval-tasks chat is what --eval-data does during training. Give the file to that.")
        path, _, query = rest.partition("?")
        pattern = r"(shots)=(\d{1,100})|(limit|max[-_]new[-_]tokens)=([1-9]\d{0,99})"
        words = re.split("[&,]", query) if query else []
        if not path or not all(re.fullmatch(pattern, word) for word in words):
            raise SkyliftError(
                f"--eval-tasks takes NAME=PATH or NAME=PATH?shots=N,limit=N,max-new-tokens=N, not {entry!r}."
            )
        pairs = (word.replace("-", "_").split("=") for word in words)
        return cls(name, path, **{key: int(value) for key, value in pairs})

    def check(self) -> None:
        if (self.shots or 0) < 0:
            raise SkyliftError(f"--shots must be at least 0, not {self.shots}.")
        for name, value in (("--shots", self.shots), ("--code-seconds", self.code_seconds)):
            if (value or 0) > _LARGEST:
                raise SkyliftError(f"{name} must be at most {_LARGEST:,}, not {value}.")
        if self.name == "perplexity" and (self.limit or 0) > sys.maxsize:
            raise SkyliftError(f"--limit must be at most {sys.maxsize:,}. Leave it out to take every document.")
        if self.name.startswith(HARNESS):
            return
        if self.name not in EVAL_TASKS:
            raise SkyliftError(f"unknown task {self.name!r}. The tasks are {', '.join(EVAL_TASKS)} and {HARNESS}NAME.")
        if not self.path:
            raise SkyliftError(f"--data is required: the file or folder of {self.name}.")
        for key, name in (
            ("shots", "--shots"),
            ("max_new_tokens", "--max-new-tokens"),
            ("code_seconds", "--allow-code"),
        ):
            if getattr(self, key) and key not in EVAL_TASKS[self.name]:
                takers = ", ".join(task for task, keys in EVAL_TASKS.items() if key in keys)
                raise SkyliftError(f"{name} has no effect on {self.name}: it is for {takers}.")
        if self.name == "humaneval" and not self.code_seconds:
            raise SkyliftError(
                "humaneval runs the code that the model writes, with your own permissions. Allow that with "
                "--allow-code true, best in a container."
            )


def with_absolute_paths(tasks: tuple[str, ...]) -> list[str]:
    """The entries of --eval-tasks, checked, such that the run's config.yaml works from any directory."""
    entries: dict[str, str] = {}
    for entry in tasks:
        (task := EvalTask.parse(entry)).check()
        if task.name in entries:
            raise SkyliftError(f"--eval-tasks has {task.name} twice. Put its files in one folder.")
        path = task.path if "://" in task.path else Path(os.path.expanduser(task.path)).absolute()  # noqa: PTH111
        entries[task.name] = f"{task.name}={path}{''.join(entry.partition('?')[1:])}"
    return list(entries.values())
