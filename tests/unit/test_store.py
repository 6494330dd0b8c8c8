"""The token store and its cache, Megatron's format, the sample order, `inspect` and `preprocess`."""

import importlib
import json
import shutil
import tempfile
from collections import Counter
from itertools import pairwise
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import harness
import tiny
from skylift import SkyliftError
from skylift.data import megatron, preprocess
from skylift.data.order import SampleOrder, permuted
from skylift.data.store import Store, StoreWriter

TEXTS = ["first document", "the second, which is longer", "3"]


@pytest.fixture
def text(tmp_path):
    return tiny.write_rows(tmp_path / "text.jsonl", [{"text": each} for each in TEXTS])


def test_the_cache_is_keyed_by_content_tokenizer_and_options(llama, chats, tmp_path, monkeypatch):
    made, write = [], preprocess.write_store
    monkeypatch.setattr(preprocess, "write_store", lambda *args: made.append(1) or write(*args))

    def tokenises(data, **options):
        made.clear()
        harness.epoch(llama, data, data__cache=tmp_path / "cache", **options)
        return bool(made)

    assert tokenises(chats)
    assert not tokenises(chats, max_length=60, seed=5)
    assert not tokenises(shutil.copy(chats, tmp_path / "moved.jsonl"))
    assert tokenises(chats, data__chat_template="none")
    assert tokenises(chats, data__columns="prompt=completion,completion=prompt")
    chats.write_text(chats.read_text().replace("kite", "bite"))
    assert tokenises(chats)


def test_a_half_written_or_damaged_cache_is_never_used(llama, chats, tmp_path, monkeypatch):
    expected, cache = harness.epoch(llama, chats), tmp_path / "cache"
    with monkeypatch.context() as patch:
        patch.setattr(StoreWriter, "finish", lambda *_: 1 / 0)
        patch.setattr(shutil, "rmtree", lambda *_, **__: None)  # as if killed: nothing is cleaned up
        with pytest.raises(ZeroDivisionError):
            harness.epoch(llama, chats, data__cache=cache)
    assert harness.epoch(llama, chats, data__cache=cache) == expected
    (tokens,) = cache.rglob("tokens.dat")
    tokens.write_bytes(tokens.read_bytes()[:-8])
    assert harness.epoch(llama, chats, data__cache=cache) == expected


def test_an_open_store_holds_no_file_descriptor(llama, text, tmp_path, cli):
    assert cli("preprocess", "--model", llama, "--data", text, "--output", tmp_path / "store")[0] == 0
    store = Store(tmp_path / "store")
    assert [file.path for file in psutil.Process().open_files() if file.path.startswith(str(tmp_path))] == []
    assert store.tokens.tolist() == [id for x in TEXTS for id in (*tiny.tokenizer().encode(x), tiny.END_OF_TEXT)]


