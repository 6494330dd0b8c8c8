"""A progress bar on a terminal or in a notebook, and plain lines anywhere else."""

import html
import time
from collections import deque
from contextlib import ExitStack
from datetime import timedelta
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from skylift.console import MUTED, say

_SECONDS_BETWEEN_LINES = 5


class ProgressBar(ExitStack):
    def __init__(self, title: str, total: int, done: int = 0) -> None:
        super().__init__()
        self._title, self._total, self._done = title, total, done
        self._recent: deque[tuple[float, float]] = deque(maxlen=20)
        self._last_line = -float(_SECONDS_BETWEEN_LINES)
        self._bar: Progress | None = None
        self._cell: Any = None
        if (console := Console(stderr=True)).is_jupyter and not MUTED.is_set():
            from IPython.display import display  # rich would need ipywidgets to redraw its bar there

            self._cell = display(self._as_html(""), raw=True, display_id=True)
        elif console.is_interactive and not MUTED.is_set():
            columns = TextColumn(title), BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}")
            self._bar = self.enter_context(Progress(*columns, console=console, auto_refresh=False))
            self._task = self._bar.add_task("", total=total, completed=done)

    def advance(self, tokens: float, seconds: float, note: str = "") -> None:
        self._done += 1
        self._recent.append((tokens, seconds))
        tokens, seconds = map(sum, zip(*self._recent, strict=True))
        left = timedelta(seconds=round(seconds / len(self._recent) * (self._total - self._done)))
        text = f"{note}  {tokens / seconds:,.0f} tokens/s  {left} left".strip()
        if self._cell:
            self._cell.update(self._as_html(text), raw=True)
        elif self._bar:
            self._bar.update(self._task, completed=self._done, description=text, refresh=True)
        elif self._done == self._total or time.monotonic() >= self._last_line + _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            say(f"{self._title} {self._done}/{self._total}  {text}")

    def _as_html(self, text: str) -> dict[str, str]:
        line = f"{self._title} {self._done}/{self._total}  {text}"
        bar = f'<progress value="{self._done}" max="{self._total}"></progress>'
        return {"text/html": f"{bar} {html.escape(line)}", "text/plain": line}
