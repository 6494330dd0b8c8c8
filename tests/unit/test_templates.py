"""The invariant of chat templates, on every one that trl ships, with `apply_chat_template` as the reference.

The ids are a text that the template itself makes. Each turn is trained after the prompt that inference would give it,
or a warning says why not.
"""

import json
import random
import re

import numpy as np
import pytest
import transformers

import published
import tiny
from skylift.data.encode import Encoder
from skylift.data.readers.row import Row
from skylift.data.templates import chat, template

NAMES = sorted(path.stem for path in published.FOLDER.glob("*.jinja") if not path.stem.endswith("_training"))
CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Tell the weather", "parameters": CITY}}]


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def call(city, id):
    return {"type": "function", "id": id, "function": {"name": "weather", "arguments": {"city": city}}}


def generated_row(seed, exchanges=None):
    """Each text is a word of its own, whose first letter says what it is: S, Q, R (reasoning), C (call), T or A."""
    rng, count = random.Random(seed), iter(range(100, 10**6))
    thinks, calls = bool(seed & 1), bool(seed & 2)

    def word(letter):
        return f"{letter}x{next(count)}x"

    def answer(content, **more):
        return turn("assistant", content, **more, **({"reasoning_content": word("R")} if thinks else {}))

    messages = [turn("system", word("S"))] * (rng.random() < 0.4)
    for _ in range(exchanges or rng.randint(1, 3)):
        messages.append(turn("user", word("Q")))
        for _ in range(rng.randint(len(messages) < 3, 2) * calls):
            made = [call(word("C"), f"id{next(count):07}") for _ in range(rng.choice([1, 1, 1, 2]))]
            messages.append(answer("", tool_calls=made))
            messages += [turn("tool", word("T"), tool_call_id=each["id"]) for each in made]
        messages.append(answer(word("A")))
    switch = {"enable_thinking": rng.random() < 0.5} if rng.random() < 0.3 else {}
    return {"messages": messages, "tools": TOOLS if calls else None, "chat_template_kwargs": switch}


def encode(tokenizer, row):
    return Encoder(tokenizer, {}).encode([Row("here", row)])[0]


def stretches(tokenizer, encoded):
    """(the text before it, its own text) for each supervised stretch."""
    assert encoded.problem is None
    found = []
    for ids, mask in zip(encoded.tokens, encoded.masks, strict=True):
        for start, end in np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2):
            found.append((tokenizer.decode(ids[:start]), tokenizer.decode(ids[start:end])))
    return found


def renderings(tokenizer, row, count, generate=False):
    """What transformers makes of the first `count` turns, in each of the forms that templates take."""
    for as_parts, as_json in [(False, False), (True, False), (False, True)]:
        messages = json.loads(json.dumps(row["messages"][:count]))
        for each in messages:
            each |= dict.fromkeys(("thinking", "reasoning"), each["reasoning_content"]) if "Rx" in str(each) else {}
            each["content"] = [{"type": "text", "text": each["content"]}] if as_parts else each["content"]
            for made in each.get("tool_calls", ()) if as_json else ():
                made["function"]["arguments"] = json.dumps(made["function"]["arguments"])
        options = {"tools": row["tools"], "add_generation_prompt": generate, **row["chat_template_kwargs"]}
        try:
            yield tokenizer.apply_chat_template(messages, tokenize=False, **options)
        except Exception:
            continue


def check_invariant(name, seeds):
    tokenizer, checked = published.tokenizer(name), 0
    encoder = Encoder(tokenizer, {})
    for row in map(generated_row, seeds):
        (encoded,) = encoder.encode([Row("here", row)])
        if encoded.problem:
            assert "the chat template" in encoded.problem and (row["tools"] or "Sx" in str(row)), (name, row)
            continue
        checked += 1
        found, notes = stretches(tokenizer, encoded), " ".join(encoded.notes)
        trained = "".join(own for _, own in found)
        assert not re.search(r"[SQT]x\d+x", trained), (name, row)
        for word in re.findall(r"[ACR]x\d+x", str(row)):
            assert trained.count(word) == 1 or (word[0] == "R" and "leaves out the reasoning" in notes), (name, row)
        if "a turn of its own" in notes:
            continue
        answers = [index for index, each in enumerate(row["messages"]) if each["role"] == "assistant"]
        assert len(found) == len(answers), (name, row)
        for index, (before, own) in zip(answers, found, strict=True):
            # A template that ends no turn is stopped by one more token, which it writes only before the next turn.
            last = tokenizer.decode(tokenizer.encode(own)[-1])
            texts = (before + own, before + own.removesuffix(last))
            assert any(
                text.startswith(texts[0]) or text == texts[1] for text in renderings(tokenizer, row, index + 1)
            ), (name, row, index)
            prompts = renderings(tokenizer, row, index, generate=True)
            header = encoder._template.late_header  # of a template that ignores add_generation_prompt
            assert before.removesuffix(header) in prompts or "inference" in notes, (name, row, index)
    assert checked, name


