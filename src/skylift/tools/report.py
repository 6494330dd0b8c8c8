"""The HTML report of one or more runs. It has no script and loads nothing, and its security policy forbids both."""

from collections.abc import Iterable
from html import escape
from itertools import groupby
from math import prod
from typing import Any

from skylift.config.values import flag
from skylift.console import printable
from skylift.tools.charts import COLOURS, Curve, chart
from skylift.tools.records import RunLogs, differing_options, json_lines

TITLE = "<title>Skylift report</title>"
_TITLES = {
    "loss": "Loss",
    "eval_loss": "Validation loss",
    "reward": "Reward",
    "completion_length": "Completion length",
    "grad_norm": "Gradient norm",
    "lr": "Learning rate",
    "throughput": "Tokens a second",
    "mfu": "MFU, %",
    "memory": "Peak memory, GiB",
}
_NOT_DRAWN = {"step", "tokens", "peak_bytes", "flops", "peak_flops", "published"}
_STEPS_SHOWN, _PROMPTS_SHOWN, _MAX_CHARS = 12, 8, 4000
_STYLE = """
:root { color-scheme: light dark; --line: #8883; --faint: #7c8594 }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 1200px; margin: 24px auto; padding: 0 16px }
h1 { font-size: 24px } h2 { font-size: 18px; margin: 28px 0 8px } h3 { font-size: 15px }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(300px, 1fr)); gap: 12px }
figure { margin: 0; padding: 8px; border: 1px solid var(--line); border-radius: 6px } figcaption { font-weight: 600 }
svg text { font-size: 11px; fill: var(--faint) } .grid { stroke: var(--line) }
polyline { fill: none; stroke-width: 1.4; stroke-linejoin: round }
table { border-collapse: collapse } th { text-align: left; color: var(--faint); font-weight: 500 }
td, th { padding: 3px 18px 3px 0; border-bottom: 1px solid var(--line); vertical-align: top; overflow-wrap: anywhere }
td.text { white-space: pre-wrap } details { margin: 4px 0 4px 12px } summary { cursor: pointer }
.note { color: var(--faint) }
"""


def _text(value: Any) -> str:
    text = str(value)
    return escape(printable(text if len(text) <= _MAX_CHARS else f"{text[:_MAX_CHARS]} [...]"))


