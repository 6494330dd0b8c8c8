"""The options that decide which model is built, and how its weights are stored and exported."""

from dataclasses import dataclass

import torch

from skylift.config import Config, LoraConfig, QuantConfig

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "fp8": torch.bfloat16}


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    is_reward: bool = False  # whether it has a score head in place of the language-model head
    is_frozen: bool = False  # whether it only runs forward, as a teacher does
    precision: str = "fp32"
    seed: int = 0
    dropout: bool = False
    mtp_layers: int = 0
    lora: LoraConfig = LoraConfig()
    quant: QuantConfig = QuantConfig()
    freeze: tuple[str, ...] = ()
    export_dtype: str = "auto"
    allow_pickle: bool = False

    @classmethod
    def of(cls, config: Config, is_reward: bool = False, is_frozen: bool = False) -> "ModelOptions":
        same_name = ("precision", "seed", "dropout", "lora", "quant", "export_dtype", "allow_pickle")
        values = {name: getattr(config, name) for name in same_name}
        return cls(
            is_reward=is_reward, is_frozen=is_frozen, mtp_layers=config.mtp.layers, freeze=config.media.freeze, **values
        )

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    @property
    def base_dtype(self) -> torch.dtype:
        """The type to load weights in. Under LoRA they are frozen, and so need no fp32 master copy."""
        return self.dtype if self.lora.rank or self.is_frozen else torch.float32

    @property
    def any_dropout(self) -> bool:
        return self.dropout or self.lora.dropout > 0
