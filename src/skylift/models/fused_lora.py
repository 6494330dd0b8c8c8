"""peft's LoRA layer with its update added by the second matmul itself, which saves four passes over the output."""

from typing import Any

import torch
from torch import Tensor

from skylift.models.hf_compat import lora_linear_class
from skylift.torch_compat import has_forward_hooks


class FusedLoraLinear(lora_linear_class()):  # type: ignore[misc]
    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        name, *others = self.active_adapters
        is_plain = not (args or kwargs or others or self.disable_adapters or self.merged or self.lora_variant)
        second: Any = self.lora_B[name] if is_plain and name in self.lora_B else None
        if second is None or second.bias is not None or has_forward_hooks(second):
            return super().forward(x, *args, **kwargs)
        output, narrow = self.base_layer(x), self.lora_A[name](self.lora_dropout[name](x)) * self.scaling[name]
        return torch.addmm(output.flatten(0, -2), narrow.flatten(0, -2), second.weight.T).view_as(output)
