"""Other trainers' and APIs' rows give the text that is written out here, and nothing in them is lost unnamed."""

import json
from dataclasses import replace
from itertools import groupby

import numpy as np
import pandas as pd
import pytest
from tokenizers.processors import TemplateProcessing

import harness
import tiny
from skylift import DataConfig, SkyliftError
from skylift.data.dataset import InMemoryRows, open_entries
from skylift.data.row_encoder import RowEncoder
from skylift.data.rows import reprs
from skylift.data.rows.schemas import parse
from skylift.engine.resolve import open_model

TEMPLATE = (
    "{% for tool in tools or [] %}TOOL {{ tool.function.name }} {{ tool.function.parameters | tojson }};{% endfor %}"
    "{% for m in messages %}{{ m.role }}:{% if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}"
    "{{ '<tool_response>' ~ m.content ~ '</tool_response>' if m.role == 'tool' else m.content }}"
    "{% for c in m.tool_calls or [] %}CALL {{ c.function.name }} {{ c.function.arguments | tojson }}{% endfor %}"
    "<|im_end|>{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


@pytest.fixture(scope="module")
def settings(llama):
    options = open_model(harness.settings(llama, "unused", max_length=2000), "all")[1]
    return replace(options, tokenizer=tiny.tokenizer(TEMPLATE))


def opened(settings, rows, view="all", **mapping):
    entry = InMemoryRows(rows) if isinstance(rows, list) else str(rows)
    return open_entries([entry], replace(settings, view=view, options=DataConfig(columns=mapping)))[0][0]


def shown(part, index=0):
    """Each sequence of a sample, with what is trained between ⟦ and ⟧, and | for the end of a turn."""
    decode, texts = tiny.tokenizer().decode, []
    for ids, mask in harness.listed(part.samples[index]):
        runs = ((on, decode([id for id, _ in run])) for on, run in groupby(zip(ids, mask, strict=True), lambda x: x[1]))
        texts.append("".join(f"⟦{text}⟧" if on else text for on, text in runs).replace("<|im_end|>", "|"))
    return texts


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def chat(*turns, **more):
    return {"messages": list(turns), **more}


def gemini(role, *parts):
    return {"role": role, "parts": list(parts)}


Q, A, B = turn("user", "Q"), turn("assistant", "A"), turn("assistant", "B")
ARGUMENTS, SCHEMA = {"city": "Oslo"}, {"type": "object"}
CALL = json.dumps({"name": "rain", "arguments": ARGUMENTS})
SINGLE = ["user:Q|assistant:⟦A|⟧"]
PAIR = [*SINGLE, "user:Q|assistant:⟦B|⟧"]
WITH_TOOL = [
    'TOOL rain {"type": "object"};system:S|user:Q|assistant:⟦(Hm)CALL rain {"city": "Oslo"}|⟧'
    'tool:<tool_response>{"mm": 3.5}</tool_response>|assistant:⟦A|⟧'
]
RESULT, TOOLS = '{"mm": 3.5}', [{"name": "rain", "parameters": SCHEMA}]
AROUND = {"system": "S", "tools": TOOLS}

TOOL_ROWS = {
    "LLaMA-Factory": chat(
        Q, turn("function_call", f"<think>\nHm\n</think>\n\n{CALL}"), turn("observation", RESULT), A, **AROUND
    ),
    "LLaMA-Factory tags": chat(
        Q, turn("function_call", f"<think>Hm</think><tool_call>{CALL}</tool_call>"), turn("tool", RESULT), A, **AROUND
    ),
    "LLaMA-Factory parts": chat(
        turn("user", [{"type": "text", "value": "Q"}], loss_weight=0.0),
        turn("assistant", [{"type": "reasoning", "value": "Hm"}, {"type": "tool_call", "value": CALL}], loss_weight=1),
        turn("tool", [{"type": "text", "value": RESULT}]),
        A,
        **AROUND,
    ),
    "ms-swift": chat(
        Q, turn("assistant", "", thinking="Hm"), turn("tool_call", CALL), turn("tool_response", RESULT), A, **AROUND
    ),
    "LangChain": chat(
        {"type": "human", "data": {"type": "human", "content": "Q", "additional_kwargs": {}}},
        {
            "type": "ai",
            "content": [
                {"type": "thinking", "thinking": "Hm"},
                {"type": "tool_use", "id": "1", "name": "rain", "input": ARGUMENTS},
            ],
            "tool_calls": [{"name": "rain", "args": ARGUMENTS, "id": "1", "type": "tool_call"}],
        },
        {"type": "tool", "content": RESULT, "tool_call_id": "1"},
        {"type": "ai", "data": {"content": ["A"]}},
        **AROUND,
    ),
    "Anthropic": chat(
        Q,
        turn(
            "assistant",
            [
                {"type": "thinking", "thinking": "Hm"},
                {"type": "tool_use", "id": "1", "name": "rain", "input": ARGUMENTS},
            ],
        ),
        turn("user", [{"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": RESULT}]}]),
        A,
        system=[{"type": "text", "text": "S"}],
        tools=[{"name": "rain", "input_schema": SCHEMA}],
    ),
    "Bedrock": chat(
        turn("user", [{"text": "Q"}]),
        turn(
            "assistant",
            [
                {"reasoningContent": {"reasoningText": {"text": "Hm"}}},
                {"toolUse": {"toolUseId": "1", "name": "rain", "input": ARGUMENTS}},
            ],
        ),
        turn("user", [{"toolResult": {"toolUseId": "1", "content": [{"json": {"mm": 3.5}}]}}]),
        turn("assistant", [{"text": "A"}]),
        system=[{"text": "S"}],
        toolConfig={"tools": [{"toolSpec": {"name": "rain", "inputSchema": {"json": SCHEMA}}}]},
    ),
    "Gemini": {
        "systemInstruction": gemini("system", {"text": "S"}),
        "contents": [
            gemini("user", {"text": "Q"}),
            gemini("model", {"text": "Hm", "thought": True}, {"functionCall": {"name": "rain", "args": ARGUMENTS}}),
            {"parts": [{"functionResponse": {"name": "rain", "response": {"mm": 3.5}}}]},
            gemini("model", {"text": "A"}),
        ],
        "tools": [{"functionDeclarations": TOOLS}],
    },
}
PAIR_ROWS = {
    "LLaMA-Factory": {"chosen_messages": [Q, A], "rejected_messages": [Q, B]},
    "ms-swift": chat(Q, A, rejected_response="B"),
    "ms-swift chats": chat(Q, A, rejected_messages=[Q, B]),
    "ms-swift query": {"query": "Q", "response": "A", "rejected_response": "B"},
    "OpenAI": {"input": chat(Q), "preferred_output": [A], "non_preferred_output": [B]},
    "Bedrock": chat(
        Q,
        {
            "role": "assistant",
            "candidates": [
                {"content": [{"text": "B"}], "preferenceLabel": "non-preferred"},
                {"content": [{"text": "A"}], "preferenceLabel": "preferred"},
            ],
        },
    ),
    "Gemini": {
        "contents": [gemini("user", {"text": "Q"})],
        "completions": [{"score": n, "completion": gemini("model", {"text": x})} for n, x in enumerate("BA")],
    },
    "TRL": {"prompt": [Q], "chosen": [A], "rejected": [B]},
    "a chat that has the chosen answer": chat(Q, A, chosen="A", rejected="B"),
}
SHAPES = [pytest.param(row, WITH_TOOL, id=name) for name, row in TOOL_ROWS.items()]
SHAPES += [pytest.param(row, PAIR, id=f"{name} pair") for name, row in PAIR_ROWS.items()]


