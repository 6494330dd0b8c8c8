"""Traces steps at real sizes for an H100, with no GPU. Counts are exact; times are roofline estimates.

It fails if a case cannot be traced, if a count is over its budget in budgets.json, or if a target is missed.
"""

import argparse
import gc
import json
import logging
import multiprocessing
import os
import sys
import traceback
from multiprocessing.connection import wait

from dry_run import fake_gpu

fake_gpu.install()
logging.getLogger("torch.utils._pytree").setLevel(logging.ERROR)  # torchao's import uses something deprecated

from dry_run import baseline, budgets, checks, compiler, decode, training  # noqa: E402
from dry_run.cases import CASES, IN_CI  # noqa: E402
from dry_run.measure import breakdown  # noqa: E402
from dry_run.tracer import Tracer  # noqa: E402
from skylift import console  # noqa: E402

_KINDS = {"training": training.trace, "baseline": baseline.trace, "decode": decode.trace, "check": checks.trace}


def trace(name, pipe):
    console.MUTED.set()
    try:
        with Tracer():
            figures, record = _KINDS[CASES[name].kind](CASES[name])
        pipe.send((figures, breakdown(record)))
    except Exception:
        pipe.send((None, traceback.format_exc(-16)))


def in_processes(names, count):
    """Yield (name, figures, text). Each case has a process of its own, forked from the thread that set torch up."""
    context, waiting, running = multiprocessing.get_context("fork"), list(names), {}
    gc.freeze()
    while waiting or running:
        while waiting and len(running) < count:
            reader, writer = context.Pipe(duplex=False)
            running[reader] = waiting[0], context.Process(target=trace, args=(waiting.pop(0), writer))
            running[reader][1].start()
            writer.close()
        for reader in wait(running):
            name, process = running.pop(reader)
            try:
                yield name, *reader.recv()
            except EOFError:
                yield name, None, "Its process died."
            process.join()


def main():
    parser = argparse.ArgumentParser(description=__doc__, prog="make dry-run ARGS=")
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"Default: those of CI. Any of: {', '.join(CASES)}.")
    parser.add_argument("--all", action="store_true", help="Every workload on every axis.")
    parser.add_argument("--no-build", action="store_true", help="Do not build Inductor's kernels.")
    parser.add_argument("--kernels", action="store_true", help="Show each case's costliest kernels and graph breaks.")
    parser.add_argument("--update", action="store_true", help="Write the counts to budgets.json.")
    options = parser.parse_args()
    if unknown := [name for name in options.cases if name not in CASES]:
        parser.error(f"there is no case {unknown[0]}")
    compiler.install()
    compiler.OPTIONS.build = not options.no_build
    names, results, problems = options.cases or (list(CASES) if options.all else IN_CI), {}, []
    for name, figures, text in in_processes(names, min(len(os.sched_getaffinity(0)), 8)):
        print(f"{name}: {'traced' if figures else 'FAILED'}", file=sys.stderr, flush=True)
        if options.kernels or not figures:
            print(f"{name} {json.dumps(figures)}\n{text}", flush=True)
        results |= {name: figures} if figures else {}
        problems += [] if figures else [f"{name} could not be traced"]
        if options.update:
            budgets.update(results)
    results = {name: results[name] for name in names if name in results}
    print(budgets.table(results))
    problems += [*budgets.exceeded(results), *budgets.missed_targets(results)]
    print(*problems, sep="\n")
    return bool(problems)


sys.exit(main())
