"""From a model's name to a folder on this machine."""

import importlib
from collections.abc import Callable
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import GatedRepoError

from skylift.errors import SkyliftError, first_line, require_extra

# scheme: (the module whose snapshot_download fetches it, the extra that installs that)
_OTHER_HUBS = {"modelscope": ("modelscope", "modelscope"), "modelers": ("openmind_hub", "modelers")}
_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken"]
_WEIGHTS = ["model*.safetensors", "adapter_model.safetensors"]
_PARTS = [f"*/{stem}{shard}.safetensors" for stem in ("model", "diffusion_pytorch_model") for shard in ("", "-*")]
_PARTS += ["pytorch_lora_weights.safetensors"]
_PICKLES = ["pytorch_model*.bin"]


def fetch(name: str, weights: bool = False, pickles: bool = False, parts: bool = False) -> Path:
    """The local folder `name`, or the downloaded snapshot of a hub's model.

    Weights are downloaded only on request: safetensors `weights`, `pickles`, or the `parts` of a diffusion pipeline.
    """
    local = Path(name).expanduser()
    if local.is_dir():
        return local
    if local.exists():
        raise SkyliftError(f"the model {name} is a file. Give the folder that holds config.json.")
    scheme, separator, repository = name.rpartition("://")
    if not separator and (name.startswith((".", "/", "~")) or name.count("/") > 1):
        raise SkyliftError(f"the model folder {name} does not exist. Check the path.")
    patterns = _SMALL_FILES + (_PICKLES if pickles else _WEIGHTS if weights else _PARTS if parts else [])
    download = _downloader(scheme)
    try:
        return Path(download(repository, allow_patterns=patterns))
    except GatedRepoError:
        raise SkyliftError(f"the model {name} is gated. Accept its terms on the Hub, then `hf auth login`.") from None
    except Exception as error:  # Each hub's client has its own errors for a wrong name and for no network.
        raise SkyliftError(
            f"the model {name} is not a folder here, and could not be downloaded ({first_line(error)}). "
            "Check the name, your access to it, and the network."
        ) from None


def _downloader(scheme: str) -> Callable[..., str]:
    if scheme in ("", "hf"):
        return huggingface_hub.snapshot_download
    if scheme not in _OTHER_HUBS:
        raise SkyliftError(f"unknown model hub {scheme}://. Use hf://, modelscope:// or modelers://.")
    module, extra = _OTHER_HUBS[scheme]
    require_extra(module, f"{scheme}://", extra)
    return importlib.import_module(module).snapshot_download