@pytest.mark.parametrize(("row", "expected"), SHAPES)
def test_a_shape_is_read_whole_from_memory_and_from_the_csv_that_pandas_saves(settings, tmp_path, row, expected):
    pd.DataFrame([row]).to_csv(tmp_path / "lists.csv", index=False)
    for rows in ([row], tmp_path / "lists.csv"):
        part = opened(settings, rows)
        assert (shown(part), part.warnings()) == (expected, [])


@pytest.mark.parametrize(("row", "expected"), [x for x in SHAPES if x.id.split()[0] in ("Bedrock", "Gemini", "TRL")])
def test_parquet_and_the_numpy_arrays_that_pandas_makes_of_it(settings, tmp_path, row, expected):
    pd.DataFrame([row]).to_parquet(tmp_path / "rows.parquet")
    pd.read_parquet(tmp_path / "rows.parquet").to_csv(tmp_path / "arrays.csv", index=False)
    for name in ("rows.parquet", "arrays.csv"):
        part = opened(settings, tmp_path / name)
        assert (shown(part), part.warnings()) == (expected, [])


def test_printed_values_are_parsed_and_never_run():
    value = [{"a": 'it\'s "so"\n\\ é \x00', "b": [1, -2.5e-07, None, True], "c": b"\xff"}, [], {}]
    assert reprs.parse(repr(value)) == value
    assert reprs.parse(str(np.array(["a b", "c"], dtype=object))) == ["a b", "c"]
    nested = [np.array([True, False]), np.array(["x"]), np.str_("y"), (np.int64(2), np.True_)]
    assert reprs.parse(repr(nested)) == [[True, False], ["x"], "y", [2, True]]
    for text in ("[__import__('os').getpid()]", "[1 ... 3]", "['a'", "{'a' 1}", "{[1]: 2}", "[1] [2]", "['\\xZZ']"):
        with pytest.raises(ValueError):
            reprs.parse(text)
    with pytest.raises(RecursionError):
        reprs.parse("(" * 100_000)


