"""Assigning a step's groups to the data-parallel ranks, and to micro-batches for gradient accumulation.

Every rank computes the whole assignment from the same samples, so nothing is communicated. The ranks all-gather weights
in lockstep, so all run equally many micro-batches. A rank that has too few groups runs micro-batches of padding.
"""

from dataclasses import dataclass, field

from skylift.data.batching import pack
from skylift.data.batching.balance import partition_groups
from skylift.data.batching.batch import Batch
from skylift.data.batching.pack import Group, TokenBudget
from skylift.data.batching.split import TokenSplit
from skylift.data.batching.tree import build_tree, concatenate_trees

_PER_STAGE = 4  # micro-batches for each pipeline rank, where the step has that many: the bubble is then under a fifth


@dataclass(frozen=True)
class MicrobatchSchedule:
    """This rank's position in the parallel layout, and what that layout demands of a step's micro-batches."""

    index: int = 0  # the data-parallel rank
    ranks: int = 1  # the data-parallel size
    split: TokenSplit = field(default_factory=TokenSplit)
    stages: int = 1  # pipeline ranks
    min_microbatches: int = 1  # the fewest that the pipeline's schedule takes
    interleaved: bool = False  # such a schedule takes only a count that is a multiple of count // stages
    unpacked: bool = False  # the model cannot use sequence packing, and runs each sequence in a pass of its own
    fused_microbatches: int = 1  # this many go through each block before any goes through the next

    def round_count(self, count: int) -> int:
        count = max(count, self.min_microbatches)
        while self.interleaved and count % (count // self.stages):
            count += 1
        return count


def assign_microbatches(
    groups: list[Group], budget: TokenBudget, schedule: MicrobatchSchedule = MicrobatchSchedule()
) -> list[Batch]:
    passes = 1 if schedule.unpacked else None
    if schedule.ranks == schedule.stages == 1:
        return [schedule.split.batch(*pair, passes) for pair in pack.pack_microbatches(groups, budget)]
    if schedule.unpacked:  # the ranks wait for each other, so groups of similar length run at the same time
        passes = max(map(len, groups), default=1)
        own = sorted(groups, key=lambda group: -sum(map(len, group)))[schedule.index :: schedule.ranks]
        parts = partition_groups(own, schedule.round_count(-(-len(groups) // schedule.ranks)), budget)
    else:
        parts = _local_microbatches(groups, budget, schedule)
    batches = []
    for start in range(0, len(parts), schedule.fused_microbatches):
        fused = parts[start : start + schedule.fused_microbatches]
        runs = [[x for group in part for x in group] for part in fused if part]
        tree = concatenate_trees([build_tree([x.keys for x in run], budget.sharing) for run in runs]) if runs else None
        batches.append(schedule.split.batch([x for run in runs for x in run], tree, passes))
    return batches


def _local_microbatches(groups: list[Group], budget: TokenBudget, schedule: MicrobatchSchedule) -> list[list[Group]]:
    shares = partition_groups(pack.sort_by_prefix(groups, budget.sharing), schedule.ranks, budget)
    cuts = [pack.split_to_budget(share, budget) for share in shares]
    count = max(map(len, cuts))
    if schedule.stages > 1:
        full_size = min(budget.saturating_tokens, budget.tokens)
        worthwhile = int(_tokens(groups, budget) / schedule.ranks * 8 // full_size)  # none below an eighth of that
        count = max(count, min(_PER_STAGE * schedule.stages, len(groups) // schedule.ranks, worthwhile))
    count = schedule.round_count(count)
    parts = partition_groups(shares[schedule.index], count, budget)
    if any(len(part) > 1 and _tokens(part, budget) > budget.tokens for part in parts):
        parts = cuts[schedule.index]  # less even, but within the budget
        while len(parts) < count:
            parts.sort(key=len)
            parts += partition_groups(parts.pop(), 2, budget)
    return sorted(parts, key=lambda part: -_tokens(part, budget))


def _tokens(groups: list[Group], budget: TokenBudget) -> float:
    alone, saved = pack.token_costs(groups, budget.sharing)
    return float(alone.sum() - saved.sum())
