"""A pipeline's transformer: its meta model, each rank's shards of its weights, and its export."""

import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import accelerate
import peft
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import nn

from skylift.config import DiffusionConfig
from skylift.diffusion.pipeline import ADAPTER, INDEX, Pipeline
from skylift.distributed import fsdp
from skylift.distributed.layout import ShardSpec
from skylift.distributed.mesh import Mesh
from skylift.distributed.shards import Shards
from skylift.errors import SkyliftError, first_line
from skylift.models import export, load, lora
from skylift.models.options import DTYPES, ModelOptions
from skylift.models.source import read_json
from skylift.region import Region

_STEM = "diffusion_pytorch_model"


class Root(nn.Module):
    """What FSDP is put around."""

    def __init__(self, model: Any, predict: Any) -> None:
        super().__init__()
        self.model, self._predict = model, predict
        self.blocks = [x for child in model.children() if isinstance(child, nn.ModuleList) for x in child]

    def forward(self, *args: Any) -> torch.Tensor:
        return self._predict(self.model, *args)


class Denoiser:
    def __init__(self, pipeline: Pipeline, options: ModelOptions, sizes: DiffusionConfig) -> None:
        """No weight is read yet. Buffers that are not stored, such as RoPE's, are made now."""
        self._pipeline, self.options, self._sizes = pipeline, options, sizes
        self._files = _stored(pipeline.folder / "transformer")
        self.from_random = not self._files
        with accelerate.init_empty_weights(include_buffers=False):
            self.model = pipeline.build("transformer")
        self.root = Root(self.model, pipeline.family.predict)
        for name, tensor in () if self.from_random else self.model.state_dict().items():
            if name not in self._files or self._files[name].get_slice(name).get_shape() != list(tensor.shape):
                raise SkyliftError(f"the transformer of {pipeline.base} lacks {name}, or has it in another shape.")
        if options.lora.rank:
            self._adapt()

    def _adapt(self) -> None:
        options, inside = self.options.lora, {x for block in self.root.blocks for x in block.modules()}
        layers = {path: x for path, x in self.model.named_modules() if isinstance(x, nn.Linear)}
        for name in options.targets:
            if not any(lora.matches(path, name) for path in layers):
                raise SkyliftError(f"--lora.targets: the transformer has no linear layer named {name!r}.")
        targets = list(options.targets) or [path for path, layer in layers.items() if layer in inside]
        settings = peft.LoraConfig(r=options.rank, lora_alpha=options.alpha, target_modules=targets)
        peft.inject_adapter_in_model(settings, self.model)

    @torch.no_grad()
    def load_shards(self, mesh: Mesh) -> Shards:
        model, options = self.model, self.options
        for parameter in model.parameters():
            parameter.data = parameter.data.to(torch.float32 if parameter.requires_grad else options.base_dtype)
        specs = {x: ShardSpec(tuple(x.shape)) for x in model.parameters()}
        named, buffers = {name: specs[x] for name, x in model.named_parameters()}, dict(model.named_buffers())
        fsdp.shard(model, [self.root], [], mesh, specs, options.dtype)
        self.root.to_empty(device=mesh.device)
        shards = Shards(model, mesh, named, {})
        with mesh.world.propagate_errors():
            read = self._reader()
            for name, shard in shards.local.items():
                if shard.region.numel():
                    shard.tensor.copy_(read(name, shard.region))
            for name, buffer in model.named_buffers():
                buffer.copy_(self._files[name].get_tensor(name) if name in self._files else buffers[name])
        return shards

    def _reader(self) -> Callable[[str, Region], torch.Tensor]:
        seed = self.options.seed
        torch.manual_seed(load.seed_for(seed, "transformer"))
        drawn = self._pipeline.build("transformer").state_dict() if self.from_random else {}

        def read(name: str, region: Region) -> torch.Tensor:
            if ".lora_" in name:
                return region.take(lora.initial_value(name, region.shape, seed))
            name = name.replace(".base_layer", "")
            return region.take(drawn[name] if drawn else self._files[name].get_slice(name))

        return read

    def tensors(self, fetch: Callable[[str, torch.dtype], torch.Tensor]) -> Iterator[tuple[str, torch.Tensor]]:
        """What an export has. An adapter's scale goes into its second matrix, since the format has no place for it."""
        options, buffers = self.options, dict(self.model.named_buffers())
        for name, tensor in self.model.state_dict(keep_vars=True).items():
            if not options.lora.rank:
                yield name, buffers[name].cpu() if name in buffers else fetch(name, self._export_dtype(name))
            elif tensor.requires_grad:
                scale = (options.lora.alpha or 0.0) / options.lora.rank if ".lora_B." in name else 1.0
                yield "transformer." + re.sub(r"\.default(?=\.weight$)", "", name), fetch(name, torch.float32) * scale

    def _export_dtype(self, name: str) -> torch.dtype:
        if self.options.export_dtype != "auto":
            return DTYPES[self.options.export_dtype]
        stored = self._files[name].get_slice(name).get_dtype() if self._files else ""
        halves = {"BF16": torch.bfloat16, "F16": torch.float16} if self.options.precision != "fp32" else {}
        return halves.get(stored, torch.float32)

    def export(self, folder: Path, tensors: Iterator[tuple[str, torch.Tensor]]) -> None:
        """A whole pipeline, or an adapter for its `load_lora_weights`."""
        pipeline, is_adapter = self._pipeline, bool(self.options.lora.rank)
        pipeline.write_record(folder, self._sizes, is_adapter)
        if is_adapter:
            with export.writing(folder):
                save_file(dict(tensors), folder / ADAPTER, metadata={"format": "pt"})
            shutil.copymode(next(folder.glob("*.json")), folder / ADAPTER)
            return
        shutil.copyfile(pipeline.folder / INDEX, folder / INDEX)
        for part in (x for x in pipeline.folder.iterdir() if x.name in pipeline.index and x.is_dir()):
            skipped = shutil.ignore_patterns("*.py", *[f"{_STEM}*"] * (part.name == "transformer"))
            shutil.copytree(part, folder / part.name, ignore=skipped, copy_function=shutil.copyfile)
            (folder / part.name).chmod(folder.stat().st_mode)
        export.save_shards(folder / "transformer", tensors, stem=_STEM)


def _stored(folder: Path) -> dict[str, Any]:
    """For each tensor, its open file. Empty if the folder has nothing but a config."""
    index = folder / f"{_STEM}.safetensors.index.json"
    names = set(read_json(index)["weight_map"].values()) if index.exists() else {f"{_STEM}.safetensors"}
    if [file.name for file in folder.glob("*")] == ["config.json"]:
        return {}
    try:
        files = [safe_open(folder / name, "pt") for name in sorted(names)]
    except (OSError, SafetensorError) as error:
        raise SkyliftError(f"{folder} has no whole {_STEM}.safetensors ({first_line(error)}). Restore it.") from None
    return {name: file for file in files for name in file.keys()}  # noqa: SIM118
