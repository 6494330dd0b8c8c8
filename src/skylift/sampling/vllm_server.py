"""One `vllm serve`, as its HTTP routes show it."""

import json
import os
import time
import urllib.error
import urllib.request
from collections.abc import Callable
from http.client import HTTPException
from pathlib import Path
from typing import Any

from skylift.errors import SkyliftError, first_line

_RESET_ATTEMPTS, _RESET_PAUSE_SECONDS = 20, 0.5
_DEV_MODE = "Start it with VLLM_SERVER_DEV_MODE=1."
_RELOAD_FAILED = (
    "Its log has the cause. It must see the run folder at the same path. If its workers have no reload_weights, as "
    "in some device plug-ins up to 0.23, put Skylift's examples/vllm_reload.py on its PYTHONPATH and start it with "
    "--worker-extension-cls vllm_reload.ReloadWeights."
)
_LORA = (
    "Start it with VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, --enable-lora, and a --max-lora-rank of at least --lora.rank. "
    "It must see the run folder at the same path."
)
_HINTS = {  # by route and status
    ("/v1/models", 401): "Set VLLM_API_KEY to its key.",
    ("/collective_rpc", 404): _DEV_MODE,
    ("/collective_rpc", 500): _RELOAD_FAILED,
    ("/collective_rpc", 501): _RELOAD_FAILED,
    ("/reset_prefix_cache", 404): _DEV_MODE,
    ("/inference/v1/generate", 404): "Prompts with images need this route. Start it with --enable-scale-out.",
    **{("/v1/load_lora_adapter", status): _LORA for status in (400, 404, 500)},
}


class VllmServer:
    def __init__(self, address: str, timeout: float) -> None:
        self.address, self._timeout = address.rstrip("/"), timeout
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # The server is in the cluster.
        self.model = self.call("/v1/models", None, lambda reply: reply["data"][0]["id"])

    def reload(self, weights: Path) -> None:
        self.call("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(weights)}})

    def load_adapter(self, name: str, folder: Path) -> None:
        """peft stores the adapter of a layer's experts in one tensor."""
        self.call("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(folder), "is_3d_lora_weight": True})

    def unload_adapter(self, name: str) -> None:
        self.call("/v1/unload_lora_adapter", {"lora_name": name})

    def reset_caches(self, with_media: bool) -> None:
        if with_media:
            self.call("/reset_encoder_cache", {})
        # The reset fails while a request holds a block. Older servers do not tell, and reply with no body.
        for _ in range(_RESET_ATTEMPTS):
            if self.call("/reset_prefix_cache", {}, lambda reply: reply is None or reply["success"]):
                return
            time.sleep(_RESET_PAUSE_SECONDS)
        raise SkyliftError(
            f"vLLM at {self.address} cannot reset its prefix cache, which holds results of the old weights. "
            "Stop its other clients, or restart it; the same command resumes."
        )

    def call(self, path: str, body: Any, parse: Callable[[Any], Any] | None = None) -> Any:
        """A POST, or a GET if `body` is None. Without `parse` the reply is not read, and need not be JSON."""
        headers = {"Content-Type": "application/json"}
        if key := os.environ.get("VLLM_API_KEY"):
            headers["Authorization"] = f"Bearer {key}"
        data = None if body is None else json.dumps(body).encode()
        try:
            with self._opener.open(
                urllib.request.Request(self.address + path, data, headers), None, self._timeout
            ) as reply:
                return parse(json.loads(reply.read() or "null")) if parse else None
        except urllib.error.HTTPError as error:
            detail, hint = " ".join(error.read(300).decode(errors="replace").split()), _HINTS.get((path, error.code))
            message = f"vLLM at {self.address} answers {path} with {error.code}: {detail}"
            raise SkyliftError(f"{message} {hint}" if hint else message) from None
        except (HTTPException, OSError) as error:
            raise SkyliftError(f"--rl.server {self.address} does not answer: {first_line(error)}") from None
        except (LookupError, TypeError, ValueError) as error:
            raise SkyliftError(f"the reply of {self.address} to {path} is not vLLM's: {first_line(error)}") from None
