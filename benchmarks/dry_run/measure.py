"""The figures of one traced step."""

from collections import Counter

from torch._dynamo.utils import counters

from dry_run import compiler, native
from dry_run.timeline import TIMELINE


def measure(step):
    """Trace `step()`, which should have run before. Returns its figures, and its record."""
    TIMELINE.restart()
    compiler.FORWARD_GRAPHS.clear()
    native.peak_bytes.value, compiled = native.live_bytes.value, counters["stats"]["unique_graphs"]
    step()
    record = TIMELINE.restart()
    exposed = record.exposed()
    return {
        "graph_breaks": sum(counters["graph_break"].values()),
        "recompiles": counters["stats"]["unique_graphs"] - compiled,
        "host_syncs": sum(record.syncs.values()),
        "launches": record.host_launches,
        "gigabytes": round(sum(x.bytes for x in record.launches if x.link == "memory") / 1e9, 2),
        "teraflops": round(sum(x.flops for x in record.launches) / 1e12, 2),
        "peak_gib": round(native.peak_bytes.value / 2**30, 2),
        "collectives": len(exposed),
        "exposed_collectives": sum(bare > seconds / 2 for seconds, bare in exposed),
        "exposed_ms": round(1e3 * sum(bare for _, bare in exposed), 1),
        "step_ms": round(1e3 * record.seconds, 2),
        "syncs_at": dict(sorted(record.syncs.items())),
    }, record


def graphs_per_block(block_calls):
    """How many compiled graphs run, on average, for each of `block_calls`."""
    return round(sum(compiler.FORWARD_GRAPHS.values()) / block_calls)


def breakdown(record, top=25):
    """The kernels and transfers that take longest, as a table."""
    seconds, count, moved = Counter(), Counter(), Counter()
    for launch in record.launches:
        seconds[launch.name] += launch.seconds
        count[launch.name] += 1
        moved[launch.name] += launch.bytes
    rows = (
        f"{1e3 * x:9.2f} ms {count[name]:6}x {moved[name] / 1e9:9.2f} GB  {name[:110]}"
        for name, x in seconds.most_common(top)
    )
    breaks = (f"graph break: {' '.join(reason.split())[:400]}" for reason in counters["graph_break"])
    return "\n".join([*rows, *breaks])
