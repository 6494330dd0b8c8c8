"""LoRA on stacked experts, as two more grouped matmuls on each expert's own tokens.

peft adds BA to the weights of every expert, in every forward pass, and autograd keeps that sum. It is as large as the
model, however few the tokens are.
"""

from typing import Any

import torch

from skylift.models import hf_compat, structure

ParamWrapper: Any = hf_compat.param_wrapper_class()


class FactoredExpertLora(ParamWrapper):
    """peft's layer in all but its forward pass, so peft still saves, loads and merges it."""

    def forward(self, x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        """Hands the factors down to `ops.experts.moe_forward`. Each adapted weight has such a layer."""
        if not (self.disable_adapters or self.merged):
            a, b, count = self.lora_A["default"].weight, self.lora_B["default"].weight, self.num_experts
            # peft's A is [experts x rank, in], and its B is [out, rank x experts].
            factors = a.unflatten(0, (count, -1)).mT, b.unflatten(1, (-1, count)).permute(2, 1, 0)
            own = {self.parameter_name: (*factors, self.scaling["default"])}
            kwargs["adapters"] = kwargs.get("adapters", {}) | own
        return self.base_layer(x, *args, **kwargs)


def use_factored_adapters(model: Any) -> bool:
    """Returns whether the experts have adapters. If so, they must run through `moe_forward` from now on."""
    layers = [x for x in model.modules() if isinstance(x, ParamWrapper) and structure.expert_modules(x)]
    if any(x.parameter_name not in ("gate_up_proj", "down_proj") for x in layers):  # A stored adapter may have a bias.
        return False
    for layer in layers:
        layer.__class__ = FactoredExpertLora
    return bool(layers)
