"""Every spelling of a row gives the same samples, and the shared public files give the right ones."""

import json
import re

import pytest
import transformers

import harness
import published
import tiny
from skylift import SkyliftError


def turn(role, content):
    return {"role": role, "content": content}


def shared_turn(role, value):
    return {"from": role, "value": value}


def expected(*turns, trained):
    """ChatML by hand, for the byte-level tokenizer."""
    ids, mask, encode = [], [], tiny.tokenizer().encode
    for index, (role, text) in enumerate(turns):
        header, body = encode(f"<|im_start|>{role}\n"), encode(f"{text}<|im_end|>")
        ids += header + body + encode("\n")
        mask += [False] * len(header) + [index in trained] * len(body) + [False]
    return ids, mask


Q, A, B = turn("user", "Q"), turn("assistant", "A"), turn("assistant", "B")
SINGLE = [expected(("user", "Q"), ("assistant", "A"), trained=[1])]
PAIR = [*SINGLE, expected(("user", "Q"), ("assistant", "B"), trained=[1])]
LONG = ("system", "S"), ("user", "H"), ("assistant", "G"), ("user", "Q\nI"), ("assistant", "A")


@pytest.mark.parametrize(
    ("row", "method", "sample"),
    [
        ({"instruction": "Q", "input": None, "output": "A", "id": 7}, "sft", SINGLE),
        ({"Question": "Q", " ANSWER ": "A"}, "sft", SINGLE),
        ({"prompt": "Q", "completion": "A"}, "sft", SINGLE),
        ({"prompt": [Q], "completion": [A]}, "sft", SINGLE),
        ({"prompt": "Q", "response": "A", "label": "physics"}, "sft", SINGLE),
        ({"messages": [turn("USER", "Q"), turn("Assistant", "A")], "text": "ignored"}, "sft", SINGLE),
        ({"messages": json.dumps([Q, A]), "chosen": None, "rejected": None}, "sft", SINGLE),
        ({"conversations": [shared_turn("Human", "Q"), shared_turn("GPT", "A")], "tools": "[]"}, "sft", SINGLE),
        ({"question": 12, "answer": 0.5}, "sft", [expected(("user", "12"), ("assistant", "0.5"), trained=[1])]),
        (
            {"system": "S", "history": [["H", "G"]], "instruction": "Q", "input": "I", "output": "A"},
            "sft",
            [expected(*LONG, trained=[2, 4])],
        ),
        ({"prompt": [turn(*x) for x in LONG[:4]], "completion": [A]}, "sft", [expected(*LONG, trained=[4])]),
        ({"instruction": "Q", "chosen": "A", "rejected": "B"}, "dpo", PAIR),
        ({"instruction": "Q", "output": ["A", "B"]}, "dpo", PAIR),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, "dpo", PAIR),
        ({"prompt": [Q], "chosen": [A], "rejected": [B]}, "dpo", PAIR),
        ({"chosen": [Q, A], "rejected": [Q, B]}, "dpo", PAIR),
        ({"prompt": "Q", "chosen": [Q, A], "rejected": [Q, B], "messages": [Q, A]}, "dpo", PAIR),
        (
            {
                "conversations": [shared_turn("human", "Q")],
                "chosen": shared_turn("gpt", "A"),
                "rejected": shared_turn("gpt", "B"),
            },
            "dpo",
            PAIR,
        ),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, "sft", SINGLE),
        ({"prompt": "Q", "completion": "A", "label": False}, "dpo", SINGLE),
        ({"instruction": "Q", "output": "A", "kto_tag": "True"}, "dpo", SINGLE),
        ({"messages": [turn(*x) for x in LONG], "label": True}, "dpo", [expected(*LONG, trained=[4])]),
    ],
)
def test_a_row_gives_this_sample(llama, tmp_path, row, method, sample):
    assert harness.epoch(llama, tiny.write_rows(tmp_path / "rows.jsonl", [row]), method=method) == [sample]


def test_columns_map_other_names(llama, tmp_path):
    data = tiny.write_rows(tmp_path / "rows.jsonl", [{"问题": "Q", "text": "A"}])
    assert harness.epoch(llama, data, data__columns=["prompt=问题", "completion=text"]) == [SINGLE]
    with pytest.raises(SkyliftError, match="no row has a column 'rules'"):
        harness.epoch(llama, data, data__columns="prompt=问题,completion=text,system=rules")
    with pytest.raises(SkyliftError, match="other way round"):
        harness.epoch(llama, data, data__columns={"问题": "prompt"})


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [Q], "ground_truth": "42"},
        {"prompt": "Q", "solution": "42"},
        {"data_source": "x", "prompt": [Q], "reward_model": {"style": "rule", "ground_truth": "42"}, "extra_info": {}},
    ],
)
def test_rl_prompts_are_recognised_with_their_ground_truth(llama, tmp_path, cli, row):
    data = tiny.write_rows(tmp_path / "rows.jsonl", [row])
    (sample,) = json.loads(cli("inspect", "--model", llama, "--data", data, "--json")[1])["samples"]
    assert sample["truth"] == "42"
    assert sample["sequences"][0]["ids"] == tiny.tokenizer().encode(
        "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"
    )
    with pytest.raises(SkyliftError, match="prompts without answers"):
        harness.train(llama, data, tmp_path / "out")


def test_a_base_model_needs_a_template_and_takes_one(llama, tmp_path):
    base = tiny.save(tmp_path / "base", "llama", template=None)
    data = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "Q", "completion": "A"}])
    with pytest.raises(SkyliftError, match=r"--data\.chat-template"):
        harness.epoch(base, data)
    (tmp_path / "chatml.jinja").write_text(tiny.CHATML)
    assert harness.epoch(base, data, data__chat_template=llama) == [SINGLE]
    harness.train(base, data, tmp_path / "out", data__chat_template=tmp_path / "chatml.jinja")
    assert harness.epoch(tmp_path / "out" / "model", data) == [SINGLE]
    joined = tiny.tokenizer().encode("QA<|endoftext|>")
    assert harness.epoch(base, data, data__chat_template="none") == [[(joined, [False, True, True])]]


