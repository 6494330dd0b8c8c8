"""A transformers model that the user has built, in place of a folder.

Training replaces modules and the attention function, which would break the user's own calls. So it works on a copy of
the module tree. In one process that copy shares the user's parameters, and their model learns in place.
"""

import copy
import re
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import nn

from skylift.errors import SkyliftError
from skylift.region import Region


class InMemoryModel:
    def __init__(self, model: Any) -> None:
        if not isinstance(model, transformers.PreTrainedModel) or getattr(model, "peft_config", None):
            raise SkyliftError(
                f"the model is a {type(model).__name__}. Give a name, a folder or a transformers model with no "
                "adapter. To train an adapter, pass lora=skylift.LoraConfig(rank=16) or a saved adapter's folder."
            )
        if getattr(model, "hf_quantizer", None) or any(x.is_meta for x in model.parameters()):
            raise SkyliftError("the model is quantised or offloaded. Give its name or folder, or load it plainly.")
        self.model = model
        self.state = model.state_dict()  # the starting weights

    def __contains__(self, name: str) -> bool:
        return name in self.state

    def read(self, name: str, region: Region) -> torch.Tensor:
        return region.take(self.state[name])

    def checksum(self) -> float:
        return sum(float(tensor.flatten()[:256].double().sum()) for tensor in self.state.values())

    def shared_copy(self, device: torch.device, dropout: bool) -> Any:
        """The starting weights move to host memory first, since a reference model may need them later."""
        self.state = {name: tensor.to("cpu", copy=True) for name, tensor in self.state.items()}
        self.model.to(device)
        return self._copy(lambda parameter: parameter, dropout)

    def separate_copy(self, device: str, dropout: bool) -> Any:
        def duplicate(parameter: nn.Parameter) -> nn.Parameter:
            return nn.Parameter(parameter.detach().to(device, copy=True), parameter.requires_grad)

        return self._copy(duplicate, dropout).to(device)

    def _copy(self, parameter_for: Callable[[nn.Parameter], nn.Parameter], dropout: bool) -> Any:
        model = copy.deepcopy(self.model, {id(x): x for x in self.model.parameters()})
        if model.use_kernels:  # Skylift brings its own. The Hub's cannot be turned off later, on the meta device.
            model.use_kernels = False
        model = copy.deepcopy(model, {id(x): parameter_for(x) for x in model.parameters()})
        # Modules read their rates from the config when they are built, so both have to be cleared.
        owners = [owner for module in model.modules() for owner in (module, getattr(module, "config", module))]
        for owner in [] if dropout else owners:
            for name, value in vars(owner).items():
                if isinstance(value, float) and re.search("dropout|pdrop|layerdrop", name):
                    setattr(owner, name, 0.0)
        return model
