"""Which layers each pipeline stage gets, and which rank runs it."""

from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from skylift.config import ParallelConfig
from skylift.distributed.tensor_plans import Unsupported
from skylift.models import mtp, structure


def stage_ranks(options: ParallelConfig) -> list[int]:
    """The pipeline rank that runs each stage. Interleaved schedules give a rank several virtual stages."""
    ranks = list(range(options.pp))
    if options.pp_schedule == "dualpipev":
        return ranks + ranks[::-1]
    return ranks * (1 if options.pp_schedule == "1f1b" else options.pp_chunks or 2)


def layers(model: Any, options: ParallelConfig, is_reward: bool) -> list[range]:
    """The layers of each stage. MTP layers go with the head, and are not counted in `--parallel.pp-layers`."""
    mtp_blocks, stages = list(mtp.layers(model).values()), len(stage_ranks(options))
    blocks = [block for block in structure.block_list(model)[1] if block not in mtp_blocks]
    config = model.config.get_text_config()
    # A GLM-5 layer without an indexer takes its selection from the layer before.
    kinds = getattr(config, "indexer_types", None) or ["full"] * len(blocks)
    allowed = [layer for layer in range(1, len(blocks)) if kinds[layer] != "shared"]
    if given := options.pp_layers:
        if len(given) != stages or sum(given) != len(blocks):
            raise Unsupported(f"--parallel.pp-layers must be {stages} numbers that add up to its {len(blocks)} layers")
        boundaries = list(accumulate(given))[:-1]
        if bad := set(boundaries) - set(allowed):
            raise Unsupported(f"a stage cannot start at layer {min(bad)}, which shares the indexer of the one before")
    elif len(allowed) + 1 < stages:
        raise Unsupported(f"its layers make at most {len(allowed) + 1} stages, and this needs {stages}")
    else:
        work = [structure.active_parameters(block, config) for block in blocks]
        work[-1] += 0 if is_reward else config.vocab_size * config.hidden_size * (1 + len(mtp_blocks))
        work[-1] += sum(structure.active_parameters(block, config) for block in mtp_blocks)
        boundaries = _balance(np.cumsum([0.0, *work]), allowed, stages)
    return [range(start, end) for start, end in pairwise([0, *boundaries, len(blocks) + len(mtp_blocks)])]


def _balance(cumulative: np.ndarray, allowed: list[int], stages: int) -> list[int]:
    """Choose the stage boundaries that minimise the sum of squared work, by dynamic programming."""
    points = np.array([0, *allowed, len(cumulative) - 1])
    spans = cumulative[points] - cumulative[points][:, None]
    costs = np.where(points > points[:, None], spans**2, np.inf)
    best, choices = costs[0], []
    for _ in range(stages - 1):
        totals = best[:, None] + costs
        best = totals.min(axis=0)
        choices.append(totals.argmin(axis=0))
    path = list(accumulate(reversed(choices), lambda end, choice: int(choice[end]), initial=len(points) - 1))
    return [int(points[index]) for index in reversed(path[1:])]