@pytest.fixture(scope="module")
def real_tokenizer_model(smollm, tmp_path_factory):
    """A tiny model with SmolLM2's tokenizer, under Qwen2.5's template, which also takes tools."""
    folder = tiny.save(tmp_path_factory.mktemp("real"), "llama", vocab_size=49152, max_position_embeddings=2**16)
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm)
    tokenizer.chat_template = (published.FOLDER / "qwen2_5.jinja").read_text()
    tokenizer.save_pretrained(folder)
    return folder


def openai_turns(conversations):
    roles = {"human": "user", "gpt": "assistant", "observation": "tool", "system": "system"}
    return [
        {"role": "assistant", "content": "", "tool_calls": [{"function": json.loads(each["value"])}]}
        if each["from"] == "function_call"
        else turn(roles[each["from"]], each["value"])
        for each in conversations
    ]


def alpaca(row):
    return [
        [
            turn("user", row["instruction"] + (f"\n{row['input']}" if row["input"] else "")),
            turn("assistant", row["output"]),
        ]
    ]


def gsm8k(row):
    return [[turn("user", row["question"]), turn("assistant", row["answer"])]]


CHAT_FILES = {
    "gsm8k/train.jsonl": ("sft", gsm8k),
    "gsm8k/test.jsonl": ("sft", gsm8k),
    "llama-factory/alpaca_en_demo.json": ("sft", alpaca),
    "llama-factory/alpaca_zh_demo.json": ("sft", alpaca),
    "llama-factory/glaive_toolcall_en_demo.json": ("sft", lambda row: [openai_turns(row["conversations"])]),
    "llama-factory/kto_en_demo.json": ("dpo", lambda row: [row["messages"]]),
    "llama-factory/dpo_en_demo.json": (
        "dpo",
        lambda row: [openai_turns([*row["conversations"], row[side]]) for side in ("chosen", "rejected")],
    ),
}
TEXT_FILES = ["llama-factory/c4_demo.jsonl", "shakespeare/input.txt"]


def rows_of(path):
    text = path.read_text()
    return json.loads(text) if path.suffix == ".json" else [json.loads(line) for line in text.split("\n") if line]


@pytest.mark.slow
@pytest.mark.parametrize("name", CHAT_FILES)
def test_a_shared_chat_file_gives_the_templates_ids_and_the_answers_mask(real_tokenizer_model, shared, name):
    """The reference finds the answers with a regular expression over the rendered text."""
    method, chats = CHAT_FILES[name]
    tokenizer = transformers.AutoTokenizer.from_pretrained(real_tokenizer_model)
    samples = harness.epoch(real_tokenizer_model, shared / name, method=method, max_length=2**16)
    rows = [
        row for row in rows_of(shared / name) if all(c[-1]["content"].strip() or len(c[-1]) > 2 for c in chats(row))
    ]
    assert len(samples) == len(rows)
    for row, sample in list(zip(rows, samples, strict=True))[:: 1 + len(rows) // 1500]:
        tools = [{"type": "function", "function": tool} for tool in json.loads(row.get("tools", "[]"))] or None
        for chat, (ids, mask) in zip(chats(row), sample, strict=True):
            text = tokenizer.apply_chat_template(chat, tools=tools, tokenize=False)
            answers = [x.span(1) for x in re.finditer(r"<\|im_start\|>assistant\n(.*?<\|im_end\|>)", text, re.DOTALL)]
            answers = answers[-1:] if method == "dpo" else answers
            encoding = tokenizer(text, return_offsets_mapping=True)
            assert ids == encoding.input_ids
            assert mask == [any(low < end <= high for low, high in answers) for _, end in encoding.offset_mapping]


@pytest.mark.parametrize("name", harness.mostly_slow(TEXT_FILES, TEXT_FILES[:1]))
def test_a_shared_text_file_loses_no_token(real_tokenizer_model, shared, name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(real_tokenizer_model)
    texts = [(shared / name).read_text()] if name.endswith("txt") else [row["text"] for row in rows_of(shared / name)]
    stream = [id for ids in tokenizer(texts).input_ids for id in [*ids, tokenizer.eos_token_id]]
    windows = harness.epoch(real_tokenizer_model, shared / name, method="pretrain", max_length=500)
    assert [id for window in windows for ids, _ in window for id in ids] == (stream * 2)[: -(-len(stream) // 500) * 500]
    for ids, mask in (piece for window in windows for piece in window):
        assert mask == [False] + [True] * (len(ids) - 1)
        assert tokenizer.eos_token_id not in ids[:-1]


@pytest.mark.parametrize("name", harness.mostly_slow([*CHAT_FILES, *TEXT_FILES], TEXT_FILES[:1]))
def test_every_shared_text_file_trains_with_no_format_option(real_tokenizer_model, shared, name, tmp_path):
    (line,) = harness.train(
        real_tokenizer_model, shared / name, tmp_path / "out", steps=1, batch_size=1, max_length=600
    )
    assert line["loss"] == pytest.approx(10.8, abs=0.6)  # a random model: about ln(49,152)


def test_media_rows_are_refused_rather_than_trained_as_text(llama, shared):
    with pytest.raises(SkyliftError, match=r"mllm_demo\.json, line 2: the row has image"):
        harness.epoch(llama, shared / "llama-factory" / "mllm_demo.json")
