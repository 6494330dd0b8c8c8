"""The process that `--rl.engine process` starts."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from skylift import devices
from skylift.config.values import build, flatten
from skylift.console import collect_garbage_rarely, muted, quiet_libraries
from skylift.sampling.base import SamplingParams
from skylift.sampling.remote import request_from_json
from skylift.worker_process import serve


class Handler:
    def start(self, options: dict[str, Any], device_index: int | None, with_media: bool) -> None:
        # These import transformers, which must come after `quiet_libraries`.
        from skylift.engine.model_loader import load_sampler
        from skylift.engine.resolve import open_model
        from skylift.models.options import ModelOptions

        config = build(flatten(options))
        device = devices.select(config.device, device_index)
        with muted(True):  # the trainer has said the same of this model
            source, reading = open_model(config, "prompts")
            self._sampler = load_sampler(
                ModelOptions.of(config), replace(source, with_media=with_media), reading, device
            )

    def open_session(self) -> None:
        self._session = ExitStack()
        self._session.enter_context(self._sampler.session())

    def close_session(self) -> None:
        self._session.close()

    def load(self, folder: str) -> None:
        from safetensors.torch import load_file

        self._sampler.load(pair for file in Path(folder).iterdir() for pair in load_file(file).items())

    def generate(self, requests: list[Any], sampling: dict[str, Any]) -> list[Any]:
        groups = self._sampler.generate([request_from_json(*x) for x in requests], SamplingParams(**sampling))
        return [[vars(x) for x in group] for group in groups]


if __name__ == "__main__":
    collect_garbage_rarely()
    quiet_libraries()
    serve(Handler())