def test_the_invariant_holds_on_every_published_template():
    assert len(NAMES) > (30 if published.IS_OLD else 100)
    for name in NAMES:
        check_invariant(name, range(4))


@pytest.mark.slow
def test_the_invariant_holds_on_more_chats():
    for name in NAMES:
        check_invariant(name, range(4, 20))


def test_gpt_oss_keeps_the_channel_header_of_a_reply_after_a_call():
    tokenizer = published.tokenizer("gptoss")
    called = turn("assistant", "", reasoning_content="Look.", tool_calls=[call("Oslo", "a")])
    encoded = encode(
        tokenizer, {"messages": [turn("user", "Rain?"), called, turn("tool", "0"), turn("assistant", "No")]}
    )
    (_, first), (before, second) = stretches(tokenizer, encoded)
    assert first.startswith("<|channel|>analysis<|message|>Look.") and first.endswith("<|call|>")
    assert before.endswith("<|end|><|start|>assistant") and second == "<|channel|>final<|message|>No<|return|>"
    assert any("changes earlier turns" in note for note in encoded.notes)


def test_parallel_calls_become_turns_where_the_template_writes_only_one():
    tokenizer = published.tokenizer("gptoss")
    oslo, rome = call("Oslo", "a"), call("Rome", "b")
    wet, dry = turn("tool", "wet", tool_call_id="a"), turn("tool", "dry", tool_call_id="b")
    question, reply = turn("user", "Rain?"), turn("assistant", "In Oslo.")
    parallel = [question, turn("assistant", "", tool_calls=[oslo, rome]), dry, wet, reply]
    serial = [question, turn("assistant", "", tool_calls=[rome]), dry, turn("assistant", "", tool_calls=[oslo]), wet]
    encoded = encode(tokenizer, {"messages": parallel})
    assert [x.tolist() for x in encoded.tokens] == [tokenizer.apply_chat_template([*serial, reply], return_dict=False)]
    assert len(stretches(tokenizer, encoded)) == 3 and "several tool calls" in str(encoded.notes)
    pair = encode(tokenizer, {"prompt": parallel[:-1], "chosen": "Oslo.", "rejected": "Rome."})
    assert [own.partition("<|message|>")[2][:5] for _, own in stretches(tokenizer, pair)] == ["Oslo.", "Rome."]


@pytest.mark.parametrize(
    ("name", "messages", "warning"),
    [
        ("gemma4_v7", [turn("user", "q"), turn("assistant", "a")], "generation prompt ends in '<|channel>thought"),
        ("nemotron_3_nano", [turn("user", "q"), turn("assistant", "a")], "setting enable_thinking"),
        ("qwen2_5", [turn("user", "q", name="Ada"), turn("assistant", "a")], "'name'"),
        ("qwen3", [turn("user", "q"), turn("assistant", "a"), turn("user", "r")], "follow the last answer"),
        (
            "smollm2",
            [
                turn("user", "q"),
                turn("assistant", "", weight=0, tool_calls=[call("Oslo", "a")]),
                turn("assistant", "a"),
            ],
            "tool_calls of a turn that is only context",
        ),
        (
            "qwen2_5",
            [
                turn("user", "q"),
                turn("assistant", "", tool_calls=[call("Oslo", "a"), call("Rome", "b")]),
                *(turn("tool", "wet", tool_call_id=id) for id in "ba"),
                turn("assistant", "a"),
            ],
            "another order",
        ),
    ],
)
def test_what_differs_from_inference_or_is_unused_is_named(name, messages, warning):
    (note,) = encode(published.tokenizer(name), {"messages": messages}).notes
    assert warning in note


