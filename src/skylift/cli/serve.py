"""`skylift serve`."""

import os
import secrets
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from skylift.cli import sampling
from skylift.cli.flags import Parser, at_least
from skylift.config import Config
from skylift.console import say, warn
from skylift.engine import preflight
from skylift.errors import SkyliftError, first_line

_KEYS = ["model", "data.chat_template", "max_length", "precision", "device", "model_config", "allow_pickle"]
_KEYS += ["media.processor", "media.limit", "data.thinking"]
_LONGEST_DEFAULT = 2**17  # tokens of context
_CACHE_FRACTION, _LARGEST_HOST_CACHE = 0.2, 2**30  # of the free memory; bytes


def main(arguments: list[str], summary: str) -> None:
    parser = Parser("serve", summary, _KEYS)
    parser.usage = "%(prog)s --model M [--port N] [options]"
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="The address to listen on. Any but loopback needs --api-key.")
    add("--port", type=at_least(0, 65535), default=8000, metavar="N", help="0 takes a free one. Default: 8000.")
    key = os.environ.get("SKYLIFT_API_KEY", "")
    add("--api-key", default=key, metavar="KEY", help="What clients must send. Default: $SKYLIFT_API_KEY, or none.")
    add("--served-model-name", metavar="NAME", help="What clients call the model. Default: --model as it is given.")
    batch = "Most samples that decode together. Default: 64 on a CPU, else 256."
    add("--max-batch-size", type=at_least(1, 4096), metavar="N", help=batch)
    cache = "MiB for the prefix cache; 0 for none. Default: a fifth of the free memory, and at most 1024 on a CPU."
    add("--prefix-cache", type=at_least(0, 10**7), metavar="MIB", help=cache)
    config, parsed = parser.read(arguments)
    if not config.model:
        raise SkyliftError("--model is required.")
    if not preflight.is_run(Path(config.model).expanduser()):
        preflight.check_inputs(config)

    from skylift.sampling.server import listener

    with listener.bind(parsed.host, parsed.port) as socket, ExitStack() as stack:
        if not (parsed.api_key or listener.is_loopback(socket)):
            raise SkyliftError(f"--host {parsed.host} lets other machines in, so it needs --api-key.")
        api, sampler = _load(config.updated({"model": _model_folder(config.model, stack)}), parsed, config.model)
        _run(api, sampler, parsed, stack.enter_context(listener.listening(api.app, socket)))


def _model_folder(name: str, stack: ExitStack) -> str:
    """A run stands for its model or, while it has none, for its last checkpoint."""
    path = Path(name).expanduser()
    if not preflight.is_run(path):
        return name
    if (path / "model").is_dir():
        return str(path / "model")

    from skylift.mindspeed.checkpoints import skylift_run

    folder = stack.enter_context(TemporaryDirectory(prefix="skylift-"))
    skylift_run.export(path, Path(folder), keep_adapter=False, export_dtype="auto")
    return folder


def _load(config: Config, parsed: Any, name: str) -> tuple[Any, Any]:
    from skylift.data.row_encoder import RowEncoder
    from skylift.engine.resolve import open_model
    from skylift.models.source import open_source
    from skylift.models.support import rope_limit
    from skylift.sampling.server.app import Api
    from skylift.sampling.server.callers import Caller
    from skylift.sampling.server.protocol import ApiError

    def identify(key: str) -> Caller:
        if parsed.api_key and not secrets.compare_digest(key.encode(), parsed.api_key.encode()):
            raise ApiError(401, "The API key is missing or wrong.", code="invalid_api_key")
        return Caller()

    source = open_source(config.model, config.model_config)
    if source.is_scorer:
        raise SkyliftError(f"{name} is a reward model, which cannot generate. Serve a language model.")
    # Beyond its limit, a RoPE that changes with the length would make the model run one sequence at a time.
    longest = int(min(source.positions or _LONGEST_DEFAULT, _LONGEST_DEFAULT, rope_limit(source.text_config)))
    source, reading = open_model(config.updated({"max_length": config.max_length or longest}), "prompts", source)
    source = replace(source, with_media=bool(reading.processor))
    sampler, params = sampling.start_sampler(config, source, reading, RowEncoder(reading).stop_ids)
    sampler.max_batch_size = parsed.max_batch_size or sampler.max_batch_size
    return Api(parsed.served_model_name or name, reading, list(params.stop_ids), source.with_media, identify), sampler


def _run(api: Any, sampler: Any, parsed: Any, url: str) -> None:
    from skylift.distributed.signals import catch_stop_signals
    from skylift.sampling.server.protocol import ApiError

    device = sampler.device
    cache = min(int(_CACHE_FRACTION * device.free_bytes()), _LARGEST_HOST_CACHE if device.is_host else 2**62)
    cache = cache if parsed.prefix_cache is None else parsed.prefix_cache << 20
    with catch_stop_signals(ignore_repeats=False) as caught:
        say(f"Serving {api.name} at {url}. Ctrl-C ends it.")
        while not caught:
            try:
                with sampler.session(prefix_cache_bytes=cache) as engine:
                    api.jobs.run(engine, lambda: bool(caught))
            except (MemoryError, RuntimeError, SkyliftError) as error:  # Running out of memory is among these.
                warn(f"the requests in flight have failed, and the caches are dropped: {first_line(error)}")
                api.fail_all(ApiError(500, f"Generation has failed: {first_line(error)}"))
        api.fail_all(ApiError(503, "The server is shutting down."))
