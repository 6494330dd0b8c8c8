"""A pipeline's denoisers: their meta models, each rank's shards of their weights, and their export."""

import re
import shutil
from collections.abc import Callable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import accelerate
import peft
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from skylift.config import DiffusionConfig
from skylift.console import say
from skylift.diffusion import adapter
from skylift.diffusion.conditioning import AUDIO, FIRST_FRAME, Conditions
from skylift.diffusion.context import ContextParallel
from skylift.diffusion.pipeline import INDEX, Pipeline
from skylift.distributed import fsdp
from skylift.distributed.layout import ShardSpec
from skylift.distributed.mesh import Mesh
from skylift.distributed.shards import Shards
from skylift.errors import SkyliftError, first_line
from skylift.models import export, load, lora
from skylift.models.options import DTYPES, ModelOptions
from skylift.models.source import read_json
from skylift.ops import nf4
from skylift.ops.packed import PackedLinear
from skylift.region import Region

_STEM = "diffusion_pytorch_model"


class Root(nn.Module):
    """One denoiser, as FSDP is put around it."""

    def __init__(self, model: Any, predict: Any) -> None:
        super().__init__()
        self.model, self._predict = model, predict
        lists = (
            x if isinstance(x, nn.ModuleList) else [x] * (name == "mid_block") for name, x in model.named_children()
        )
        self.blocks = [block for blocks in lists for block in blocks]

    def forward(
        self, noisy: tuple[Tensor, ...], time: Tensor, passes: list[Conditions], guidance: float
    ) -> tuple[Tensor, ...]:
        """The predictions in fp32. A second pass is without the prompt, for classifier-free guidance."""
        latents, sound = noisy[0], {AUDIO: noisy[1]} if len(noisy) > 1 else {}
        if FIRST_FRAME in passes[0]:
            latents = torch.cat([passes[0][FIRST_FRAME], latents[:, :, 1:]], dim=2)
        results = (self._predict(self.model, latents, time, given | sound) for given in passes)
        streams = zip(*(result if sound else [result] for result in results), strict=True)
        return tuple(x.float() if not bare else bare[0].float().lerp(x.float(), guidance) for x, *bare in streams)


