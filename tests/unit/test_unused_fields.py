"""Every filled field of a row reaches the model, or is named once, with its count, as unused."""

import copy
import json
import random
import re
from collections import Counter
from dataclasses import replace

import pandas as pd
import pytest
from test_row_shapes import PAIR_ROWS, TEMPLATE, TOOL_ROWS, A, Q, chat, opened, settings, turn  # noqa: F401

import harness
import tiny
from skylift.data.encode import Encoder
from skylift.data.readers.row import Row
from skylift.data.row_encoder import RowEncoder
from skylift.data.tally import MAX_NAMES

BASES = [
    *TOOL_ROWS.values(),
    *PAIR_ROWS.values(),
    {"text": "Q"},
    {"instruction": "Q", "input": "S", "output": "A", "history": [["Q", "A"]]},
    {"question": "Q", "answer": "A", "label": True},
    {"prompt": "Q", "completions": ["A", "B"], "labels": [True, False]},
    {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]},
    chat(Q, turn("assistant", "", tool_calls=[{"type": "function", "function": {"name": "f", "arguments": "{}"}}])),
]
# Names that some schema reads in some place, and names that none does.
NAMES = """instruction input context question prompt query problem output completion response answer solution text
caption system system_prompt systemInstruction label stopped finish_reason rejected_response image_path content value
reasoning thinking loss train signature index source Notes metadata"""


def objects(value, path=()):
    """Each object in a row, with the keys that lead to it."""
    if isinstance(value, dict):
        yield value, path
        for key, item in value.items():
            if key not in ("tools", "toolConfig"):  # what is shown of a tool's definition is up to the template
                yield from objects(item, (*path, key))
    elif isinstance(value, list):
        for item in value:
            yield from objects(item, path)


def generated(generator):
    """A row with further fields in random places, and the path to each of their values, which are all different."""
    row, paths = json.loads(json.dumps(generator.choice(BASES))), {}
    places = [(place, path) for place, path in objects(row) if path[-1:] not in (("args",), ("input",))]
    for number in range(generator.randint(1, 4)):
        place, path = generator.choice(places) if generator.random() < 0.5 else places[0]
        if (name := generator.choice(NAMES.split())) not in place:
            place[name] = f"w{number}w"
            paths[place[name]] = (*path, name)
    return row, paths


@pytest.mark.parametrize("as_prompts", [False, True])
def test_no_filled_field_vanishes_unnamed(as_prompts):
    generator, tokenizer, outcomes = random.Random(18), tiny.tokenizer(TEMPLATE), Counter()
    encoder = Encoder(tokenizer, {}, [] if as_prompts else None)
    for _ in range(700):
        row, paths = generated(generator)
        before = copy.deepcopy(row)
        (encoded,) = encoder.encode([Row("", row)])
        assert row == before
        if encoded.problem:
            outcomes["refused"] += 1
            continue
        seen = "".join(tokenizer.decode(ids.tolist()) for ids in encoded.tokens) + json.dumps(encoded.extra)
        for value, path in paths.items():
            is_named = any(".".join(path[:length]) in encoded.unused for length in range(1, len(path) + 1))
            is_named |= any(f"ends {path[0]!r} is unused" in note for note in encoded.notes)
            assert is_named or value in seen or (encoded.kind == "prompts" and not as_prompts), (path, row)
            assert as_prompts or not (is_named and value in seen) or len(path) > 1, (path, row)
            outcomes["named" if is_named else "seen"] += 1
    assert outcomes["refused"] < 140 < min(outcomes["named"], outcomes["seen"])


ROWS = [
    chat(Q | {"mood": "calm"}, A | {"mood": "glad"}, topic="rain", image_path="a.png"),
    chat(Q | {"mood": ""}, A, topic="sun", image_path=None),
    chat(Q, A, topic=None, image_path=None),
]
COUNTS = {"messages.mood": 1, "topic": 2, "image_path": 1}


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.parquet"])
def test_inspect_and_train_name_each_field_once_with_its_count(llama, tmp_path, cli, capsys, name):
    data = tmp_path / name
    tiny.write_rows(data, ROWS) if name.endswith("jsonl") else pd.DataFrame(ROWS).to_parquet(data)
    assert json.loads(cli("inspect", "--model", llama, "--data", data, "--json")[1])["unused"] == COUNTS
    report = cli("inspect", "--model", llama, "--data", data)[1]
    harness.epoch(llama, data)
    for text in (report, capsys.readouterr().err):
        assert sorted(re.findall(r"'(\S+)' in (\d+) row", text)) == sorted((x, str(n)) for x, n in COUNTS.items())
        assert "--data.columns images=image_path" in text


def test_encoding_row_by_row_names_each_field_once(settings, capsys):  # noqa: F811
    encoder = RowEncoder(replace(settings, view="supervised"))
    for row in [*ROWS, *ROWS, PAIR_ROWS["TRL"], chat(Q, asker="Bo")]:
        encoder.encode(row)
    text = capsys.readouterr().err
    assert sorted(re.findall(r"'(\S+)' is unused", text)) == sorted([*COUNTS, "asker"])
    assert text.count("the rejected answer is unused") == 1


def test_sft_says_that_it_leaves_the_rejected_answers(settings):  # noqa: F811
    (warning,) = opened(settings, [PAIR_ROWS["TRL"]] * 2, "supervised").warnings()
    assert "in 2 rows, the rejected answer is unused" in warning


def test_rows_with_ids_as_keys_give_a_bounded_list(settings):  # noqa: F811
    unused = opened(settings, [{"text": "Q", f"id{n}": 1} for n in range(MAX_NAMES + 7)]).manifest["unused"]
    assert (len(unused), unused["(further fields)"]) == (MAX_NAMES + 1, 7)