def table(heads: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    """The cells are HTML, which the caller must have escaped."""
    body = "".join("<tr>" + "".join(f'<td class="text">{cell}</td>' for cell in row) + "</tr>" for row in rows)
    return f"<table><tr>{''.join(f'<th>{head}</th>' for head in heads)}</tr>{body}</table>"


def _curve(run: RunLogs, name: str) -> Curve:
    def ratio(numerator: str, *denominators: str, factor: float = 1.0) -> Curve:
        rows: Any = {step: row for step, row in run.steps.items() if all(map(row.get, (numerator, *denominators)))}
        return [(step, factor * row[numerator] / prod(row[x] for x in denominators)) for step, row in rows.items()]

    if name == "throughput":
        return ratio("tokens", "seconds")
    if name == "mfu":
        return ratio("flops", "seconds", "peak_flops", factor=100)
    return [(step, size / 2**30) for step, size in run.curve("peak_bytes")] if name == "memory" else run.curve(name)


def _time_breakdown(run: RunLogs) -> dict[str, float]:
    def total(name: str) -> float:
        return sum(value for _, value in run.curve(f"{name}_seconds" if name else "seconds"))

    waiting = "rollout" if run.curve("rollout_seconds") else "data"
    parts = {waiting: total("wait"), "forward, backward and update": total("") - total("wait")}
    return parts | {"reference": total("reference"), "validation": total("validation"), "saving": total("save")}


def _completions(run: RunLogs) -> str:
    files = list(run.files_by_step("rollouts", ".jsonl").items())
    chosen = sorted({round(n * (len(files) - 1) / (_STEPS_SHOWN - 1)) for n in range(_STEPS_SHOWN)}) if files else []
    steps = []
    for step, file in (files[index] for index in chosen):
        episodes = [episode for episode in json_lines(file)[1:] if not episode.get("carried")]
        groups = [list(group) for _, group in groupby(episodes, lambda episode: episode.get("group"))]
        prompts = "".join(map(_group_table, groups[:_PROMPTS_SHOWN]))
        steps.append(f"<details{' open' * (step == files[-1][0])}><summary>Step {step:,}</summary>{prompts}</details>")
    return "".join(steps)


def _group_table(episodes: list[dict[str, Any]]) -> str:
    def transcript(episode: dict[str, Any]) -> str:
        turns = [turn for turn in episode.get("turns") or () if isinstance(turn, dict)]
        return "\n".join(f"<i>{_text(x.get('role'))}:</i> " * (len(turns) > 1) + _text(x.get("content")) for x in turns)

    def reward(episode: dict[str, Any]) -> str:
        return f"{x:.3g}" if isinstance(x := episode.get("reward"), int | float) else _text(episode.get("fault"))

    question = episodes[0].get("question") or f"Prompt {episodes[0].get('group')}"
    answers = table(["reward", "completion"], ([reward(episode), transcript(episode)] for episode in episodes))
    return f"<details open><summary>{_text(question)}</summary>{answers}</details>"


def legend(number: int, name: Any) -> str:
    """A name beside the colour of its curves."""
    return f'<b style="color: {COLOURS[number % len(COLOURS)]}">■</b> {_text(name)}'


def page(runs: list[RunLogs]) -> str:
    names = [legend(number, run.path) for number, run in enumerate(runs)]
    rows = []
    for name, run in zip(names, runs, strict=True):
        losses, tokens = run.curve("loss"), sum(value for _, value in run.curve("tokens"))
        options = [_text(run.options.get(key, "")) for key in ("method", "model")]
        last_loss = f"{losses[-1][1]:.4g}" if losses else ""
        rows.append([name, *options, f"{max(run.steps, default=0):,}", f"{tokens:,.0f}", last_loss])
    parts = ["<h1>Skylift report</h1>", table(["run", "method", "model", "steps", "tokens", "last loss"], rows)]
    others = dict.fromkeys(name for run in runs for row in run.steps.values() for name in row)
    titles = _TITLES | {x: x for x in others if x not in {*_TITLES, *_NOT_DRAWN} and not x.endswith("seconds")}
    charts = "".join(chart(title, [_curve(run, name) for run in runs]) for name, title in titles.items())
    parts.append(f'<h2>Curves, by step</h2><div class="charts">{charts or "No step has finished yet."}</div>')
    if any(not published for run in runs for _, published in run.curve("published")[-1:]):
        parts.append('<p class="note">MFU is relative to a timed matmul, as the device has no published peak.</p>')
    times = list(map(_time_breakdown, runs))
    kinds = list(dict.fromkeys(kind for each in times for kind, seconds in each.items() if seconds))
    shares = ([f"{x.get(k, 0):,.1f} s ({x.get(k, 0) / (sum(x.values()) or 1):.0%})" for k in kinds] for x in times)
    rows = [[name, *cells] for name, cells in zip(names, shares, strict=True)]
    parts += ["<h2>Where the time goes</h2>", table(["run", *kinds], rows)]
    if len(runs) > 1:
        changed = ([escape(flag(key)), *map(_text, values)] for key, values in differing_options(runs).items())
        parts += ["<h2>Options that differ</h2>", table(["option", *names], changed)]
    for name, run in zip(names, runs, strict=True):
        if completions := _completions(run):
            parts.append(f"<h2>Completions of {name}</h2>{completions}")
    return document(parts)


def document(parts: list[str]) -> str:
    policy = "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">"
    head = f'<meta charset="utf-8">{policy}<meta name="viewport" content="width=device-width">{TITLE}'
    body = f"<body>{''.join(parts)}</body>"
    return f'<!doctype html>\n<html lang="en"><head>{head}<style>{_STYLE}</style></head>{body}</html>\n'
