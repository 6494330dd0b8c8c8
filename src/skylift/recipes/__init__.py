"""The built-in methods. Each is one file that uses only Skylift's public names, so it can be copied and changed.

A recipe has:

- `OPTIONS`: for each `--method` that it serves, the options and groups that not every method takes.
- `VIEW`: how it reads rows, which `skylift inspect` and `skylift plan` also ask.
- `configure(config)`: its rules and its defaults.
- `train(config, rows, loss, callbacks)`: its loop, which runs on every rank.
"""

from types import ModuleType

import skylift
from skylift.recipes import diffusion, diffusion_dpo, distill, dpo, flow_grpo, grpo, ppo, pretrain, reward, sft

_ALL = (sft, pretrain, dpo, reward, grpo, ppo, distill, diffusion, diffusion_dpo, flow_grpo)
RECIPES: dict[str, ModuleType] = {method: recipe for recipe in _ALL for method in recipe.OPTIONS}


def pick(config: skylift.Config) -> ModuleType:
    return RECIPES[config.method]


def refuse_foreign_options(config: skylift.Config) -> None:
    """Fail if an option is set that only other methods take."""
    takers: dict[str, list[str]] = {}
    for method, recipe in RECIPES.items():
        for name in recipe.OPTIONS[method]:
            takers.setdefault(name, []).append(method)
    for name, (*others, last) in takers.items():
        if config.method not in (*others, last):
            config.refuse_changed([name], f"needs --method {', '.join(others)}{' or ' * bool(others)}{last}")