@pytest.mark.parametrize(
    "answer", ["['a', 'b']", "[{'role': 'admin', 'name': 'Bo'}]", '{"type": "tool", "content": 1}']
)
def test_an_answer_that_prints_other_data_stays_text(settings, answer):
    assert shown(opened(settings, [{"prompt": "Q", "completion": answer}])) == [f"user:Q|assistant:⟦{answer}|⟧"]


@pytest.mark.parametrize(
    ("part", "media"),
    [
        ({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}, {"data": "AA=="}),
        ({"image": {"format": "png", "source": {"bytes": "AA=="}}}, {"data": "AA=="}),
        ({"inlineData": {"mimeType": "image/png", "data": "AA=="}}, {"data": "AA=="}),
        ({"fileData": {"mimeType": "image/png", "fileUri": "a.png"}}, "a.png"),
        ({"type": "image_url", "value": "a.png"}, "a.png"),
    ],
)
def test_media_parts(part, media):
    record = parse(chat(turn("user", [part, {"text": "Q"}]), A))
    assert (record.answers[0][0], record.unused) == (turn("user", "<image>Q", media=[("image", media)]), set())


def test_results_are_wrapped_once_and_tools_listed_once(settings):
    results = "<tool_response>\n1\n</tool_response>\n<tool_response>\n2\n</tool_response>\n"
    system = turn("system", "<tools>rain</tools>")
    part = opened(settings, [chat(system, Q, B, turn("tool", results), A, tools=TOOLS)])
    wrapped = "".join(f"tool:<tool_response>{n}</tool_response>|" for n in (1, 2))
    assert shown(part) == [f"system:<tools>rain</tools>|user:Q|assistant:⟦B|⟧{wrapped}assistant:⟦A|⟧"]
    assert "tools is unused" in part.warnings()[0]
    plain = opened(replace(settings, tokenizer=tiny.tokenizer()), [chat(Q, B, turn("tool", results), A)])
    assert f"tool\n{results}|" in shown(plain)[0]


def test_parallel_calls_of_ms_swift_are_one_turn(settings):
    calls = 'CALL rain {"city": "Oslo"}' * 2
    row = chat(Q, A, turn("tool_call", CALL), turn("tool_call", CALL))
    assert shown(opened(settings, [row])) == [f"user:Q|assistant:⟦A{calls}|⟧"]


@pytest.mark.parametrize(
    ("flag", "is_trained", "unused"),
    [
        *(({name: 0}, False, {}) for name in ("loss", "loss_weight", "train", "training", "step_loss_mask")),
        ({"loss": "False"}, False, {}),
        ({"masked": True}, False, {}),
        ({"weight": 1, "train": False}, False, {}),
        ({"loss": True}, True, {}),
        ({"loss": None}, True, {}),
        ({"loss_weight": 0.5}, True, {"messages.loss_weight": 1}),
    ],
)
def test_flags_on_a_turn(settings, flag, is_trained, unused):
    part = opened(settings, [chat(Q, B | flag, Q, A)])
    assert shown(part) == [f"user:Q|assistant:{'⟦B|⟧' if is_trained else 'B|'}user:Q|assistant:⟦A|⟧"]
    assert part.manifest["unused"] == unused