class Denoiser:
    """Those of a pipeline's denoisers that are trained. With two, a weight's name starts with its denoiser's."""

    def __init__(self, pipeline: Pipeline, options: ModelOptions, sizes: DiffusionConfig) -> None:
        """No weight is read yet. Buffers that are not stored, such as RoPE's, are made now."""
        self._pipeline, self.options, self._sizes = pipeline, options, sizes
        self._files = {part: _stored(pipeline.folder / part) for part in pipeline.chosen(sizes)}
        self._adapters = adapter.read(pipeline)
        self.from_random = not all(self._files.values())
        self.roots = {part: self._meta_root(part) for part in self._files}
        models = {part: root.model for part, root in self.roots.items()}
        self.model: Any = nn.ModuleDict(models) if len(models) > 1 else next(iter(models.values()))

    def _meta_root(self, part: str) -> Root:
        with accelerate.init_empty_weights(include_buffers=False):
            root, files = Root(self._pipeline.build(part), self._pipeline.family.predict), self._files[part]
        for name, tensor in root.model.state_dict().items() if files else ():
            if name not in files or files[name].get_slice(name).get_shape() != list(tensor.shape):
                raise SkyliftError(f"the {part} of {self._pipeline.base} lacks {name}, or has it in another shape.")
        self._check_adapter(part, root.model)
        if self.options.lora.rank:
            self._adapt(part, root)
        if self.options.quant.base == "nf4":
            _shrink(part, root)
        return root

    def _check_adapter(self, part: str, model: nn.Module) -> None:
        matrices, layers = self._adapters.get(part, {}), dict(model.named_modules())
        expected = {}
        for path, rank in adapter.layers_of(matrices).items():
            if isinstance(layer := layers.get(path), nn.Linear):
                expected[f"{path}.lora_A.weight"] = rank, layer.in_features
                expected[f"{path}.lora_B.weight"] = layer.out_features, rank
        for name in sorted(matrices.keys() | expected.keys()):
            if name not in matrices or matrices[name].shape != expected.get(name):
                raise SkyliftError(
                    f"{self._pipeline.adapter} does not fit the {part} of {self._pipeline.base} at {name}."
                )

    def _adapt(self, part: str, root: Root) -> None:
        """An adapter that training goes on from decides the layers, for a denoiser that it has no file for too."""
        options, inside = self.options.lora, {x for block in root.blocks for x in block.modules()}
        if not hasattr(root.model, "load_lora_adapter"):
            raise SkyliftError(f"a {self._pipeline.name} cannot load an adapter. Leave out --lora.rank.")
        layers = {path: x for path, x in root.model.named_modules() if isinstance(x, nn.Linear)}
        for name in options.targets:
            if not any(lora.matches(path, name) for path in layers):
                raise SkyliftError(f"--lora.targets: the {part} has no linear layer named {name!r}.")
        stored = adapter.layers_of(self._adapters.get(part) or next(iter(self._adapters.values()), {}))
        named = [path for path in layers if any(lora.matches(path, name) for name in options.targets)]
        chosen = list(stored) or named or [path for path, layer in layers.items() if layer in inside]
        # As a pattern, since a listed name would also match every longer path that ends with it.
        settings = peft.LoraConfig(
            r=options.rank, lora_alpha=options.alpha, target_modules="|".join(map(re.escape, chosen))
        )
        peft.inject_adapter_in_model(settings, root.model)

    def _locate(self, name: str) -> tuple[str, str]:
        """The denoiser that has this weight, and the weight's name in it."""
        part, _, own = name.partition(".") if len(self.roots) > 1 else (next(iter(self.roots)), "", name)
        return part, own

    @torch.no_grad()
    def load_shards(self, mesh: Mesh, frozen: bool = False) -> Shards:
        model, options = self.model.requires_grad_(False) if frozen else self.model, self.options
        for parameter in (x for x in model.parameters() if x.is_floating_point()):
            parameter.data = parameter.data.to(torch.float32 if parameter.requires_grad else options.dtype)
        specs = {x: ShardSpec(tuple(x.shape)) for x in model.parameters()}
        named, buffers = {name: specs[x] for name, x in model.named_parameters()}, dict(model.named_buffers())
        fsdp.shard(model, list(self.roots.values()), [], mesh, specs, options.dtype)
        for root in self.roots.values():
            root.to_empty(device=mesh.device).eval()  # which turns dropout off, and nothing else
            if mesh.context.size > 1 and (plan := self._pipeline.family.context):
                ContextParallel(root.model, plan, mesh)
        shards = Shards(model, mesh, named, {})
        with mesh.world.propagate_errors():
            read = self.starting_weights()
            for name, shard in shards.local.items():
                if shard.region.numel():
                    shard.tensor.copy_(read(name, shard.region))
            for name, buffer in model.named_buffers():
                part, own = self._locate(name)
                buffer.copy_(self._files[part][own].get_tensor(own) if own in self._files[part] else buffers[name])
        return shards

    def starting_weights(self) -> Callable[[str, Region], Tensor]:
        """A function that reads a region of a weight as the run starts with it."""
        options, drawn = self.options, {}
        for part in (part for part, files in self._files.items() if not files):
            torch.manual_seed(load.seed_for(options.seed, part))
            drawn[part] = self._pipeline.build(part).state_dict()

        def read(name: str, region: Region) -> Tensor:
            part, own = self._locate(name)
            stored, matrices = _as_stored(own), self._adapters.get(part, {})
            if ".lora_" in own:
                whole = matrices[stored] / self._scale(own) if matrices else None
                return region.take(lora.initial_value(own, region.shape, options.seed) if whole is None else whole)
            layer, _, kind = stored.rpartition(".")
            if kind in ("codes", "scales"):  # Rows are quantised one by one.
                weight = self._files[part][f"{layer}.weight"].get_slice(f"{layer}.weight")
                rows = Region.whole(weight.get_shape()).narrowed(0, region.spans[0]).take(weight)
                return nf4.quantise(rows.to(options.dtype))[kind]
            value = region.take(drawn[part][stored] if part in drawn else self._files[part][stored].get_slice(stored))
            if kind == "weight" and not options.lora.rank and f"{layer}.lora_A.weight" in matrices:
                return value.float() + region.take(
                    matrices[f"{layer}.lora_B.weight"] @ matrices[f"{layer}.lora_A.weight"]
                )
            return value

        return read

    def _scale(self, name: str) -> float:
        """By which an adapter's file differs from this matrix under training."""
        return (self.options.lora.alpha or 0.0) / self.options.lora.rank if ".lora_B." in name else 1.0

    def tensors(self, fetch: Callable[[str, torch.dtype], Tensor]) -> Iterator[tuple[str, Tensor]]:
        """What an export has, one denoiser after the other."""
        buffers = dict(self.model.named_buffers())
        for name, tensor in self.model.state_dict(keep_vars=True).items():
            if not self.options.lora.rank:
                yield name, buffers[name].cpu() if name in buffers else fetch(name, self._export_dtype(name))
            elif tensor.requires_grad:
                yield name, fetch(name, torch.float32) * self._scale(name)

    def _export_dtype(self, name: str) -> torch.dtype:
        if self.options.export_dtype != "auto":
            return DTYPES[self.options.export_dtype]
        part, own = self._locate(name)
        stored = self._files[part][own].get_slice(own).get_dtype() if self._files[part] else ""
        halves = {"BF16": torch.bfloat16, "F16": torch.float16} if self.options.precision != "fp32" else {}
        return halves.get(stored, torch.float32)

    def export(self, folder: Path, tensors: Iterator[tuple[str, Tensor]]) -> None:
        """A whole pipeline, or an adapter for its `load_lora_weights`. A denoiser that was not trained is copied."""
        pipeline, is_adapter = self._pipeline, bool(self.options.lora.rank)
        pipeline.write_record(folder, self._sizes, self.options.lora.alpha if is_adapter else None)
        if is_adapter:
            for part in self._adapters.keys() - self.roots.keys():
                adapter.write(folder, part, self._adapters[part])
        else:
            shutil.copyfile(pipeline.folder / INDEX, folder / INDEX)
            for source in (x for x in pipeline.folder.iterdir() if x.name in pipeline.index and x.is_dir()):
                skipped = shutil.ignore_patterns("*.py", *[f"{_STEM}*"] * (source.name in self.roots))
                shutil.copytree(source, folder / source.name, ignore=skipped, copy_function=shutil.copyfile)
                (folder / source.name).chmod(folder.stat().st_mode)
        for part, group in groupby(tensors, lambda named: self._locate(named[0])[0]):
            own = ((_as_stored(self._locate(name)[1]), tensor) for name, tensor in group)
            if is_adapter:
                adapter.write(folder, part, dict(own))
            else:
                export.save_shards(folder / part, own, stem=_STEM)


def _as_stored(name: str) -> str:
    """Without what peft puts into a weight's name."""
    return re.sub(r"\.base_layer(?=\.)|(?<=\.lora_[AB])\.default", "", name)


def _shrink(part: str, root: Root) -> None:
    """Keep the blocks' frozen linear layers in NF4."""
    count = 0
    for parent in [x for block in root.blocks for x in block.modules()]:
        for name, layer in parent.named_children():
            if isinstance(layer, nn.Linear) and not layer.weight.requires_grad and not layer.in_features % nf4.BLOCK:
                parent.register_module(name, PackedLinear(layer, None))
                count += 1
    if not count:
        raise SkyliftError(f"--quant.base has no effect here: no layer has a multiple of {nf4.BLOCK} inputs.")
    say(f"{count} linear layers of the {part} are kept in NF4.")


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
