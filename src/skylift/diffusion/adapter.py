"""LoRA adapters as diffusers loads them. A file has no place for the scale, so its second matrices hold that."""

import shutil
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from skylift.diffusion.pipeline import HIGH, LOW, RECORD, Pipeline
from skylift.errors import SkyliftError, first_line
from skylift.models import export

ADAPTER = "pytorch_lora_weights.safetensors"


def file_of(folder: Path, denoiser: str) -> Path:
    return folder / LOW / ADAPTER if denoiser == LOW else folder / ADAPTER


def prefix_of(denoiser: str) -> str:
    """Of the names in its file. The second of two denoisers has the first's."""
    return HIGH if denoiser == LOW else denoiser


def stored_files(pipeline: Pipeline) -> dict[str, Path]:
    """For each denoiser that the pipeline's adapter, if it is one, has a file for."""
    if not pipeline.adapter:
        return {}
    files = {part: file for part in pipeline.denoisers if (file := file_of(pipeline.adapter, part)).exists()}
    if not files:
        raise SkyliftError(f"the adapter {pipeline.adapter} has no {ADAPTER}. Copy it from its run again.")
    return files


def read(pipeline: Pipeline) -> dict[str, dict[str, Tensor]]:
    """The matrices of each of `stored_files`, by names such as "blocks.0.attn1.to_q.lora_A.weight"."""
    matrices = {}
    for part, file in stored_files(pipeline).items():
        try:
            matrices[part] = {name.removeprefix(f"{prefix_of(part)}."): x for name, x in load_file(file).items()}
        except (OSError, SafetensorError) as error:
            raise SkyliftError(f"{file} is damaged ({first_line(error)}). Copy it from its run again.") from None
    return matrices


def layers_of(matrices: dict[str, Tensor]) -> dict[str, int]:
    """The path of each adapted layer, and its rank."""
    return {name.removesuffix(".lora_A.weight"): len(x) for name, x in matrices.items() if ".lora_A." in name}


def write(folder: Path, denoiser: str, matrices: dict[str, Tensor]) -> None:
    """`folder` has its record already."""
    file = file_of(folder, denoiser)
    file.parent.mkdir(exist_ok=True)
    with export.writing(folder):
        save_file({f"{prefix_of(denoiser)}.{name}": x for name, x in matrices.items()}, file, {"format": "pt"})
    shutil.copymode(folder / RECORD, file)
