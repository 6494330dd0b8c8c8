"""Reasoning and tool calls, read back from what the families' own chat templates write."""

from itertools import pairwise
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tiny
from skylift import SkyliftError
from skylift.data.templates.replies import Reply, ReplyParser
from skylift.data.templates.template import Template

trl = pytest.importorskip("trl")
PROPERTIES = {"version": "string", "count": "integer", "exact": "boolean", "tags": "array", "note": "string"}
PARAMETERS = {"type": "object", "properties": {k: {"type": x, "description": "Any."} for k, x in PROPERTIES.items()}}
TOOLS = [{"type": "function", "function": {"name": x, "description": "A.", "parameters": PARAMETERS}} for x in "fg"]
ARGUMENTS = {"version": "3.10", "count": 7, "exact": False, "tags": ["a", 1], "note": ' two\n"lines" é'}
CALLS = [{"type": "function", "function": {"name": x, "arguments": y}} for x, y in (("f", ARGUMENTS), ("g", {}))]
QUESTION = {"role": "user", "content": "Hello"}


def chatml(call, before="", after=""):
    """A template of our own around a family's way to write a call, for those that trl has no copy of."""
    return (
        "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}{% for m in messages %}"
        "<|im_start|>{{ m.role }}\n{{ m.content }}{% if m.tool_calls %}" + before + "{% for c in m.tool_calls %}" + call
    ) + (
        "{% endfor %}"
        + after
        + "{% endif %}<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


OURS = {
    "kimi": chatml(
        "<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>{{ c.function.arguments | tojson }}<|tool_call_end|>",
        "<|tool_calls_section_begin|>",
        "<|tool_calls_section_end|>",
    ),
    "seed_oss": chatml(
        "<seed:tool_call>\n<function={{ c.function.name }}>\n{% for k, v in c.function.arguments.items() %}"
        "<parameter={{ k }}>{{ v }}</parameter>\n{% endfor %}</function>\n</seed:tool_call>"
    ),
    "old_mistral": chatml("{{ c.function | tojson }}{{ ', ' if not loop.last }}", "[TOOL_CALLS][", "]"),
    "json in other tags": chatml("<call>{{ c.function | tojson }}</call>"),
    "unknown": chatml("<call>{{ c.function.name }} {{ c.function.arguments | tojson }}</call>"),
}
# Each with the token that ends a turn with calls.
FAMILIES = dict.fromkeys(["qwen2_5", "qwen3", "qwen3_5_think", "qwen3_coder_v2", "kimi", "seed_oss"], "<|im_end|>")
FAMILIES |= dict.fromkeys(["deepseekv3", "deepseekv3_v5", "deepseekv4_1_flash"], "<｜end▁of▁sentence｜>")
FAMILIES |= {"glm4moe": "", "glm5": "", "gptoss": "<|call|>", "llama3_1": "<|eot_id|>", "gemma4": "<|tool_response>"}
FAMILIES |= {"mistral_medium_3_5": "</s>", "old_mistral": "<|im_end|>"}
HARMONY = ["<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|constrain|>", "<|call|>", "<|return|>"]


def tokenizer(name):
    source = OURS.get(name) or (Path(trl.__file__).parent / "chat_templates" / f"{name}.jinja").read_text()
    result = tiny.tokenizer(source, HARMONY * (name == "gptoss"))
    result.bos_token, result.eos_token = "<|endoftext|>", "</s>" if "mistral" in name else "<|endoftext|>"
    return result


def streamed(parser, text):
    """Fails unless each longer text only adds to what was shown."""
    replies = [parser.parse(text[:end], TOOLS, is_final=False) for end in range(len(text) + 1)]
    replies.append(parser.parse(text, TOOLS))
    for before, after in pairwise(replies):
        assert after.content.startswith(before.content) and after.reasoning.startswith(before.reasoning)
    return replies[-1]


@pytest.mark.parametrize("name", FAMILIES)
def test_calls_come_back_as_the_template_wrote_them_with_the_types_of_the_schema(name):
    parser, template = ReplyParser(own := tokenizer(name)), Template(own)
    calls = CALLS[: 1 if name in ("gptoss", "llama3_1") else 2]
    turn = {"role": "assistant", "content": ""}
    turn["tool_calls"] = [x | {"id": parser.call_id(x["function"]["name"], n, str(n))} for n, x in enumerate(calls)]
    prompt, whole = template.render([QUESTION], True, TOOLS), template.render([QUESTION, turn], False, TOOLS)
    shared = next((n for n, pair in enumerate(zip(prompt, whole, strict=False)) if len(set(pair)) > 1), len(prompt))
    start = len(prompt) if whole.startswith(prompt) else whole.rindex("<", 0, shared + 1)
    said = whole[start:].rstrip().removesuffix(FAMILIES[name])
    opened = parser.opened_thought(own.encode(prompt)) if "</think>" in said else ""
    assert streamed(parser, opened + said) == Reply("", "", calls)
    parser.check_tool_calls()
    forced = parser.call_opening("", "f")
    assert forced in whole and "f" in forced[-2:]


@pytest.mark.parametrize(
    ("name", "said", "wanted"),
    [
        ("qwen3", "<think>\nHm <tool_call>\n</think>\n\nYes. ", Reply("Yes. ", "Hm <tool_call>")),
        ("qwen3", "<think>cut off", Reply("", "cut off")),
        ("qwen3", 'So\n<tool_call>{"name": "g", "arguments": {}}</tool_call>', Reply("So", "", CALLS[1:])),
        ("qwen3", 'So <tool_call>{"name": "g"</tool_call>', Reply('So <tool_call>{"name": "g"</tool_call>')),
        ("llama3_1", '<|python_tag|>{"name": "g", "parameters": {}}', Reply("", "", CALLS[1:])),
        ("llama3_1", '{"name": "Ada", "age": 3}', Reply('{"name": "Ada", "age": 3}')),
        ("llama3_1", 'Say {"name": "g", "parameters": {}}', Reply('Say {"name": "g", "parameters": {}}')),
        (
            "gptoss",
            "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>Yes",
            Reply("Yes", "Hm"),
        ),
        (
            "gptoss",
            "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>commentary to=functions.g "
            "<|constrain|>json<|message|>{}",
            Reply("", "Hm", CALLS[1:]),
        ),
    ],
)
def test_a_reply_is_taken_apart_whole_and_as_it_streams(name, said, wanted):
    assert streamed(ReplyParser(tokenizer(name)), said) == wanted


PIECES = ["<think>", "</think>", "<tool_call>", "</tool_call>", '{"name": "g", "arguments": {}}', " ", "\n", "<", "a"]
PIECES += ["[" * 2000, "{", "null", "<function=f>", "<parameter=tags>", "</parameter>", "</function>", "<|python_tag|>"]
PARSERS = {}


@given(st.sampled_from(["qwen3", "qwen3_5_think", "llama3_1"]), st.lists(st.sampled_from(PIECES), max_size=8))
def test_no_text_breaks_the_parser_or_takes_back_what_was_streamed(name, pieces):
    parser = PARSERS.get(name) or PARSERS.setdefault(name, ReplyParser(tokenizer(name)))
    text = "".join(pieces)
    reply = streamed(parser, text) if len(text) < 500 else parser.parse(text, TOOLS)
    assert all(isinstance(call["function"]["arguments"], dict) for call in reply.tool_calls)


def test_a_template_whose_calls_cannot_be_read_is_refused_unless_it_brings_a_response_template():
    with pytest.raises(SkyliftError, match="cannot read tool calls"):
        ReplyParser(tokenizer("json in other tags")).check_tool_calls()
    own = tokenizer("unknown")
    with pytest.raises(SkyliftError, match=r"cannot read tool calls .*<call>NAME"):
        ReplyParser(own).check_tool_calls()
    function = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    calls = {"open_pattern": r"<call>(?P<name>\w+) ", "close": "</call>", "content": "json", "repeats": True}
    own.response_template = {"start_anchor": "assistant\n", "fields": {"tool_calls": calls | {"transform": function}}}
    assert streamed(ReplyParser(own), "So <call>g {}</call>") == Reply("So", "", CALLS[1:])
