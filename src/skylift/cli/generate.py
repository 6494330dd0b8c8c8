"""`skylift generate`."""

import json
import sys
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from skylift.cli import sampling
from skylift.cli.flags import DATA_KEYS, Parser, at_least
from skylift.config import Config
from skylift.config.values import FIELDS
from skylift.console import warn
from skylift.engine import preflight
from skylift.errors import SkyliftError

_PROMPTS_AT_ONCE = 1024
_SIZES = ["diffusion.resolution", "diffusion.frames", "diffusion.text_length", "diffusion.image_to_video"]
_FOR_PICTURES = [
    "model",
    "data.files",
    "data.columns",
    "data.documents",
    "data.encoding",
    "precision",
    "device",
    "seed",
]


def main(arguments: list[str], summary: str) -> None:
    parser = Parser("generate", summary, [*DATA_KEYS, "data.cache", *sampling.MODEL_KEYS, *_SIZES])
    target = "A new JSONL file; by default standard output. For diffusion, a new folder."
    parser.add_argument("--output", dest="file", type=Path, help=target)
    own = "For diffusion. Default: the pipeline's."
    parser.add_argument("--denoising-steps", dest="num_inference_steps", type=at_least(1, 10**6), metavar="N", help=own)
    parser.add_argument("--guidance", dest="guidance_scale", type=float, metavar="X", help=own)
    parser.add_argument(
        "--samples", type=at_least(1, 10**6), default=1, metavar="N", help="For each prompt. Default: 1."
    )
    sampling.add_flags(parser)
    config, parsed = parser.read(arguments)
    if not (config.model and config.data.files):
        raise SkyliftError("--model and --data are required.")
    if parsed.file and parsed.file.exists():
        raise SkyliftError(f"--output {parsed.file} already exists. Remove it, or choose another.")
    if parsed.file:
        preflight.check_output(parsed.file)
    preflight.check_inputs(config)

    from skylift.diffusion import pipeline

    denoising = {name: x for name in ("num_inference_steps", "guidance_scale") if (x := vars(parsed)[name]) is not None}
    if pipeline.is_pipeline(config.model):
        others = [key for key in FIELDS if vars(parsed).get(key) and key not in {*_FOR_PICTURES, *_SIZES}]
        config.refuse_changed(others, "is not for a diffusion model")
        if not parsed.file:
            raise SkyliftError("--output is required: the folder for the pictures.")
        from skylift.cli import draw

        return draw.draw(config, parsed.file, parsed.samples, denoising)
    config.refuse_changed([*_SIZES, "data.documents"], "needs a diffusion model")
    if denoising:
        raise SkyliftError("--denoising-steps and --guidance have no effect here: they need a diffusion model.")
    if parsed.file:
        parsed.file.parent.mkdir(parents=True, exist_ok=True)
    _answer(config, parsed)


def _answer(config: Config, parsed: Any) -> None:
    from skylift.data.dataset import open_entries
    from skylift.data.loader import has_media, report
    from skylift.data.order import ConcatSamples
    from skylift.engine.resolve import open_model
    from skylift.rl.episode_runner import EpisodeRunner

    source, reading = open_model(config, "prompts")
    parts = [part for entry in open_entries(config.data.files, reading) for part in entry]
    report(parts)
    for part in parts:
        if part.kind != "prompts" or not len(part.samples):
            raise SkyliftError(
                f"{part.name} has no prompts that fit --max-length {reading.max_length}. See `skylift inspect`."
            )
    source = replace(source, with_media=has_media(parts, config.media))
    sampler, params = sampling.start_sampler(
        config, source, reading, [stop for part in parts for stop in part.manifest["stop_ids"]]
    )
    prompts = ConcatSamples([part.samples for part in parts])
    runner = EpisodeRunner(sampler, source.tokenizer, None, config.rl, reading.max_length, config.seed)
    cut_off = 0
    with ExitStack() as stack:
        file = stack.enter_context(parsed.file.open("x", encoding="utf-8")) if parsed.file else sys.stdout
        for start in range(0, len(prompts), _PROMPTS_AT_ONCE):
            some = {index: prompts[index][0] for index in range(start, min(start + _PROMPTS_AT_ONCE, len(prompts)))}
            for group in runner.run_episodes(some, parsed.samples, params):
                for x in group:
                    cut_off += not x.stopped
                    metadata = some[x.group].metadata
                    row = {"index": x.group, "prompt": metadata.get("prompt"), "completion": x.text}
                    row |= {"stopped": x.stopped, "tokens": x.tokens, "logprobs": x.logprobs}
                    print(
                        json.dumps(row | {"ground_truth": metadata.get("truth")}, ensure_ascii=not parsed.file),
                        file=file,
                    )
            file.flush()
    if cut_off:
        warn(
            f"{cut_off:,} of {len(prompts) * parsed.samples:,} answers were cut off, and have `stopped` false. "
            "Raise --rl.max-new-tokens or --max-length to let them end."
        )
