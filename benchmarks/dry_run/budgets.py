"""What the dry run's figures are held to: a budget for each count, and the targets."""

import json
from pathlib import Path

from dry_run.cases import CASES

_FILE = Path(__file__).with_name("budgets.json")
_EXACT = ["graphs_per_block", "recompiles", "host_syncs", "exposed_collectives"]
_ROUGH = ["launches", "gigabytes", "teraflops", "peak_gib"]  # These may exceed their budgets by 2%.
_ESTIMATE = "tokens_per_second"  # It is no budget. `make gpu-check` reports it beside what it measures.
_COLUMNS = {
    "graphs_per_block": "graphs for each block",
    "host_syncs": "host syncs",
    "launches": "launches",
    "gigabytes": "GB moved",
    "teraflops": "TFLOP",
    "peak_gib": "peak GiB",
    "planned_gib": "planned GiB",
    "exposed_collectives": "collectives not hidden",
    "recompute": "recompute",
    "step_ms": "estimated ms",
    "mfu": "estimated MFU",
}


def table(results):
    def cell(key, value):
        if value is None or isinstance(value, str):
            return value or ""
        return f"{value:.1%}" if key == "mfu" else f"{value:,.1f}" if isinstance(value, float) else f"{value:,}"

    rows = [["case", *_COLUMNS.values()], ["---", *["--:"] * len(_COLUMNS)]]
    rows += [[name, *(cell(key, figures.get(key)) for key in _COLUMNS)] for name, figures in results.items()]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def update(results):
    stored = json.loads(_FILE.read_text())
    stored |= {name: {key: x[key] for key in [*_EXACT, *_ROUGH, _ESTIMATE] if key in x} for name, x in results.items()}
    lines = (f"  {json.dumps(name)}: {json.dumps(stored[name])}" for name in CASES if name in stored)
    _FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def exceeded(results):
    stored = json.loads(_FILE.read_text())
    for name, figures in results.items():
        if name not in stored:
            yield f"{name} has no budget. Run it with --update."
        for key, budget in stored.get(name, {}).items():
            if key != _ESTIMATE and figures[key] > budget * (1.02 if key in _ROUGH else 1):
                yield f"{name}: {key} is {figures[key]}, over its budget of {budget}"


def missed_targets(results):
    """Unlike the budgets, `--update` does not move these."""
    for name, x in results.items():
        case = CASES[name]
        targets = dict(case.targets)
        if case.kind == "training" and not {"parallel.ep", "parallel.cp"} & case.options.keys():
            targets |= {"graphs_per_block": (1, 1), "host_syncs": (1, 1)}
        if case.kind == "baseline":  # It must really be compiled.
            targets["graphs_per_block"] = 1, 9
        if (peer := results.get(f"{name}-baseline")) is not None:
            targets["tokens_per_second"] = peer["tokens_per_second"], float("inf")
        for key, wanted in targets.items():
            if not (x[key] == wanted if isinstance(wanted, str) else wanted[0] <= x[key] <= wanted[1]):
                yield f"{name}: {key} is {x[key]}, and its target is {wanted}"