def test_the_switch_that_a_warning_names_ends_it():
    row = {"prompt": "q", "completion": "a", "chat_template_kwargs": {"enable_thinking": False}}
    assert not encode(published.tokenizer("nemotron_3_nano"), row).notes


def test_a_token_that_joins_the_prompt_and_the_answer_is_named(smollm):
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm)
    for answer in ("Yes", "\n\nYes", "  Yes"):
        prompt = tokenizer.apply_chat_template([turn("user", "q")], add_generation_prompt=True, return_dict=False)
        encoded = encode(tokenizer, {"prompt": "q", "completion": answer})
        assert bool(encoded.notes) == (encoded.tokens[0][: len(prompt)].tolist() != prompt) == (answer != "Yes")


def test_any_variable_that_a_template_reads_may_be_set():
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = (
        "{{ budget }} {{ generate }} {{ documents[0].title if documents }}" + tokenizer.chat_template
    )
    variables = {"budget": 512, "generate": "on", "documents": [{"title": "Tides"}], "bugdet": 1}
    encoded = encode(tokenizer, {"prompt": "q", "completion": "a", "chat_template_kwargs": variables})
    assert tokenizer.decode(encoded.tokens[0]).startswith("512 on Tides")
    assert ["'bugdet'" in note for note in encoded.notes] == [True]
    row = {"prompt": "q", "completion": "a", "chat_template_kwargs": {"chat_template": "{{ 1 }}"}}
    assert "Skylift sets itself" in encode(tokenizer, row).problem


def test_call_ids_are_made_to_fit_and_still_match():
    tokenizer = tiny.tokenizer(
        "{% for m in messages %}{{ m.content }}{% for call in m.tool_calls or [] %}{{ call.function | tojson }}"
        "{{ '#' + call.id if call.id | length == 9 else raise_exception('ids have nine characters') }}{% endfor %}"
        "{{ '#' + m.tool_call_id if m.role == 'tool' }}<|im_end|>{% endfor %}"
    )
    ids = ["call_0123456789abcdef", "toolu_1", "keptAsIs9"]
    results = [turn("tool", "wet", tool_call_id=id) for id in reversed(ids)]
    messages = [turn("user", "q"), turn("assistant", "", tool_calls=[call("Oslo", id) for id in ids]), *results]
    written = re.findall(r"#(\w+)", tokenizer.decode(encode(tokenizer, {"messages": messages}).tokens[0]))
    assert written[:3] == written[:2:-1] and len(set(written)) == 3 and written[2] == "keptAsIs9"


NUMBERED = "{% for m in messages %}{{ loop.index }} {{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}"


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "glm4moe", "llama3_1", "gemma4", "phi3", NUMBERED])
def test_a_long_chat_gets_the_masks_of_rendering_each_turn_in_full(name, monkeypatch):
    tokenizer = tiny.tokenizer(name) if "{" in name else published.tokenizer(name)
    rows = [generated_row(seed, exchanges=11) for seed in (0, 1, 6)]
    in_excerpts = [encode(tokenizer, row) for row in rows]
    monkeypatch.setattr(chat, "_SHORT_CHAT", 10**6)
    for got, want in zip(in_excerpts, (encode(tokenizer, row) for row in rows), strict=True):
        assert (got.problem, got.notes) == (want.problem, want.notes)
        assert got.problem or stretches(tokenizer, got) == stretches(tokenizer, want)
    assert in_excerpts[0].problem is None


@pytest.mark.parametrize(("name", "seed"), [("smollm2", 0), ("qwen2_5", 2), ("glm4moe", 2)])
def test_the_turns_rendered_for_a_chat_grow_with_its_length_and_not_its_square(name, seed, monkeypatch):
    tokenizer, render, sizes = published.tokenizer(name), template.render_jinja_template, []

    def counting(conversations, **options):
        sizes[-1] += len(conversations[0])
        return render(conversations, **options)

    monkeypatch.setattr(template, "render_jinja_template", counting)
    for exchanges in (20, 200):
        sizes.append(0)
        assert encode(tokenizer, generated_row(seed, exchanges)).problem is None
    assert sizes[1] < 15 * sizes[0]


def test_a_chat_whose_own_contexts_would_not_fit_in_memory_is_refused():
    row = generated_row(0, exchanges=5000)
    assert "Split the chat" in encode(published.tokenizer("qwen3"), row).problem
