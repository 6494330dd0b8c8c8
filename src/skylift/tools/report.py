"""The HTML report of one or more runs. It has no script and loads nothing, and its security policy forbids both."""

from html import escape
from itertools import groupby
from math import prod
from typing import Any

from skylift.config.values import flag
from skylift.tools import samples
from skylift.tools.charts import COLOURS, Curve, chart
from skylift.tools.html import spread, table, text
from skylift.tools.records import RunLogs, differing_options, json_lines, ranked

TITLE = "<title>Skylift report</title>"
_TITLES = {
    "loss": "Loss",
    "eval_loss": "Validation loss",
    "eval_token_accuracy": "Validation token accuracy",
    "reward": "Reward",
    "eval_reward": "Validation reward",
    "completion_length": "Completion length",
    "grad_norm": "Gradient norm",
    "lr": "Learning rate",
    "throughput": "Tokens a second",
    "mfu": "MFU, %",
    "memory": "Peak memory, GiB",
}
_NOT_DRAWN = {"step", "tokens", "peak_bytes", "flops", "peak_flops", "published"}
_BY_SOURCE = "eval_loss/"
_STEPS_SHOWN, _PROMPTS_SHOWN = 12, 8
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
td.text { white-space: pre-wrap; min-width: 5em } details { margin: 4px 0 4px 12px } summary { cursor: pointer }
.note { color: var(--faint) } img { max-width: 180px }
.wide { overflow-x: auto } .wide td.text, .wide th { white-space: nowrap }
"""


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
    steps = []
    for step, file in spread(files, _STEPS_SHOWN):
        episodes = [episode for episode in json_lines(file)[1:] if not episode.get("carried")]
        groups = [list(group) for _, group in groupby(episodes, lambda episode: episode.get("group"))]
        prompts = "".join(map(_group_table, groups[:_PROMPTS_SHOWN]))
        steps.append(f"<details{' open' * (step == files[-1][0])}><summary>Step {step:,}</summary>{prompts}</details>")
    return "".join(steps)


def _group_table(episodes: list[dict[str, Any]]) -> str:
    def transcript(episode: dict[str, Any]) -> str:
        turns = [turn for turn in episode.get("turns") or () if isinstance(turn, dict)]
        return "\n".join(f"<i>{text(x.get('role'))}:</i> " * (len(turns) > 1) + text(x.get("content")) for x in turns)

    def reward(episode: dict[str, Any]) -> str:
        return f"{x:.3g}" if isinstance(x := episode.get("reward"), int | float) else text(episode.get("fault"))

    question = episodes[0].get("question") or f"Prompt {episodes[0].get('group')}"
    answers = table(["reward", "completion"], ([reward(episode), transcript(episode)] for episode in episodes))
    return f"<details open><summary>{text(question)}</summary>{answers}</details>"


def legend(number: int, name: Any) -> str:
    """A name beside the colour of its curves."""
    return f'<b style="color: {COLOURS[number % len(COLOURS)]}">■</b> {text(name)}'


def _best_cell(run: RunLogs) -> str:
    best = run.best()
    return f"{text(best.metric)} {best.value:.4g} at step {best.step:,}" if best else ""


def _overview(runs: list[RunLogs], names: list[str]) -> str:
    rows = []
    for name, run in zip(names, runs, strict=True):
        losses, tokens = run.curve("loss"), sum(value for _, value in run.curve("tokens"))
        options = [text(run.options.get(key, "")) for key in ("method", "model")]
        last_loss = f"{losses[-1][1]:.4g}" if losses else ""
        rows.append([name, *options, f"{max(run.steps, default=0):,}", f"{tokens:,.0f}", last_loss, _best_cell(run)])
    return table(["run", "method", "model", "steps", "tokens", "last loss", "best validation"], rows)


def _comparison(runs: list[RunLogs], names: list[str]) -> str:
    """A row for each run, the best first, and a column for each option that differs."""
    changed, places = differing_options(runs), {id(run): number for number, run in enumerate(runs)}
    order = [places[id(run)] for run in ranked(runs)]
    rows = ([names[n], _best_cell(runs[n]), *(text(values[n]) for values in changed.values())] for n in order)
    return f'<div class="wide">{table(["run", "best validation", *(escape(flag(key)) for key in changed)], rows)}</div>'


def _titles(runs: list[RunLogs]) -> dict[str, str]:
    """Of each chart, by its metric. Each source's validation loss follows the overall one."""
    logged = dict.fromkeys(name for run in runs for row in run.steps.values() for name in row)
    sources = {x: f"Validation loss: {x.removeprefix(_BY_SOURCE)}" for x in logged if x.startswith(_BY_SOURCE)}
    titles = {name: _TITLES[name] for name in ("loss", "eval_loss")} | sources | _TITLES
    return titles | {x: x for x in logged if x not in {*titles, *_NOT_DRAWN} and not x.endswith("seconds")}


def page(runs: list[RunLogs]) -> str:
    siblings = len(runs) > 1 and len({run.path.parent for run in runs}) == 1
    names = [legend(number, (siblings and run.path.name) or run.path) for number, run in enumerate(runs)]
    parts = ["<h1>Skylift report</h1>", _overview(runs, names)]
    if len(runs) > 1:
        parts += ["<h2>Options that differ</h2>", _comparison(runs, names)]
    charts = "".join(chart(title, [_curve(run, name) for run in runs]) for name, title in _titles(runs).items())
    parts.append(f'<h2>Curves, by step</h2><div class="charts">{charts or "No step has finished yet."}</div>')
    if any(not published for run in runs for _, published in run.curve("published")[-1:]):
        parts.append('<p class="note">MFU is relative to a timed matmul, as the device has no published peak.</p>')
    times = list(map(_time_breakdown, runs))
    kinds = list(dict.fromkeys(kind for each in times for kind, seconds in each.items() if seconds))
    shares = ([f"{x.get(k, 0):,.1f} s ({x.get(k, 0) / (sum(x.values()) or 1):.0%})" for k in kinds] for x in times)
    rows = [[name, *cells] for name, cells in zip(names, shares, strict=True)]
    parts += ["<h2>Where the time goes</h2>", table(["run", *kinds], rows)]
    for name, run in zip(names, runs, strict=True):
        if generated := samples.section(run):
            parts.append(f"<h2>Samples of {name}</h2>{generated}")
        if completions := _completions(run):
            parts.append(f"<h2>Completions of {name}</h2>{completions}")
    return document(parts)


def document(parts: list[str]) -> str:
    allowed = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
    policy = f'<meta http-equiv="Content-Security-Policy" content="{allowed}">'
    head = f'<meta charset="utf-8">{policy}<meta name="viewport" content="width=device-width">{TITLE}'
    body = f"<body>{''.join(parts)}</body>"
    return f'<!doctype html>\n<html lang="en"><head>{head}<style>{_STYLE}</style></head>{body}</html>\n'
