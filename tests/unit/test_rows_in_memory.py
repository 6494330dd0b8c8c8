"""Rows in memory, and rows encoded one at a time, give what the same rows give from a file."""

import pickle
from dataclasses import replace

import datasets
import numpy as np
import pandas as pd
import pytest
from PIL import Image

import harness
import tiny
import tiny_media
from skylift import DataConfig, SkyliftError
from skylift.data import preprocess
from skylift.data.dataset import InMemoryRows, open_entries
from skylift.data.row_encoder import RowEncoder
from skylift.engine.resolve import open_model


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


CHATS = [
    {"messages": [turn("user", "Q"), turn("assistant", "An answer")]},
    {"messages": [turn("user", "Q"), turn("assistant", "A", weight=0), turn("user", "R"), turn("assistant", "B")]},
]
PAIRS = [{"prompt": "Q", "chosen": "A long and winding answer " * 4, "rejected": "B"}]
LABELLED = [{"prompt": "Q", "completion": "A", "label": True}]
STEPS = [{"prompt": "Q", "completions": ["one", "two " * 30], "labels": [True, False]}]
PROMPTS = [{"prompt": "Q", "ground_truth": 4, "tags": ["a", "b"]}]


def read_options(model, **changes):
    return replace(open_model(harness.settings(model, "unused", max_length=96), "supervised")[1], **changes)


@pytest.fixture(scope="module")
def settings(llama):
    return read_options(llama)


def opened(entry, settings):
    ((part,),) = open_entries((entry,), settings)
    return part


def described(sample):
    return [
        (x.tokens.tolist(), x.mask.tolist(), x.labels, x.metadata, [(m.name, m.start, m.end) for m in x.media])
        for x in sample
    ]


def contents(part):
    return part.manifest["content"], [described(part.samples[index]) for index in range(len(part.samples))]


@pytest.mark.parametrize("holder", [list, iter, pd.DataFrame, datasets.Dataset.from_list])
def test_any_holder_of_rows_gives_what_the_file_gives(settings, tmp_path, holder):
    for rows, view in ((CHATS, "supervised"), (PROMPTS, "prompts"), ([{"text": "some text"}], "all")):
        settings = replace(settings, view=view)
        expected = contents(opened(str(tiny.write_rows(tmp_path / "rows.jsonl", rows)), settings))
        assert contents(opened(pickle.loads(pickle.dumps(InMemoryRows(holder(rows)))), settings)) == expected


def test_a_datasets_order_and_transform_are_kept():
    dataset = datasets.Dataset.from_dict({"text": ["a", "b", "c"]}).select([2, 0])
    assert [row.value for row in InMemoryRows(dataset).read()] == [{"text": "c"}, {"text": "a"}]
    dataset.set_transform(lambda batch: {"text": [text.upper() for text in batch["text"]]})
    assert [row.value for row in InMemoryRows(dataset).read()] == [{"text": "C"}, {"text": "A"}]


def test_numpy_values_and_tuples_share_the_store_of_the_plain_rows(settings, tmp_path, monkeypatch):
    settings = replace(settings, view="prompts", options=DataConfig(cache=str(tmp_path)))
    expected = contents(opened(InMemoryRows(PROMPTS), settings))
    assert contents(opened(InMemoryRows([PROMPTS[0] | {"ground_truth": 5}]), settings)) != expected
    monkeypatch.delattr(preprocess, "write_store")
    for tags in (("a", "b"), np.array(["a", "b"])):
        rows = [{"prompt": np.str_("Q"), "ground_truth": np.int64(4), "tags": tags}]
        assert contents(opened(InMemoryRows(rows), settings)) == expected


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([*LABELLED, {"prompt": "Q", "reply": "A"}], "the data, row 2: no known schema"),
        ([{"text": object()}], "the data, row 1: the row holds a object"),
        ([], "the data has nothing to train on"),
        ({"text": ["a", "b"]}, "a dict for each row"),
        (datasets.DatasetDict(train=datasets.Dataset.from_list(PAIRS)), r"data\['train'\]"),
        (3, "list of dicts"),
    ],
)
def test_bad_rows_in_memory_get_a_message(settings, rows, message):
    with pytest.raises(SkyliftError, match=message):
        opened(InMemoryRows(rows), settings)


