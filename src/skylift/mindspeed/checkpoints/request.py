"""What `skylift convert` was asked for, and which way that goes. It is decided and checked without torch."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from skylift.engine import preflight
from skylift.errors import SkyliftError
from skylift.mindspeed.checkpoints import is_megatron
from skylift.models import hubs

# With --to hf, these layout flags stand in for the args of a source that records none.
EXPERT_ARGS = {"etp": "expert_tensor_parallel_size", "tp_extend_ep": "moe_tp_extend_ep"}
_SOURCES = {
    "megatron": "the Megatron checkpoint",
    "run": "the Skylift checkpoint of",
    "adapter": "the LoRA adapter",
    "model": "the Hugging Face model",
}


@dataclass(frozen=True, kw_only=True)
class Request:
    model: str
    output: Path
    to: str | None = None
    config: str | None = None
    lora: Path | None = None
    weights_only: bool = False
    keep_adapter: bool = False
    allow_pickle: bool = False
    export_dtype: str = "auto"

    @cached_property
    def source(self) -> Literal["megatron", "run", "adapter", "model"]:
        if is_megatron(self.model):
            return "megatron"
        if preflight.is_run(Path(self.model).expanduser()):
            return "run"
        preflight.check_model(self.model)
        return "adapter" if (hubs.fetch(self.model) / "adapter_config.json").exists() else "model"

    def target(self, layout: dict[str, Any]) -> str:
        """The format to write, "hf" or "megatron". Fails on an option that has no effect on the way there."""
        source = self.source
        to = self.to or ("megatron" if source == "model" or layout else "hf")
        if source == "model" and to == "hf":
            raise SkyliftError(f"{self.model} is a whole Hugging Face model already.")
        if (self.config or self.lora) and source != "megatron":
            raise SkyliftError("--config and --lora are for a Megatron checkpoint.")
        if self.keep_adapter and not (source == "run" and to == "hf"):
            raise SkyliftError("--keep-adapter is for a Skylift checkpoint, with --to hf.")
        if self.export_dtype != "auto" and (source in ("megatron", "model") or self.keep_adapter):
            reason = "it is for merging an adapter, or a run's full weights"
            raise SkyliftError(f"--export-dtype has no effect here: {reason}.")
        if self.allow_pickle and source == "megatron":
            reason = "a Megatron checkpoint is read without running its pickles"
            raise SkyliftError(f"--allow-pickle has no effect here: {reason}.")
        if to == "hf" and (unused := layout.keys() - (EXPERT_ARGS if source == "megatron" else ())):
            raise SkyliftError(f"--{min(unused).replace('_', '-')} has no effect here: it needs --to megatron.")
        if self.lora and not self.lora.is_dir():
            raise SkyliftError(f"--lora: the folder {self.lora} does not exist. Check the path.")
        if self.config:
            hubs.fetch(self.config)
        return to

    def direction(self, to: str) -> str:
        """A sentence that says what is about to be made of what."""
        result = "a Hugging Face model" if to == "hf" else "a Megatron checkpoint"
        result = "a LoRA adapter" if self.keep_adapter else result
        merges = ", with the adapter merged into its base model" * bool(self.source == "adapter" or self.lora)
        aside = " For GGUF, give that folder to llama.cpp's converter instead." * (
            self.source == "model" and not self.to
        )
        return f"Converting {_SOURCES[self.source]} {self.model} into {result}{merges}.{aside}"
