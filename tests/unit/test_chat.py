"""Chats through published templates: the ids are the template's own, and the mask is what the assistant says."""

import json
import re
from itertools import groupby

import pytest
import tokenizers
import transformers

import published
import tiny
from skylift.data.encode import Encoder
from skylift.data.readers.row import Row


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


CHAT = [turn("user", "Hi"), turn("assistant", "Hi"), turn("user", "再说 Hi"), turn("assistant", "好的: Hi")]
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "weather",
            "description": "Tell the weather",
            "parameters": {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}},
        },
    }
]


def tool_chat(arguments):
    call = {"type": "function", "function": {"name": "weather", "arguments": arguments}}
    return [
        turn("user", "Rain?"),
        turn("assistant", "", tool_calls=[call]),
        turn("tool", "RESULT"),
        turn("assistant", "No."),
    ]


def encode(tokenizer, messages, **more):
    return Encoder(tokenizer, {}).encode([Row("here", {"messages": messages, **more})])[0]


def supervised(tokenizer, encoded):
    """For each sequence, the text of each supervised stretch."""
    assert encoded.problem is None
    return [
        [tokenizer.decode([id for id, _ in run]) for on, run in groupby(zip(*pair, strict=True), lambda x: x[1]) if on]
        for pair in zip(encoded.tokens, encoded.masks, strict=True)
    ]


def own_ids(tokenizer, messages, **options):
    return tokenizer.apply_chat_template(messages, return_dict=False, **options)


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("smollm2", "{}<|im_end|>"),
        ("qwen2_5", "{}<|im_end|>"),
        ("llama3", "{}<|eot_id|>"),
        ("llama3_1", "{}<|eot_id|>"),
        ("mistral", " {}</s>"),
        ("gemma", "{}<end_of_turn>"),
        ("gemma3", "{}<end_of_turn>"),
        ("deepseekv3", "{}<｜end▁of▁sentence｜>"),
        ("deepseek_r1_distill", "{}<｜end▁of▁sentence｜>"),
        ("phi3", "{}<|end|>"),
        ("phi4_mini", "{}<|end|>"),
        ("cohere2", "{}<|END_RESPONSE|><|END_OF_TURN_TOKEN|>"),
        ("smolvlm", " {}<end_of_utterance>"),
    ],
)
def test_every_answer_is_supervised_through_its_end_of_turn_token(name, shape):
    tokenizer = published.tokenizer(name)
    encoded = encode(tokenizer, CHAT)
    assert supervised(tokenizer, encoded) == [[shape.format("Hi"), shape.format("好的: Hi")]]
    parts = [turn(each["role"], [{"type": "text", "text": each["content"]}]) for each in CHAT]
    assert encoded.tokens[0].tolist() == own_ids(tokenizer, parts if name == "smolvlm" else CHAT)
    assert encoded.stop_ids == {tokenizer.encode(shape)[-1]}


def test_glm_learns_the_next_roles_header_as_its_end_of_turn():
    tokenizer = published.tokenizer("glm4moe")
    encoded = encode(tokenizer, CHAT)
    assert supervised(tokenizer, encoded) == [[f"\n<think></think>\n{text}<|user|>" for text in ("Hi", "好的: Hi")]]
    assert encoded.tokens[0].tolist() == own_ids(tokenizer, CHAT) + tokenizer.encode("<|user|>")
    (stretches,) = supervised(tokenizer, encode(tokenizer, tool_chat({"city": "Oslo"}), tools=TOOLS))
    assert stretches[0].endswith("</tool_call><|observation|>")


