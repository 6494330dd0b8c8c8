"""MindSpeed's log beside a Skylift run of the same script: step time, tokens a second and loss."""

from dataclasses import dataclass
from html import escape
from itertools import pairwise
from statistics import fmean, median
from typing import Any

from skylift.config.changed import DEFAULTS
from skylift.errors import SkyliftError
from skylift.mindspeed import benchmark_mode
from skylift.mindspeed.log import LoggedStep
from skylift.tools import report
from skylift.tools.charts import Curve, chart
from skylift.tools.records import RunLogs

_TRAINERS = ("MindSpeed", "Skylift")
_TITLES = {"loss": "Loss", "seconds": "Seconds a step", "throughput": "Tokens a second"}
_LOSSES_SHOWN = 10


@dataclass(frozen=True)
class Comparison:
    curves: dict[str, tuple[Curve, Curve]]  # for each of _TITLES: MindSpeed's and Skylift's, at the steps of the log
    notes: list[str]

    def rows(self) -> list[list[str]]:
        rows = []
        for name, title, digits in (("seconds", "seconds a step", 3), ("throughput", "tokens a second", 0)):
            theirs, ours = (median(value for _, value in curve) for curve in self.curves[name])
            rows.append([title, f"{theirs:,.{digits}f}", f"{ours:,.{digits}f}", f"{ours / theirs:.2f}x"])
        their_losses, our_losses = map(dict, self.curves["loss"])
        steps = sorted(their_losses.keys() | our_losses.keys())
        chosen = {steps[n * (len(steps) - 1) // (_LOSSES_SHOWN - 1)] for n in range(_LOSSES_SHOWN if steps else 0)}
        for step in sorted(chosen):
            theirs, ours = (losses.get(step, float("nan")) for losses in (their_losses, our_losses))
            rows.append([f"loss at step {step:,}", f"{theirs:.4f}", f"{ours:.4f}", f"{ours - theirs:+.4f}"])
        return rows

    def text(self) -> str:
        rows = [["", *_TRAINERS, "Skylift's"], *self.rows()]
        return "\n".join([*("{:<22}{:>12}{:>12}{:>12}".format(*row) for row in rows), "", *self.notes])

    def page(self) -> str:
        names = [report.legend(number, name) for number, name in enumerate(_TRAINERS)]
        charts = "".join(chart(title, list(self.curves[name])) for name, title in _TITLES.items())
        parts = ["<h1>MindSpeed and Skylift</h1>", report.table(["", *names, "Skylift's"], self.rows())]
        parts.append(f'<h2>Curves, by step</h2><div class="charts">{charts}</div>')
        return report.document(parts + [f'<p class="note">{escape(note)}</p>' for note in self.notes])


def compare(log: list[LoggedStep], run: RunLogs, script: dict[str, Any], packed: bool) -> Comparison:
    """`script` has the options that the script translates to, and `packed` says whether its steps count packs."""
    timed = {step: row for step, row in run.steps.items() if row.get("seconds") and row.get("tokens")}
    # The log does not say where its first line's steps begin. They are taken to be as many as the second line's.
    ends = [max(0, 2 * log[0].step - log[1].step), *(line.step for line in log)]
    curves: dict[str, tuple[Curve, Curve]] = {name: ([], []) for name in _TITLES}
    whole_windows, warm = script["method"] == "pretrain" and script.get("max_length"), False
    for line, (before, last) in zip(log, pairwise(ends), strict=True):
        if not (before < last and all(step in timed for step in range(before + 1, last + 1))):
            continue
        rows: list[Any] = [timed[step] for step in range(before + 1, last + 1)]
        losses = [row["loss"] for row in rows if row.get("loss") is not None]
        values = {"loss": (line.loss, fmean(losses) if losses else None)}
        if warm:
            seconds, tokens = (fmean(row[name] for row in rows) for name in ("seconds", "tokens"))
            their_tokens = line.batch_size * script["max_length"] if whole_windows else tokens
            values |= {
                "seconds": (line.seconds, seconds),
                "throughput": (their_tokens / line.seconds, tokens / seconds),
            }
        warm = True
        for name, pair in values.items():
            for curve, value in zip(curves[name], pair, strict=True):
                curve += [] if value is None else [(last, value)]
    if not (measured := curves["seconds"][0]):
        raise SkyliftError(
            f"the log has steps {log[0].step} to {log[-1].step}, and {run.path} has {min(timed, default=0)} to "
            f"{max(timed, default=0)}. They must share the steps of two lines, so let both train for longer."
        )
    notes = [f"Speeds are medians over the log's lines from step {measured[0][0]:,} to {measured[-1][0]:,}."]
    if not whole_windows:
        notes.append("Both rates count the tokens of Skylift's steps, so MindSpeed's padding is no part of its rate.")
    return Comparison(curves, notes + _caveats(log[-1], DEFAULTS | run.options, script, packed))


def _caveats(line: LoggedStep, run: dict[str, Any], script: dict[str, Any], packed: bool) -> list[str]:
    is_benchmark = any(map(run.get, benchmark_mode.OPTIONS))
    if line.is_benchmark or is_benchmark:
        notes = ["This is a benchmark: its losses mean nothing."]
    else:
        notes = ["The two take the samples in different orders, so compare the trend of the losses, not one step's."]
    if line.batch_size != run.get("batch_size") and not packed:
        notes.append(f"The work differs: a step has {line.batch_size} samples there, and {run.get('batch_size')} here.")
    if line.is_benchmark and not is_benchmark:
        notes.append("The work may differ: only MindSpeed ran with --fix-router or --fix-sub-seq-length.")
    # Under torchrun a run does not record how many processes it had.
    for key in ("method", "max_length", "precision", *benchmark_mode.OPTIONS, *["nproc"] * bool(run.get("nproc"))):
        if script.get(key) not in (None, run.get(key)):
            notes.append(f"The work differs: {key} is {script[key]} in the script, and {run.get(key)} here.")
    return notes