@pytest.mark.parametrize(
    ("row", "mapping", "before", "unused"),
    [
        ({"instruction": "Q", "context": "C", "response": "A", "topic": "x"}, {}, "user:Q\nC|", ["topic"]),
        ({"prompt": "Q", "input": "I", "output": "A"}, {}, "user:Q\nI|", []),
        ({"instruction": "Do", "question": "Q", "answer": "A"}, {}, "user:Do\nQ|", []),
        ({"prompt": "Read C. Q", "context": "C.", "completion": "A"}, {}, "user:Read C. Q|", []),
        ({"prompt": "Q", "question": "R", "completion": "A"}, {}, "user:Q|", ["question"]),
        ({"question": "Q", "context": ["C"], "answer": "A"}, {}, "user:Q|", ["context"]),
        ({"System_Prompt": "S", "question": "Q", "response": "A"}, {}, "system:S|user:Q|", []),
        (chat(turn("system", "S"), Q, A, system_prompt="T"), {}, "system:S|user:Q|", ["system_prompt"]),
        (chat(Q, response="A"), {}, "user:Q|", []),
        (chat(Q, A, response="B", problem="Q"), {}, "user:Q|", ["response"]),
        ({"conversation": [{"human": "Q", "assistant": "A"}]}, {}, "user:Q|", []),
        (chat(Q, B, ask="R", say="A"), {"prompt": "ask", "completion": "say"}, "user:R|", ["messages"]),
        (chat(Q, B, say="A"), {"completion": "say"}, "user:Q|", []),
        (chat(Q, A, ask="R"), {"prompt": "ask"}, "user:Q|", ["ask"]),
        (chat(Q, B, better=[Q, A]), {"conversations": "better"}, "user:Q|", ["messages"]),
        ({"prompt": "Q", "output": "B", "say": "A"}, {"answer": "say"}, "user:Q|", ["output"]),
        (
            {"prompt": "Q", "ask": "R", "context": "C", "output": "A"},
            {"prompt": "ask"},
            "user:R|",
            ["context", "prompt"],
        ),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, {"completion": "chosen"}, "user:Q|", ["rejected"]),
        ({"instruction": "Q", "passage": "C", "output": "A"}, {"input": "passage"}, "user:Q\nC|", []),
    ],
)
def test_which_columns_are_read(settings, row, mapping, before, unused):
    part = opened(settings, [row], **mapping)
    assert (shown(part), part.manifest["unused"]) == ([f"{before}assistant:⟦A|⟧"], dict.fromkeys(unused, 1))


def test_no_other_column_stands_in_for_a_mapped_answer_that_is_missing(settings):
    rows = [chat(Q, B, ask="Q", say=say, answer="B") for say in (None, "A")]
    part = opened(settings, rows, prompt="ask", completion="say")
    assert (shown(part), part.manifest["empty"]) == (SINGLE, 1)


def test_a_mapped_text_column_wins_over_a_chat(settings):
    part = opened(settings, [chat(Q, A, body="words")], text="body")
    assert (part.kind, part.manifest["unused"]) == ("documents", {"messages": 1})


@pytest.mark.parametrize(
    ("row", "mapping", "truth", "warning"),
    [
        (chat(Q, B, problem="Q", solution="B", answer="7", source="x"), {}, "7", ""),
        (chat(Q, B, solution="long", answer="7"), {"solution": "solution"}, "long", ""),
        ({"conversations": [Q, B], "reward_model": {"ground_truth": "7", "style": "rule"}}, {}, "7", ""),
        ({"problem": "Q", "solution": "7"}, {}, "7", ""),
        ({"prompt": [Q, B], "ground_truth": "7"}, {}, "7", "the answer that ends 'prompt' is unused"),
        ({"prompt": "Q", "ground_truth": "7", "context": "C"}, {}, "7", "'context' is given to rewards"),
        ({"prompt": "Q", "ground_truth": "7", "completion": "C"}, {}, "7", "'completion' in 1 row"),
    ],
)
def test_an_rl_prompt_ends_before_its_answer(settings, row, mapping, truth, warning):
    part = opened(settings, [row], "prompts", **mapping)
    assert (shown(part), part.samples.extra(0)["truth"]) == (["user:Q|assistant:"], truth)
    assert [warning in each for each in part.warnings()] == [True] * bool(warning)