def test_images_in_memory_give_the_pixels_of_their_files(tmp_path, monkeypatch):
    settings = read_options(tiny_media.save(tmp_path / "model", "qwen2_5_vl"), max_length=256)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.png").write_bytes(tiny_media.encoded(tiny_media.picture(0)))
    row = {"prompt": "<image>so", "completion": "yes", "images": ["a.png"]}
    expected = opened(str(tiny.write_rows(tmp_path / "rows.jsonl", [row])), settings)
    dataset = datasets.Dataset.from_list([row]).cast_column("images", datasets.List(datasets.Image()))
    assert contents(opened(InMemoryRows([row]), settings)) == contents(expected)
    assert contents(opened(InMemoryRows(dataset), settings)) == contents(expected)
    assert described(RowEncoder(settings).encode(row)) == described(expected.samples[0])
    with Image.open("a.png") as image:
        (found,), (wanted,) = RowEncoder(settings).encode(row | {"images": [image]}), expected.samples[0]
    assert found.tokens.tolist() == wanted.tokens.tolist()
    pixels = [settings.processor.chunk(list(x.media)).inputs["pixel_values"] for x in (found, wanted)]
    assert pixels[0].equal(pixels[1])


@pytest.mark.parametrize("view", ["all", "supervised", "scored", "prompts"])
def test_one_row_is_encoded_as_the_store_would(settings, tmp_path, capsys, view):
    settings = replace(settings, view=view)
    encoder, stop_ids = RowEncoder(settings), set()
    for rows in (CHATS, PAIRS, PAIRS, LABELLED, STEPS, PROMPTS):
        part = opened(str(tiny.write_rows(tmp_path / "rows.jsonl", rows)), settings)
        assert [described(encoder.encode(row)) for row in rows] == contents(part)[1]
        stop_ids.update(part.manifest["stop_ids"])
    assert encoder.stop_ids == sorted(stop_ids)
    assert capsys.readouterr().err.count("is cut at max_length 96") == (view != "prompts")


def test_strings_and_rows_without_an_answer(settings):
    encoder, tokenizer = RowEncoder(replace(settings, max_length=60)), settings.tokenizer
    ids = [*tokenizer.encode("a few words"), tokenizer.eos_token_id]
    assert harness.listed(encoder.encode("a few words")) == [(ids, [False] + [True] * (len(ids) - 1))]
    assert encoder.stop_ids == [tokenizer.eos_token_id]
    assert len(encoder.encode("word " * 100)[0]) == 60
    ids = tokenizer.apply_chat_template([turn("user", "Q")], add_generation_prompt=True)["input_ids"]
    samples = [encoder.encode(row) for row in ({"prompt": "Q"}, {"question": "Q"}, {"messages": [turn("user", "Q")]})]
    for sample in [*samples, RowEncoder(replace(settings, view="prompts")).encode("Q")]:
        assert harness.listed(sample) == [(ids, [False] * len(ids))]


@pytest.mark.parametrize(
    ("row", "changes", "message"),
    [
        ({"prompt": "Q", "reply": "A"}, {}, "no known schema"),
        ({"prompt": "Q", "completion": ""}, {}, "nothing to supervise"),
        (" ", {}, "nothing to supervise"),
        ({"prompt": "Q " * 100, "completion": "A"}, {}, "no answer lies within max_length 96"),
        (LABELLED[0] | {"label": False}, {}, "labelled no"),
        ("Q " * 100, {"view": "prompts"}, "no room"),
        ("some text", {"vocabulary": 20}, "beyond the 20"),
    ],
)
def test_a_row_that_gives_no_sample_is_refused(settings, row, changes, message):
    with pytest.raises(SkyliftError, match=message):
        RowEncoder(replace(settings, **changes)).encode(row)