def test_workers_give_the_rows_in_order_and_report_the_first_bad_one(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(preprocess, "_CHUNK_SIZE", 500)
    data = tiny.write_rows(tmp_path / "many.jsonl", tiny.chat_rows(300))
    one, three = (harness.epoch(llama, data, data__workers=n, data__cache=tmp_path / str(n)) for n in (1, 3))
    assert one == three and len(one) == 300
    data.write_text(data.read_text() + '{"a": 1}\n{\n')
    with pytest.raises(SkyliftError, match="line 301"):
        harness.epoch(llama, data, data__workers=3)


def test_a_prepared_store_trains_like_its_source_and_checks_its_owner(llama, chats, tmp_path, cli):
    store, command = (
        tmp_path / "store",
        ("preprocess", "--model", llama, "--data", chats, "--output", tmp_path / "store"),
    )
    assert cli(*command)[0] == 0
    assert harness.epoch(llama, store, max_length=50) == harness.epoch(llama, chats, max_length=50)
    assert "already exists" in cli(*command)[2]
    with pytest.raises(SkyliftError, match="another template"):
        harness.epoch(llama, store, data__chat_template="none")
    (store / "store.json").write_text((store / "store.json").read_text().replace('"version": 1', '"version": 3'))
    with pytest.raises(SkyliftError, match="Upgrade Skylift"):
        harness.epoch(llama, store)


def test_inspect_and_train_count_what_became_of_the_rows(llama, tmp_path, cli):
    good = {"prompt": "[bold]Q\x1b[2J", "completion": "A"}
    rows = [good, good, {"prompt": "Q", "completion": None}, {"prompt": "Q", "completion": "A" * 99}]
    data = tiny.write_rows(tmp_path / "rows.jsonl", [*rows, {"prompt": "Q" * 99, "completion": "A"}])
    options = "--model", llama, "--data", data, "--max-length", 40
    counts = "3 samples, 2 cut (1 of them skipped: no answer left), 1 empty, 1 duplicated"
    status, shown, _ = cli("inspect", *options)
    assert status == 0 and counts in shown and "(prompt/completion)" in shown
    assert "[bold]Q\\x1b[2J<|im_end|>\n<|im_start|>assistant\n⟦A<|im_end|>⟧\n" in shown
    assert json.loads(cli("inspect", *options, "--json")[1])["histogram"] == [[33, 64, 2], [65, 128, 2]]
    assert counts in cli("train", *options, "--output", tmp_path / "out", "--batch-size", 1)[2]
    assert [line["loss"] > 0 for line in harness.metrics(tmp_path / "out")] == [True] * 3


def test_a_null_question_is_kept_with_a_warning(llama, tmp_path, capsys):
    data = tiny.write_rows(tmp_path / "rows.jsonl", [{"instruction": None, "output": "A"}, *tiny.chat_rows(2)])
    assert len(harness.epoch(llama, data)) == 3
    assert "in 1 row, a user turn is empty" in capsys.readouterr().err


def test_a_window_with_nothing_to_predict_gives_no_nan(llama, tmp_path):
    data = tiny.write_rows(tmp_path / "text.jsonl", [{"text": "ab"}] * 2)
    lines = harness.train(llama, data, tmp_path / "out", method="pretrain", max_length=2, batch_size=1, micro_tokens=1)
    assert [line["loss"] > 0 for line in lines] == [True, False, True]
    assert lines[1]["grad_norm"] == 0


@pytest.fixture(scope="module")
def megatron_core():
    try:
        return importlib.import_module("megatron.core.datasets.indexed_dataset")
    except ImportError:
        pytest.skip("megatron-core is not installed")


def test_megatron_opens_what_we_write(llama, text, tmp_path, cli, megatron_core):
    assert (
        cli("preprocess", "--model", llama, "--data", text, "--format", "megatron", "--output", tmp_path / "set")[0]
        == 0
    )
    theirs = megatron_core.IndexedDataset(str(tmp_path / "set"))
    assert [each.tolist() for each in theirs[:]] == [[*tiny.tokenizer().encode(x), tiny.END_OF_TEXT] for x in TEXTS]
    assert theirs.document_indices.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("dtype", [np.uint16, np.int32, np.int64])
def test_we_open_what_megatron_writes(llama, text, tmp_path, megatron_core, dtype):
    builder = megatron_core.IndexedDatasetBuilder(str(tmp_path / "set.bin"), dtype)
    for document in TEXTS:
        builder.add_item(torch.tensor(tiny.tokenizer().encode(document)))  # two sentences make one document
        builder.add_item(torch.tensor([tiny.END_OF_TEXT]))
        builder.end_document()
    builder.finalize(str(tmp_path / "set.idx"))
    expected = harness.epoch(llama, text, max_length=16)
    for name in ("set", "set.bin", "set.idx", "set.*"):
        assert harness.epoch(llama, tmp_path / name, max_length=16) == expected


def write_columns(megatron_core, prefix, **columns):
    """As MindSpeed's handlers do."""
    for name, rows in columns.items():
        builder = megatron_core.IndexedDatasetBuilder(f"{prefix}_packed_{name}_document.bin")
        for row in rows:
            builder.add_item(torch.tensor(row))
            builder.end_document()
        builder.finalize(f"{prefix}_packed_{name}_document.idx")


def test_mindspeeds_instruction_sets_open_as_they_are(llama, tmp_path, cli, megatron_core):
    end, no, prefix = tiny.TURN_END, -100, tmp_path / "sets" / "alpaca"
    prefix.parent.mkdir()
    write_columns(
        megatron_core,
        prefix,
        input_ids=[[5, 6, 7, end], [1, 2, 3, 4, end, 0, 0], [8, 9], [1, 2, 3, 4]],
        labels=[[no, no, 7, end], [no, 2, no, 4, end, no, no], [no, no], [no, 2, 9, 4]],
        attention_mask=[[1] * 4, [1, 1, 2, 2, 2, 0, 0], [1, 1], [1] * 4],
    )
    expected = [
        [([5, 6, 7, end], [False, False, True, True])],
        [([1, 2], [False, True]), ([3, 4, end], [False, True, True])],
        [([1, 2, 3, 4], [False, True, False, True])],
    ]
    for entry in (prefix, prefix.parent, f"{prefix}_packed_labels_document.idx"):
        assert harness.epoch(llama, entry) == expected
    assert harness.data(llama, prefix).stop_ids == [end]
    assert "1 labels are not the token" in cli("inspect", "--model", llama, "--data", prefix)[1]
    for labels, message in ([[[1]] * 4, "prompts for RL"], [[[1]], "do not match"]):
        write_columns(megatron_core, prefix, labels=labels)
        with pytest.raises(SkyliftError, match=message):
            harness.epoch(llama, prefix)


@pytest.mark.parametrize("method", ["sft", "dpo"])
def test_chats_and_pairs_are_written_under_mindspeeds_names(llama, tmp_path, cli, megatron_core, method):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", (tiny.chat_rows if method == "sft" else tiny.pair_rows)(5))
    command = "preprocess", "--model", llama, "--data", rows, "--format", "megatron", "--output", tmp_path / "set"
    assert cli(*command)[0] == 0
    expected = harness.epoch(llama, rows, method=method)
    for side, name in enumerate([""] if method == "sft" else ["chosen_", "rejected_"]):
        ids, labels = (
            megatron_core.IndexedDataset(f"{tmp_path}/set_packed_{name}{x}_document") for x in ("input_ids", "labels")
        )
        assert [row.tolist() for row in ids[:]] == [sample[side][0] for sample in expected]
        assert [row.tolist() for row in labels[:]] == [
            np.where(x[side][1], x[side][0], -100).tolist() for x in expected
        ]
    if method == "sft":  # what follows the last label, here a newline, is taken for padding
        expected = [[(ids[:-1], mask[:-1])] for ((ids, mask),) in expected]
    assert harness.epoch(llama, tmp_path / "set", method=method) == expected
    assert "already exists" in cli(*command)[2]


@given(st.lists(st.integers(1, 9), min_size=1, max_size=6), st.sampled_from([300, 70_000]), st.data())
def test_a_damaged_megatron_set_is_noticed_or_harmless(lengths, vocabulary, data):
    tokens, ends = np.arange(sum(lengths)), np.cumsum([0, *lengths])
    with tempfile.TemporaryDirectory() as folder:
        prefix = Path(folder, "set")
        megatron.write(prefix, tokens, ends, vocabulary)
        assert [x.tolist() for x in megatron.read(prefix)] == [tokens.tolist(), ends.tolist()]
        for path in megatron.paths(prefix):
            whole = path.read_bytes()
            at = data.draw(st.integers(0, len(whole) - 1))
            path.write_bytes(whole[:at])
            with pytest.raises(SkyliftError, match=path.name):
                megatron.read(prefix)
            path.write_bytes(whole)
        path.write_bytes(whole[:at] + bytes([data.draw(st.integers(0, 255))]) + whole[at + 1 :])
        try:
            found, cuts = megatron.read(prefix)
        except SkyliftError:
            return
        assert [id for start, end in pairwise(cuts) for id in found[start:end]] == tokens.tolist()


def test_tokens_beyond_the_vocabulary_are_refused(llama, tmp_path):
    megatron.write(tmp_path / "set", np.array([1, 2, 5000]), np.array([0, 3]), 6000)
    with pytest.raises(SkyliftError, match="outside the model's vocabulary"):
        harness.epoch(llama, tmp_path / "set", max_length=4)


@given(st.integers(1, 300), st.text(max_size=3))
def test_a_shuffle_is_a_permutation(size, key):
    assert sorted(permuted(index, size, key) for index in range(size)) == list(range(size))


def test_a_shuffle_is_uniform():
    firsts = Counter((permuted(0, 5, str(seed)), permuted(1, 5, str(seed))) for seed in range(4000))
    assert (
        len(firsts) == 20 and sum((count - 200) ** 2 / 200 for count in firsts.values()) < 44
    )  # chi-square, p = 0.001


@given(st.lists(st.sampled_from([0.1, 0.25, 1, 3, 7]), min_size=1, max_size=4), st.integers(0, 150))
def test_mixing_keeps_its_proportions_from_any_position(weights, start):
    sources = [[(source, index) for index in range(5 + source)] for source in range(len(weights))]
    order = SampleOrder(sources, weights, seed=1, shuffle=True)
    stream = order.samples(0, start + 10)
    assert order.samples(start, 10) == stream[start:]
    for source, weight in enumerate(weights):
        drawn = [sample for sample in stream if sample[0] == source]
        assert abs(len(drawn) - len(stream) * weight / sum(weights)) < 2
        assert len(set(drawn[: 5 + source])) == len(drawn[: 5 + source])


def test_the_order_depends_on_the_seed_alone_and_far_positions_need_no_replay():
    def stream(seed, start=0):
        return SampleOrder([range(50)], (), seed, shuffle=True).samples(start, 50)

    assert stream(0) == stream(0) != stream(1)
    assert sorted(stream(0, 50)) == sorted(stream(0, 50 * 10**15)) == list(range(50))
    assert stream(0) != stream(0, 50)
    assert len(set(SampleOrder([range(10**12), range(10**11)], (1, 3), 0, True).samples(10**18, 40))) == 40


@pytest.mark.parametrize(("size", "held"), [(0.25, 6), (5, 5)])
def test_the_validation_split_is_disjoint_and_the_same_for_every_seed(llama, chats, size, held):
    splits = [harness.data(llama, chats, data__validation=size, seed=seed).validation for seed in (0, 1)]
    first, second = ([harness.listed(split[index]) for index in range(len(split))] for split in splits)
    assert first == second and len(first) == held
    assert sorted(first + harness.epoch(llama, chats, data__validation=size)) == sorted(harness.epoch(llama, chats))


def test_held_out_text_never_fills_a_training_window(llama, tmp_path):
    (tmp_path / "text.txt").write_text("a" * 25 + "b" * 9)
    windows = harness.epoch(llama, tmp_path / "text.txt", max_length=10, data__validation=1)
    assert [id for window in windows for ids, _ in window for id in ids] == tiny.tokenizer().encode("a" * 30)
