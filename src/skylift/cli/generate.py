"""`skylift generate`."""

import json
import sys
from contextlib import ExitStack
from pathlib import Path

from skylift.cli import sampling
from skylift.cli.flags import DATA_KEYS, Parser
from skylift.errors import SkyliftError

_PROMPTS_AT_ONCE = 1024


def main(arguments: list[str], summary: str) -> None:
    parser = Parser(
        "generate", summary, [*(x for x in DATA_KEYS if x != "data.documents"), "data.cache", *sampling.MODEL_KEYS]
    )
    parser.add_argument("--output", dest="file", type=Path, help="A new JSONL file. Default: standard output.")
    parser.add_argument(
        "--samples", type=sampling.positive, default=1, metavar="N", help="For each prompt. Default: 1."
    )
    sampling.add_flags(parser)
    config, parsed = parser.read(arguments)
    if not (config.model and config.data.files):
        raise SkyliftError("--model and --data are required.")
    if parsed.file and parsed.file.exists():
        raise SkyliftError(f"--output {parsed.file} already exists. Remove it, or choose another.")

    from skylift.data.dataset import open_entries
    from skylift.data.order import Joined
    from skylift.rl.play import Player
    from skylift.training.inputs import check_kinds, report

    config, source, reading = sampling.opened(config)
    parts = [part for entry in open_entries(config.data.files, reading) for part in entry]
    report(parts)
    check_kinds(parts, config)
    generator, how = sampling.started(config, source, [stop for part in parts for stop in part.facts["stop_ids"]])
    prompts = Joined([part.samples for part in parts])
    player = Player(generator, source.tokenizer, None, config.rl, reading.max_length, config.seed)
    with ExitStack() as stack:
        file = stack.enter_context(parsed.file.open("x", encoding="utf-8")) if parsed.file else sys.stdout
        for start in range(0, len(prompts), _PROMPTS_AT_ONCE):
            some = {index: prompts[index][0] for index in range(start, min(start + _PROMPTS_AT_ONCE, len(prompts)))}
            for group in player.play({index: x.tokens.tolist() for index, x in some.items()}, parsed.samples, how):
                for x in group:
                    facts = some[x.group].facts
                    row = {"index": x.group, "prompt": facts.get("prompt"), "completion": x.turns[0]["content"]}
                    row |= {"stopped": x.stopped, "tokens": x.tokens, "logprobs": x.logprobs}
                    print(
                        json.dumps(row | {"ground_truth": facts.get("truth")}, ensure_ascii=not parsed.file), file=file
                    )
            file.flush()