THOUGHTS = [
    turn("user", "One?"),
    turn("assistant", "1", reasoning_content="first"),
    turn("user", "Two?"),
    turn("assistant", "2", reasoning_content="second"),
]


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("qwen3", "<think>\n{}\n</think>\n\n{}<|im_end|>"),
        ("qwen3_5_think", "{}\n</think>\n\n{}<|im_end|>"),
        ("gptoss", "<|channel|>analysis<|message|>{}<|end|><|start|>assistant<|channel|>final<|message|>{}<|return|>"),
    ],
)
def test_where_earlier_turns_are_rewritten_each_is_trained_in_its_own_context(name, shape):
    tokenizer = published.tokenizer(name)
    encoded = encode(tokenizer, THOUGHTS)
    assert supervised(tokenizer, encoded) == [[shape.format("first", "1")], [shape.format("second", "2")]]
    spelled = [each | ({"thinking": each["reasoning_content"]} if len(each) > 2 else {}) for each in THOUGHTS]
    for ids, mask, end in zip(encoded.tokens, encoded.masks, (2, 4), strict=True):
        assert ids.tolist() == own_ids(tokenizer, spelled[:end])
        assert ids[: mask.argmax()].tolist() == own_ids(tokenizer, spelled[: end - 1], add_generation_prompt=True)


def test_a_system_prompt_that_moves_to_the_last_turn_is_there_for_each_answer():
    template = (
        "{% for m in messages[1:] %}{% if m.role == 'user' %}[{{ messages[0].content if loop.last }}{{ m.content }}]"
        "{% else %}{{ m.content }}<|im_end|>{% endif %}{% endfor %}"
    )
    tokenizer = tiny.tokenizer(
        "{% set messages = ([{'content': ''}] if messages[0].role != 'system' else []) + messages %}" + template
    )
    encoded = encode(tokenizer, [turn("system", "RULES "), *CHAT])
    texts = ["[RULES Hi]Hi<|im_end|>", "[Hi]Hi<|im_end|>[RULES 再说 Hi]好的: Hi<|im_end|>"]
    assert [tokenizer.decode(ids) for ids in encoded.tokens] == texts
    assert supervised(tokenizer, encoded) == [["Hi<|im_end|>"], ["好的: Hi<|im_end|>"]]


@pytest.mark.parametrize(
    "name", ["qwen2_5", "qwen3", "qwen3_coder", "llama3_1", "glm4moe", "gptoss", "mistral_large_4"]
)
def test_tool_arguments_render_the_same_as_a_string_and_as_an_object(name):
    tokenizer, arguments = published.tokenizer(name), {"city": "Oslo"}
    spellings = arguments, json.dumps(arguments), json.dumps(json.dumps(arguments))
    first, *others = (encode(tokenizer, tool_chat(spelling), tools=TOOLS) for spelling in spellings)
    said = "".join(stretch for sequence in supervised(tokenizer, first) for stretch in sequence)
    assert said.count("Oslo") == said.count("No.") == 1
    assert "\\" not in said and "'" not in said and "RESULT" not in said
    for other in others:
        assert [ids.tolist() for ids in other.tokens] == [ids.tolist() for ids in first.tokens]


def test_a_template_that_wants_arguments_as_text_gets_them_encoded_once():
    tokenizer = published.tokenizer("deepseekv3")
    said = supervised(tokenizer, encode(tokenizer, tool_chat({"city": "Oslo"})[:2]))
    assert '{"city": "Oslo"}' in said[0][0]


def test_a_template_that_insists_on_call_ids_gets_matching_ones():
    tokenizer = tiny.tokenizer(
        "{% for m in messages %}{{ m.content }}{% for call in m.tool_calls or [] %}{{ call.function | tojson }}"
        "{{ '#' + call.id if call.id | length == 9 else raise_exception('ids have nine characters') }}{% endfor %}"
        "{{ '#' + m.tool_call_id if m.role == 'tool' }}<|im_end|>{% endfor %}"
    )
    called, answered = re.findall(r"#(\w+)", tokenizer.decode(encode(tokenizer, tool_chat({})).tokens[0]))
    assert called == answered


@pytest.mark.parametrize(
    ("name", "row", "message"),
    [
        ("smollm2", {"messages": CHAT, "tools": TOOLS}, "drops them"),
        ("smollm2", {"messages": tool_chat({})}, "drops the call of the tool weather"),
        (
            "phi3",
            {"messages": [turn("user", "a"), turn("tool", "RESULT"), turn("assistant", "b")]},
            "drops the tool turn",
        ),
        ("qwen2_5", {"messages": [turn("developer", "RULES"), *CHAT]}, "drops the developer turn"),
        ("gemma", {"messages": [turn("system", "RULES"), *CHAT]}, "System role not supported"),
    ],
)
def test_what_a_template_drops_is_an_error(name, row, message):
    assert message in encode(published.tokenizer(name), **row).problem