@pytest.mark.parametrize(
    ("labels", "kept", "warns"),
    [
        (["Y", "N", "y"], [0, 2], False),
        (["bad", "Good"], [1], False),
        ([1, -1], [0], False),
        (["Y", "", "N"], [0, 1], True),
        (["E", "N", "C"], [0, 1, 2], True),
    ],
)
def test_labels(settings, labels, kept, warns):
    part = opened(
        settings, [{"prompt": "Q", "output": f"A{n}", "label": x} for n, x in enumerate(labels)], "supervised"
    )
    assert [shown(part, n)[0] for n in range(len(part.samples))] == [f"user:Q|assistant:⟦A{n}|⟧" for n in kept]
    assert any("label" in each for each in part.warnings()) == warns


def test_a_label_that_repeats_the_answer_is_no_verdict(settings):
    for answers, kept in ((["Yes.", "No."], 2), (["right", "incorrect"], 1)):
        rows = [{"prompt": "Q", "output": answer, "label": x} for answer, x in zip(answers, "YN", strict=True)]
        assert len(opened(settings, rows, "supervised").samples) == kept


def test_an_answer_that_generate_cut_off_does_not_learn_to_end(llama, settings, tmp_path, cli):
    questions, answers = tiny.write_rows(tmp_path / "q.jsonl", [{"prompt": "Q"}]), tmp_path / "answers.jsonl"
    errors = cli("generate", "--model", llama, "--data", questions, "--rl.max-new-tokens", 3, "--output", answers)[2]
    assert "1 of 1 answers were cut off" in errors
    cut = json.loads(answers.read_text()) | {"completion": "A"}
    rows = [cut, cut | {"stopped": True}, chat(Q, B, Q, A, finish_reason="length")]
    part = opened(settings, rows)
    assert [shown(part, n) for n in range(3)] == [
        ["user:Q|assistant:⟦A⟧|"],
        SINGLE,
        ["user:Q|assistant:⟦B|⟧user:Q|assistant:⟦A⟧|"],
    ]
    assert "in 2 rows, the answer was cut off" in part.warnings()[0]


def test_the_begin_of_text_token_is_not_doubled(settings):
    tokenizer = tiny.tokenizer("{{ bos_token }}{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}", ["<s>"])
    bos = tokenizer.convert_tokens_to_ids("<s>")
    tokenizer.bos_token = "<s>"
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(single="<s> $A", special_tokens=[("<s>", bos)])
    encoder = RowEncoder(replace(settings, tokenizer=tokenizer))
    for start in ("", "<s>"):
        assert encoder.encode(f"{start}Q")[0].tokens.tolist() == tokenizer.encode("Q<|endoftext|>")
        assert harness.listed(encoder.encode({"prompt": f"{start}Q", "completion": "A"})) == [
            (tokenizer.encode("Q<|im_end|>A<|im_end|>"), [False, False, False, True, True])
        ]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (chat(Q, turn("assistant", [{"document": {"name": "a"}}])), "a content part has the type 'document'"),
        (chat(Q, turn("tool_call", "rain in Oslo")), "should hold JSON"),
        (chat(Q, {"role": "assistant", "candidates": [{"content": "A", "preferenceLabel": "preferred"}]}), "Give two"),
        ({"messages": "[{'role': 'user', 'content': 'Q'"}, "should hold JSON"),
    ],
)
def test_what_cannot_be_read_is_refused_by_row(settings, row, message):
    with pytest.raises(SkyliftError, match=f"row 1: .*{message}"):
        opened(settings, [row])


def test_sft_trains_a_whole_chat_beside_which_some_rows_have_a_rejected_answer(llama, tmp_path, capsys):
    turns = [Q, A, Q, A]
    rows = [chat(*turns, rejected_response="B"), chat(*turns)]
    plain = harness.epoch(llama, tiny.write_rows(tmp_path / "plain.jsonl", [rows[1]] * 2))
    assert harness.epoch(llama, tiny.write_rows(tmp_path / "mixed.jsonl", rows)) == plain
    assert "rejected_response" in capsys.readouterr().err
    pairs = tiny.write_rows(tmp_path / "pairs.jsonl", rows[:1])
    counts = [len(harness.epoch(llama, pairs, method=method)[0]) for method in ("sft", "dpo", "sft")]
    assert counts == [1, 2, 1]  # though one cache serves all three
