"""`skylift chat`."""

import sys
from typing import Any

from skylift.cli import sampling
from skylift.cli.flags import Parser
from skylift.console import printable, say
from skylift.engine import preflight
from skylift.errors import SkyliftError


def main(arguments: list[str], summary: str) -> None:
    parser = Parser("chat", summary, ["model", "data.chat_template", "data.thinking", *sampling.MODEL_KEYS])
    parser.usage = "%(prog)s --model M [options]"
    parser.add_argument("--system", metavar="TEXT", help="A system prompt.")
    sampling.add_flags(parser)
    config, parsed = parser.read(arguments)
    if not config.model:
        raise SkyliftError("--model is required.")
    preflight.check_inputs(config)

    from skylift.data.encode import Encoder
    from skylift.data.readers.row import Row
    from skylift.engine.resolve import open_model
    from skylift.models.load import seed_for
    from skylift.sampling.base import Request

    source, reading = open_model(config, "prompts")
    encoder, tokenizer = Encoder(source.tokenizer, {}, tools=[]), source.tokenizer
    sampler, params = sampling.start_sampler(config, source, reading, sorted(encoder.turn_ends))
    turns = [{"role": "system", "content": parsed.system}] if parsed.system else []
    say("Type a message. /clear forgets the chat, and Ctrl-D ends it.")
    shown = ""

    def show(completion: Any) -> None:
        nonlocal shown
        text = tokenizer.decode([x for x in completion.tokens if x not in params.stop_ids])
        text = text.rstrip("\ufffd")  # half a character, whose rest is still to come
        print(printable(text[len(shown) :]), end="", flush=True)
        shown = max(shown, text, key=len)

    while line := _read():
        if line.strip() in ("", "/clear"):
            turns = turns[: bool(parsed.system)] if line.strip() else turns
            continue
        turns.append({"role": "user", "content": line.rstrip("\n")})
        (encoded,) = encoder.encode([Row("the chat", {"prompt": turns})])
        if encoded.problem or len(encoded.tokens[0]) >= reading.max_length:
            turns.pop()
            say(encoded.problem or f"The chat is longer than --max-length {reading.max_length}. /clear starts anew.")
            continue
        room, shown = min(config.rl.max_new_tokens, reading.max_length - len(encoded.tokens[0])), ""
        sampler.generate(
            [Request(encoded.tokens[0].tolist(), [seed_for(config.seed, str(len(turns)))], room)], params, show
        )
        turns.append({"role": "assistant", "content": shown})
        print()


def _read() -> str:
    if sys.stdin.isatty():
        print("> ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline()
