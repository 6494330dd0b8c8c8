"""A step's groups, dealt out to the data-parallel ranks and cut into micro-batches.

Every rank works out the whole deal from the same samples, so nothing is sent. Ranks gather weights in step with each
other, so all run equally many micro-batches. A rank that has too few groups for that runs filler, a token at a time.
"""

from dataclasses import dataclass, field

from skylift.data.batching.balance import divide
from skylift.data.batching.batch import Batch
from skylift.data.batching.pack import Group, TokenBudget, costs, cut, ordered, trees
from skylift.data.batching.split import TokenSplit
from skylift.data.batching.tree import grow, side_by_side

_PER_STAGE = 4  # micro-batches for each pipeline rank, where the step has that many: the bubble is then under a fifth


@dataclass(frozen=True)
class MicrobatchSchedule:
    """This rank's place at the deal."""

    index: int = 0
    ranks: int = 1
    split: TokenSplit = field(default_factory=TokenSplit)
    stages: int = 1  # pipeline ranks
    least: int = 1  # the fewest micro-batches that the pipeline's schedule takes
    in_rounds: bool = False  # whether it takes only a multiple of count // stages
    one_at_a_time: bool = False  # whether the model runs each sequence in a pass of its own
    together: int = 1  # micro-batches that go through each block before any goes through the next

    def rounded(self, count: int) -> int:
        count = max(count, self.least)
        while self.in_rounds and count % (count // self.stages):
            count += 1
        return count


def assign_microbatches(
    groups: list[Group], budget: TokenBudget, schedule: MicrobatchSchedule = MicrobatchSchedule()
) -> list[Batch]:
    passes = 1 if schedule.one_at_a_time else None
    if schedule.ranks == schedule.stages == 1:
        return [schedule.split.batch(*pair, passes) for pair in trees(groups, budget)]
    if schedule.one_at_a_time:  # groups of like length run at the same time
        passes = max(map(len, groups), default=1)
        own = sorted(groups, key=lambda group: -sum(map(len, group)))[schedule.index :: schedule.ranks]
        parts = divide(own, schedule.rounded(-(-len(groups) // schedule.ranks)), budget)
    else:
        parts = _own_parts(groups, budget, schedule)
    batches = []
    for start in range(0, len(parts), schedule.together):
        runs = [[x for group in part for x in group] for part in parts[start : start + schedule.together] if part]
        tree = side_by_side([grow([x.keys for x in run], budget.sharing) for run in runs]) if runs else None
        batches.append(schedule.split.batch([x for run in runs for x in run], tree, passes))
    return batches


def _own_parts(groups: list[Group], budget: TokenBudget, schedule: MicrobatchSchedule) -> list[list[Group]]:
    shares = divide(ordered(groups, budget.sharing), schedule.ranks, budget)
    cuts = [cut(share, budget) for share in shares]
    count = max(map(len, cuts))
    if schedule.stages > 1:
        worthwhile = int(_tokens(groups, budget) / schedule.ranks * 8 // min(budget.enough, budget.tokens))
        count = max(count, min(_PER_STAGE * schedule.stages, len(groups) // schedule.ranks, worthwhile))
    count = schedule.rounded(count)
    parts = divide(shares[schedule.index], count, budget)
    if any(len(part) > 1 and _tokens(part, budget) > budget.tokens for part in parts):
        parts = cuts[schedule.index]  # less even, but within the budget
        while len(parts) < count:
            parts.sort(key=len)
            parts += divide(parts.pop(), 2, budget)
    return sorted(parts, key=lambda part: -_tokens(part, budget))


def _tokens(groups: list[Group], budget: TokenBudget) -> float:
    alone, saved = costs(groups, budget.sharing)
    return float(alone.sum() - saved.sum())
