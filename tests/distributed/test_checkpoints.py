"""Saving on one layout and resuming on another, and what a bad disk does to that."""

import json
import os
import resource
import shutil
import threading
from pathlib import Path

import pytest
import torch

import harness
import plain
import tiny
from harness import column
from skylift import SkyliftError
from skylift.checkpoint import dcp_io
from skylift.devices import Device
from skylift.engine.engine import Engine

OPTIONS = {"lr": 1e-2, "optim__eps": 1e-4, "optim__schedule": "constant", "shuffle": True, "batch_size": 5}


@pytest.mark.parametrize(
    ("name", "options", "layouts"),
    [
        ("qwen2", {}, [(4, "pp=2"), (3, ""), (1, ""), (4, "tp=4")]),
        ("deepseek_v3", {"optim__name": "muon"}, [(4, "tp=2 ep=4"), (2, "cp=2"), (1, "")]),
        ("gpt_oss", {"lora__rank": 2, "method": "dpo"}, [(1, ""), (4, "ep=4"), (4, "replicas=2 tp=2")]),
    ],
)
@pytest.mark.slow
def test_a_resume_on_any_layout_skips_and_repeats_nothing(ranks, family, tmp_path, name, options, layouts):
    arguments = family(name), tiny.write_rows(tmp_path / "pairs.jsonl", tiny.pair_rows(12))
    options = OPTIONS | options
    harness.train(*arguments, tmp_path / "single", steps=2 * len(layouts), **options)
    for number, (size, words) in enumerate(layouts, 1):
        layout = harness.parallel(words) | {"steps": 2 * number}
        ranks.run(size, harness.train, *arguments, tmp_path / "out", **options, **layout)
    harness.assert_same_run(tmp_path / "out", tmp_path / "single", 3e-4)


@pytest.mark.slow
def test_each_rank_resumes_its_own_dropout(ranks, family, chats, tmp_path):
    for output, lengths in (("whole", [4]), ("parts", [2, 4])):
        for steps in lengths:
            ranks.run(2, harness.train, family("gpt2"), chats, tmp_path / output, steps=steps, dropout=True, **OPTIONS)
    harness.assert_same_run(tmp_path / "parts", tmp_path / "whole", 0)


def on_own_disk(model, data, disks, **options):
    machine = int(os.environ["RANK"]) // int(os.environ["LOCAL_WORLD_SIZE"])
    return harness.train(model, data, disks[machine], **options)


@pytest.mark.slow
def test_machines_without_shared_storage_resume_in_any_order_and_layout(ranks, llama, tmp_path):
    data, options = tiny.write_rows(tmp_path / "pairs.jsonl", tiny.pair_rows(12)), OPTIONS | {"method": "dpo"}
    first, second = tmp_path / "first", tmp_path / "second"
    ranks.run(4, on_own_disk, llama, data, [first, second], machines=2, steps=2, **options)
    stored = [sorted(file.name for file in disk.glob("checkpoints/*/*.distcp")) for disk in (first, second)]
    assert stored == [["__0_0.distcp", "__1_0.distcp"], ["__2_0.distcp", "__3_0.distcp"]]
    (first / "reference.dat").unlink()
    ranks.run(2, on_own_disk, llama, data, [second, first], machines=2, steps=4, parallel__tp=2, **options)
    harness.train(llama, data, tmp_path / "single", steps=4, **options)
    harness.assert_same_run(second, tmp_path / "single")


def test_machines_with_different_data_are_refused(ranks, llama, chats, tmp_path):
    other = tiny.write_rows(tmp_path / "other.jsonl", tiny.chat_rows(24, seed=3))
    with pytest.raises(SkyliftError, match="rank 1 has other options, data or weights"):
        ranks.run(2, with_own_data, llama, [chats, other], tmp_path / "out")


def with_own_data(model, files, output):
    harness.train(model, files[int(os.environ["RANK"])], output, steps=1)


@pytest.mark.parametrize("damage", [Path.unlink, lambda file: os.truncate(file, 100)], ids=["lost", "cut"])
def test_one_ranks_damaged_file_falls_back_to_the_checkpoint_before(ranks, cli, llama, chats, tmp_path, damage):
    output, options = tmp_path / "out", OPTIONS | {"checkpoint__every": 2}
    ranks.run(2, harness.train, llama, chats, output, steps=4, **options)
    damage(output / "checkpoints" / "step-00000004" / "__1_0.distcp")
    errors = cli("train", output / "config.yaml", "--steps", 6, "--nproc", 1)[2]
    assert "warning: passing over the damaged checkpoint" in errors and "Resuming after step 2" in errors
    harness.train(llama, chats, tmp_path / "single", steps=6, **options)
    harness.assert_same_run(output, tmp_path / "single")


