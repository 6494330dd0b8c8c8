"""Whether a run's export is still whole. Users may add files to it and edit its settings, and that is no damage."""

import json
from pathlib import Path

from safetensors import SafetensorError, safe_open

from skylift.models import model_card


def sizes(folder: Path) -> dict[str, int]:
    """Of the files that loading needs. The model card is the user's to remove."""
    files = [file for file in sorted(folder.rglob("*")) if file.is_file() and file != folder / model_card.NAME]
    return {str(file.relative_to(folder)): file.stat().st_size for file in files}


def fault(folder: Path, written: dict[str, int] | None) -> str | None:
    """What is wrong with the export whose `sizes` were `written`, or None."""
    if not folder.is_dir():
        return f"{folder} is missing"
    if written is None:
        return f"{folder} is not of the last step"
    for name, size in written.items():
        if not (file := folder / name).is_file():
            return f"{file} is missing"
        if file.stat().st_size != size and not _is_readable(file):
            return f"{file} is damaged"
    return None


def fault_without_list(folder: Path, method: str, is_adapter: bool) -> str | None:
    """The first release kept no list of an export's files, so this looks for those that it always wrote."""
    if method == "diffusion":
        weights = "pytorch_lora_weights" if is_adapter else "transformer/diffusion_pytorch_model"
        needed = ["skylift_pipeline.json", *([] if is_adapter else ["model_index.json", "transformer/config.json"])]
    else:
        weights = "adapter_model" if is_adapter else "model"
        needed = ["adapter_config.json" if is_adapter else "config.json", "tokenizer.json", "tokenizer_config.json"]
        needed += [] if method == "reward" else ["generation_config.json"]
    if shard := next(folder.glob(f"{weights}-*-of-{'[0-9]' * 5}.safetensors"), None):
        count = shard.stem[-5:]
        needed += [f"{weights}-{number + 1:05}-of-{count}.safetensors" for number in range(int(count))]
        needed += [f"{weights}.safetensors.index.json"]
    else:
        needed += [f"{weights}.safetensors"]
    return fault(folder, dict.fromkeys(needed, -1))


def _is_readable(file: Path) -> bool:
    try:
        if file.suffix == ".safetensors":
            safe_open(file, "pt")
        elif file.suffix == ".json":
            json.loads(file.read_bytes())
    except (SafetensorError, ValueError):
        return False
    return file.stat().st_size > 0
