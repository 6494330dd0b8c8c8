"""The names and shapes of a model's tensors as a Hugging Face folder stores them, from the model on the meta device."""

import re

from skylift.errors import SkyliftError
from skylift.models import load
from skylift.models.source import ModelSource

FAMILIES = ("llama", "qwen2", "qwen3", "qwen3_moe", "glm", "glm4", "glm4_moe", "glm_moe_dsa", "seed_oss", "deepseek_v3")
EMBEDDING, NORM, HEAD = "model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"
_INDEX = re.compile(r"\.\d+\.")  # of a layer or an expert


class MetaModel:
    def __init__(self, source: ModelSource) -> None:
        self.config = config = source.config
        if config.model_type not in FAMILIES:
            problem = f"holds a {config.model_type} model, whose Megatron layout Skylift does not know"
            raise SkyliftError(f"{source.folder} {problem}. It converts {', '.join(FAMILIES)}.")
        self.layers: int = config.num_hidden_layers
        self.has_mla = bool(getattr(config, "kv_lora_rank", None))
        self.experts, hidden = 0, config.hidden_size
        shapes: dict[str, tuple[int, ...]] = {}
        for name, tensor in load.build_meta_model(load.model_class(source, False), config).state_dict().items():
            module, _, leaf = name.rpartition(".")
            if not module.endswith(".experts"):
                shapes[name] = tuple(tensor.shape)
            elif leaf == "down_proj":  # in memory the experts are stacked, and on disk each has its own tensors
                self.experts, _, ffn = tensor.shape
                parts = {"gate": (ffn, hidden), "up": (ffn, hidden), "down": (hidden, ffn)}
                shapes |= {f"{module}.{n}.{x}_proj.weight": parts[x] for n in range(self.experts) for x in parts}
        self._names = list(shapes)
        mtp = {"enorm": (hidden,), "hnorm": (hidden,), "eh_proj": (hidden, 2 * hidden), "shared_head.norm": (hidden,)}
        self._mtp_names = [f"{module}.weight" for module in mtp]
        shapes |= {f"model.layers.0.{module}.weight": shape for module, shape in mtp.items()}
        self._shapes = {_INDEX.sub(".", name): shape for name, shape in shapes.items()}

    def shape(self, name: str) -> tuple[int, ...]:
        """Empty if no layer has such a tensor."""
        return self._shapes.get(_INDEX.sub(".", name), ())

    def required_names(self, mtp_layers: int) -> list[str]:
        """The layers of multi-token prediction (MTP) are numbered after the last layer, and are built like it."""
        last = f"model.layers.{self.layers - 1}."
        inner = [name.removeprefix(last) for name in self._names if name.startswith(last)] + self._mtp_names
        return self._names + [f"model.layers.{self.layers + n}.{name}" for n in range(mtp_layers) for name in inner]

    def mtp_copies(self, mtp_layers: int) -> dict[str, str]:
        """An MTP layer may repeat the embedding and head, which Megatron holds once. Maps each copy to its original."""
        shared = {"embed_tokens.weight": EMBEDDING, "shared_head.head.weight": HEAD}
        return {f"model.layers.{self.layers + n}.{name}": x for n in range(mtp_layers) for name, x in shared.items()}