def with_a_full_disk(*arguments, **options):
    """Rank 1 can write no large file. That fails as a full disk does, in the middle of a write."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000 if os.environ["RANK"] == "1" else limits[0], limits[1]))
    try:
        harness.train(*arguments, **options)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_full_disk_stops_the_run_and_leaves_the_last_checkpoint_whole(ranks, llama, chats, tmp_path):
    output, options = tmp_path / "out", OPTIONS | {"checkpoint__every": 1, "checkpoint__keep": 1}
    ranks.run(2, harness.train, llama, chats, output, steps=2, **options)
    with pytest.raises(SkyliftError, match=r"step-00000003 cannot be written.*File too large"):
        ranks.run(2, with_a_full_disk, llama, chats, output, steps=6, **options)
    assert [path.name for path in (output / "checkpoints").iterdir()] == ["step-00000002"]
    harness.train(llama, chats, output, steps=6, **options)
    harness.train(llama, chats, tmp_path / "single", steps=6, **options)
    harness.assert_same_run(output, tmp_path / "single")


def test_a_background_save_holds_its_own_step_while_training_goes_on(llama, chats, tmp_path, monkeypatch):
    write, train, steps, went_on = dcp_io.write, Engine.update, [], threading.Event()

    def counted(*arguments):
        steps.append(train(*arguments))
        if len(steps) == 4:
            went_on.set()
        return steps[-1]

    with monkeypatch.context() as patch:
        patch.setattr(Engine, "update", counted)
        patch.setattr(dcp_io, "write", lambda *arguments: write(*arguments) if went_on.wait(60) else 1 / 0)
        harness.train(llama, chats, tmp_path / "out", steps=4, checkpoint__every=2, **OPTIONS)
    shutil.rmtree(tmp_path / "out" / "checkpoints" / "step-00000004")
    for output in ("out", "whole"):
        harness.train(llama, chats, tmp_path / output, steps=5, **OPTIONS)
    harness.assert_same_run(tmp_path / "out", tmp_path / "whole", 0)


def test_an_export_is_written_every_n_steps(ranks, llama, chats, tmp_path):
    ranks.run(2, harness.train, llama, chats, tmp_path / "out", steps=5, checkpoint__export_every=2, **OPTIONS)
    harness.train(llama, chats, tmp_path / "short", steps=2, **OPTIONS)
    assert sorted(path.name for path in (tmp_path / "out" / "exports").iterdir()) == ["step-00000002", "step-00000004"]
    ours, theirs = plain.load(tmp_path / "out" / "exports" / "step-00000002"), plain.load(tmp_path / "short" / "model")
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("size", [1, 2])
def test_a_run_folder_of_format_1_resumes(ranks, tmp_path, size):
    """`stored/v1` has two steps of DPO by the first release. Its paths are relative to that folder."""
    home = shutil.copytree(Path(__file__).parents[1] / "stored" / "v1", tmp_path / "v1")
    record = json.loads((home / "run" / "run.json").read_text())
    record["options"] |= {"model": str(home / "model"), "data.files": [str(home / "pairs.jsonl")]}
    (home / "run" / "run.json").write_text(json.dumps(record))
    before, options = harness.metrics(home / "run"), OPTIONS | {"method": "dpo", "steps": 4}
    ranks.run(size, harness.train, home / "model", home / "pairs.jsonl", home / "run", **options)
    harness.train(home / "model", home / "pairs.jsonl", tmp_path / "new", **options)
    assert column(harness.metrics(home / "run"), "seconds")[:2] == column(before, "seconds")
    harness.assert_same_run(home / "run", tmp_path / "new")


def test_the_writers_thread_selects_its_device_and_makes_no_stream(llama, chats, tmp_path, monkeypatch):
    entered, writers, write = set(), [], dcp_io._Writer.write_data

    def watched(writer, *arguments):
        writers.append((threading.current_thread() in entered, writer.per_thread_copy_ahead))
        return write(writer, *arguments)

    monkeypatch.setattr(Device, "enter_thread", lambda _: entered.add(threading.current_thread()))
    monkeypatch.setattr(dcp_io._Writer, "write_data", watched)
    harness.train(llama, chats, tmp_path / "out", steps=2, checkpoint__every=1, device="cpu")
    assert writers == [(True, 0)] * 2
