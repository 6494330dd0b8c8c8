"""The names and shapes of a model's tensors as Hugging Face folders store them, from its config alone."""

import re

from skylift.errors import SkyliftError
from skylift.models import load
from skylift.models.source import ModelSource

FAMILIES = ("llama", "qwen2", "qwen3", "qwen3_moe", "glm", "glm4", "glm4_moe", "glm_moe_dsa", "seed_oss", "deepseek_v3")
EMBEDDING, NORM, HEAD = "model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"
_NUMBERS = re.compile(r"\.\d+\.")


class Outline:
    def __init__(self, source: ModelSource) -> None:
        self.config = config = source.config
        if config.model_type not in FAMILIES:
            raise SkyliftError(
                f"{source.folder} holds a {config.model_type} model, whose Megatron layout Skylift does not know. "
                f"It converts {', '.join(FAMILIES)}."
            )
        self.layers: int = config.num_hidden_layers
        self.latent = bool(getattr(config, "kv_lora_rank", None))
        self.experts, width = 0, config.hidden_size
        own: dict[str, tuple[int, ...]] = {}
        for name, tensor in load.build_meta_model(load.model_class(source, False), config).state_dict().items():
            path, _, leaf = name.rpartition(".")
            if not path.endswith(".experts"):
                own[name] = tuple(tensor.shape)
            elif leaf == "down_proj":  # in memory they are one tensor, and gate and up another
                self.experts, _, inner = tensor.shape
                shapes = {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
                own |= {f"{path}.{n}.{part}_proj.weight": x for n in range(self.experts) for part, x in shapes.items()}
        self._names = list(own)
        added = {"enorm": (width,), "hnorm": (width,), "eh_proj": (width, 2 * width), "shared_head.norm": (width,)}
        self._added = {f"{name}.weight": shape for name, shape in added.items()}
        own |= {f"model.layers.0.{name}": shape for name, shape in self._added.items()}
        self._shapes = {_NUMBERS.sub(".", name): shape for name, shape in own.items()}

    def shape(self, name: str) -> tuple[int, ...] | None:
        """None if no layer has such a tensor."""
        return self._shapes.get(_NUMBERS.sub(".", name))

    def names(self, mtp_layers: int) -> list[str]:
        """Those that must be there. Multi-token prediction's layers follow the last, and are built like it."""
        last = f"model.layers.{self.layers - 1}."
        inner = [*(name.removeprefix(last) for name in self._names if name.startswith(last)), *self._added]
        return self._names + [f"model.layers.{self.layers + n}.{name}" for n in range(mtp_layers) for name in inner]

    def copies(self, mtp_layers: int) -> dict[str, str]:
        """Names under which a folder may repeat a tensor that Megatron holds once, and that tensor's."""
        shared = {"embed_tokens.weight": EMBEDDING, "shared_head.head.weight": HEAD}
        return {f"model.layers.{self.layers + n}.{name}": x for n in range(mtp_layers) for name, x in shared.items()}
