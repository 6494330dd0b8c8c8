"""Noticing that the rewards teach nothing, because no sample has earned more than another."""

from dataclasses import dataclass, field
from statistics import fmean

from skylift.console import warn
from skylift.rl.episode import Episode


@dataclass
class StallCheck:
    """Warns after 3 steps in a row without an advantage, then after 30, 300 and so on."""

    has_critic: bool  # A critic compares a sample with those of other prompts and steps too.
    _steps: int = 0
    _warn_at: int = 3
    _rewards: set[float] = field(default_factory=set)  # of those steps

    def observe(self, groups: list[list[Episode]]) -> None:
        by_group = [{episode.reward or 0.0 for episode in group} for group in groups]
        self._rewards = self._rewards.union(*by_group)
        across_prompts = self.has_critic or all(len(group) == 1 for group in groups)
        if any(len(rewards) > 1 for rewards in ([self._rewards] if across_prompts else by_group)):
            self._steps, self._rewards = 0, set()
            return
        self._steps += 1
        if self._steps == self._warn_at:
            self._warn_at *= 10
            same = f"every sample earned {min(self._rewards):g}"
            same = same if len(self._rewards) == 1 else "all the samples of a prompt earned the same"
            warn(
                f"no group has had an advantage for {self._steps} steps: {same}, so the reward teaches nothing. "
                + _advice(groups)
            )


def _advice(groups: list[list[Episode]]) -> str:
    if (cut := fmean(not episode.stopped for group in groups for episode in group)) > 0.5:
        return f"{cut:.0%} of the last step's samples were cut off. Raise --rl.max-new-tokens, or check the reward."
    if all(len(group) > 1 and all(x.tokens == group[0].tokens for x in group) for group in groups):
        return "The samples of each prompt are identical. Raise --rl.temperature, --rl.top-k or --rl.top-p."
    return "Read the samples in the run's rollouts folder: the reward may be wrong, or the prompts too hard or easy."
