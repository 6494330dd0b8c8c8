"""From a model's name to a folder on this machine."""

import importlib
import io
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from skylift.console import say
from skylift.errors import SkyliftError, first_line, require_extra

# scheme: (the module whose snapshot_download fetches it, the extra that installs that)
_OTHER_HUBS = {"modelscope": ("modelscope", "modelscope"), "modelers": ("openmind_hub", "modelers")}
_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken"]
_WEIGHTS = ["model*.safetensors", "adapter_model.safetensors"]
_PARTS = [f"*/{stem}{shard}.safetensors" for stem in ("model", "diffusion_pytorch_model") for shard in ("", "-*")]
_PARTS += ["*pytorch_lora_weights.safetensors"]
_PICKLES = ["pytorch_model*.bin"]
_PROGRESS_SECONDS = 10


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
    download = _downloader(scheme, name)
    from huggingface_hub.errors import GatedRepoError  # A local folder should not wait for this import.

    try:
        return Path(download(repository, allow_patterns=patterns))
    except GatedRepoError:
        raise SkyliftError(f"the model {name} is gated. Accept its terms on the Hub, then `hf auth login`.") from None
    except Exception as error:  # Each hub's client has its own errors for a wrong name and for no network.
        raise SkyliftError(
            f"the model {name} is not a folder here, and could not be downloaded ({first_line(error)}). "
            "Check the name, your access to it, and the network."
        ) from None


def _progress_lines(name: str) -> Any:
    """A class to stand in for the Hub's bars. It says how far a long download has come, every few seconds."""
    from tqdm.auto import tqdm

    class Lines(tqdm):
        said = time.monotonic()

        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"file": io.StringIO(), "disable": False})

        def display(self, *_: Any, **__: Any) -> None:
            if self.unit == "B" and self.total and time.monotonic() - Lines.said > _PROGRESS_SECONDS:
                Lines.said = time.monotonic()
                say(f"Downloading {name}: {self.n / 1e9:.1f} of {self.total / 1e9:.1f} GB")

    return Lines


def _downloader(scheme: str, name: str) -> Callable[..., str]:
    if scheme in ("", "hf"):
        from huggingface_hub import snapshot_download

        return partial(snapshot_download, tqdm_class=_progress_lines(name))
    if scheme not in _OTHER_HUBS:
        raise SkyliftError(f"unknown model hub {scheme}://. Use hf://, modelscope:// or modelers://.")
    module, extra = _OTHER_HUBS[scheme]
    require_extra(module, f"{scheme}://", extra)
    return importlib.import_module(module).snapshot_download