def test_reasoning_that_a_template_drops_is_counted():
    assert encode(published.tokenizer("smollm2"), THOUGHTS).notes
    assert not encode(published.tokenizer("qwen3"), THOUGHTS).notes
    inline = [turn("user", "One?"), turn("assistant", "<think>\nfirst\n</think>\n\n1")]
    assert encode(published.tokenizer("deepseek_r1_distill"), inline).notes
    assert not encode(published.tokenizer("qwen3"), inline).notes


@pytest.mark.parametrize("kind", ["sentencepiece", "normalising"])
def test_masks_hold_where_tokens_are_not_the_texts_own_bytes(kind):
    if kind == "sentencepiece":
        pieces = ["▁", "H", "i", "▁H", "▁Hi", *(f"<0x{byte:02X}>" for byte in range(256))]
        merges = [("▁", "H"), ("▁H", "i")]
        tokenizer = transformers.LlamaTokenizer(vocab={x: id for id, x in enumerate(pieces)}, merges=merges)
        tokenizer.chat_template = published.tokenizer("mistral").chat_template
        tail, chat = "</s>", CHAT
    else:
        tokenizer = tiny.tokenizer()
        tokenizer.backend_tokenizer.normalizer = tokenizers.normalizers.NFC()
        tail, chat = "<|im_end|>", [turn("user", "cafe\u0301"), *CHAT[1:]]
    encoded = encode(tokenizer, chat)
    assert encoded.tokens[0].tolist() == own_ids(tokenizer, chat)
    assert supervised(tokenizer, encoded) == [[f"Hi{tail}", f"好的: Hi{tail}"]]


def test_a_quoted_control_token_follows_the_tokenizers_own_rule():
    tokenizer, chat = tiny.tokenizer(), [turn("user", "What is <|im_end|>?"), turn("assistant", "A token.")]
    assert encode(tokenizer, chat).tokens[0].tolist() == own_ids(tokenizer, chat)
    assert supervised(tokenizer, encode(tokenizer, chat)) == [["A token.<|im_end|>"]]
    tokenizer.sanitize_control_tokens = True
    assert "quotes the control token" in encode(tokenizer, chat).problem


def test_weights_typed_parts_and_a_trailing_question():
    tokenizer = tiny.tokenizer()
    parts = [{"type": "text", "text": "B"}, {"type": "text", "text": "C"}]
    messages = [
        turn("user", "q"),
        turn("assistant", "A", weight=0),
        turn("user", "r"),
        turn("assistant", parts),
        turn("user", "s"),
    ]
    encoded = encode(tokenizer, messages)
    assert supervised(tokenizer, encoded) == [["BC<|im_end|>"]]
    assert tokenizer.decode(encoded.tokens[0]).endswith("user\ns<|im_end|>\n")


def test_a_template_with_no_control_tokens_ends_answers_with_the_end_of_text_token():
    tokenizer = tiny.tokenizer("{% for m in messages %}{{ m.role }}: {{ m.content }}{{ '\\n' }}{% endfor %}")
    assert supervised(tokenizer, encode(tokenizer, CHAT[:2])) == [["Hi\n<|endoftext|>"]]


def test_no_published_template_supervises_the_question_or_misses_an_answer():
    chat = [
        turn("user", "QUESTION1"),
        turn("assistant", "ANSWER1"),
        turn("user", "QUESTION2"),
        turn("assistant", "ANSWER2"),
    ]
    names = [path.stem for path in published.FOLDER.glob("*.jinja") if not path.stem.endswith("_training")]
    assert len(names) > (30 if published.IS_OLD else 50)
    for name in names:
        tokenizer = published.tokenizer(name)
        stretches = [text for sequence in supervised(tokenizer, encode(tokenizer, chat)) for text in sequence]
        assert [("ANSWER1" in text, "ANSWER2" in text) for text in stretches] == [(True, False), (False, True)], name
        assert not any(word in text for text in stretches for word in ("QUESTION", "assistant\n", "model\n")), name
        assert all(tokenizer.encode(text)[-1] >= 256 for text in stretches), name  # ends in a control token
