"""What a resume notices: a changed model, data or reward, and damage to a run's folder or to a cache."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import harness
import rl_tasks
import skylift
import tiny
import tiny_diffusion
from harness import column
from skylift import SkyliftError
from skylift.config import DataConfig
from skylift.data import cache, megatron, preprocess

OPTIONS = {"optim__schedule": "constant", "lr": 1e-2, "batch_size": 2, "checkpoint__every": 1}


def replace_in(file, old, new):
    text = file.read_text()
    assert old in text
    file.write_text(text.replace(old, new, 1))


def flip(file, at):
    """Invert one bit, and leave the file's size and modification time as they were."""
    data, before = bytearray(file.read_bytes()), file.stat()
    data[at] ^= 1
    file.write_bytes(data)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.fixture(scope="module")
def trained(llama, tmp_path_factory):
    """Two steps in `work/out`, a copy of `work` as it then was, and the losses of three steps that never stopped."""
    work = tmp_path_factory.mktemp("resume") / "work"
    shutil.copytree(llama, work / "model")
    tiny.write_rows(work / "rows.jsonl", tiny.chat_rows(8))
    harness.train(work / "model", work / "rows.jsonl", work / "out", steps=2, **OPTIONS)
    whole = harness.train(work / "model", work / "rows.jsonl", work.with_name("whole"), steps=3, **OPTIONS)
    return work, shutil.copytree(work, work.with_name("copy")), column(whole, "loss")


@pytest.fixture
def work(trained):
    work, copy, _ = trained
    shutil.rmtree(work)
    return shutil.copytree(copy, work)


def resume(work, steps=3):
    return column(harness.train(work / "model", work / "rows.jsonl", work / "out", steps=steps, **OPTIONS), "loss")


def change_last_embedding_value(model):
    weights = load_file(model / "model.safetensors")
    embedding = weights["model.embed_tokens.weight"] = weights["model.embed_tokens.weight"].clone()
    assert embedding.numel() > 4096
    embedding[-1, -1] += 1e-3
    save_file({name: x.clone() for name, x in weights.items()}, model / "model.safetensors")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: replace_in(x / "config.json", '"silu"', '"gelu"'), 'hidden_act in config.json was "silu"'),
        (lambda x: replace_in(x / "chat_template.jinja", "{", "{# edited #}{"), "tokenizer or chat template"),
        (
            lambda x: replace_in(x / "tokenizer.json", '"normalizer": null', '"normalizer": {"type": "NFC"}'),
            "tokenizer",
        ),
        (change_last_embedding_value, "its weights differ"),
    ],
    ids=["config", "template", "tokenizer", "weights"],
)
def test_a_changed_model_is_neither_resumed_nor_converted(work, cli, change, message):
    change(work / "model")
    with pytest.raises(SkyliftError, match=f"the model has changed since .*{message}"):
        resume(work)
    status, _, said = cli("convert", "--model", work / "out", "--output", work / "converted")
    assert status == 1 and message in said


def test_the_same_model_and_rows_saved_in_another_way_resume(work, trained, capsys):
    model = work / "model"
    weights = {name: x.clone() for name, x in load_file(model / "model.safetensors").items()}
    where = {name: f"model-0000{1 + number % 2}-of-00002.safetensors" for number, name in enumerate(weights)}
    for file in set(where.values()):
        save_file({name: x for name, x in weights.items() if where[name] == file}, model / file)
    (model / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": where}))
    (model / "model.safetensors").unlink()
    for name, more in (("config.json", {"transformers_version": "5.0.0"}), ("tokenizer.json", {})):
        (model / name).write_text(json.dumps(json.loads((model / name).read_text()) | more))
    replace_in(work / "rows.jsonl", "{", "{  ")
    assert resume(work) == trained[2] and "warning" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("old", "new"),
    [('"position": 4', '"position": 2'), ('"skipped"', '"skipper"'), ('"checksum"', '"checksun"'), ("}", "")],
)
def test_an_edited_checkpoint_is_passed_over(work, trained, capsys, old, new):
    replace_in(work / "out/checkpoints/step-00000002/checkpoint.json", old, new)
    assert resume(work) == trained[2]
    said = capsys.readouterr().err
    assert "its checkpoint.json is missing, damaged or edited" in said and "Resuming after step 1" in said


def test_an_edited_run_json_is_named_and_its_checkpoint_can_be_saved(work, cli):
    file = work / "out" / "run.json"
    whole = file.read_text()
    edits = [('"exported": 2', '"exported": 3'), ('"version": 2', '"version": 1'), ('"checksum"', '"x"'), (whole, "[]")]
    for old, new in edits:
        file.write_text(whole)
        replace_in(file, old, new)
        with pytest.raises(SkyliftError, match=r"run\.json is damaged or was edited"):
            resume(work)
    assert cli("convert", "--model", work / "out", "--output", work / "saved" / "model")[0] == 0
    torch.testing.assert_close(harness.weights(work / "saved"), harness.weights(work / "out"), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "damage"),
    [("model.safetensors", lambda x: os.truncate(x, 999)), ("tokenizer.json", Path.unlink), ("", shutil.rmtree)],
    ids=["cut", "lost", "gone"],
)
def test_an_export_that_is_not_whole_is_made_again(work, trained, capsys, name, damage):
    export = work / "out" / "model"
    (export / "README.md").write_text("mine")
    damage(export / name)
    resume(work, steps=2)
    assert "is exported from the checkpoint" in capsys.readouterr().err
    written = [file for file in (trained[1] / "out" / "model").iterdir() if file.name != "README.md"]
    assert all((export / file.name).read_bytes() == file.read_bytes() for file in written)
    assert ((export / "README.md").read_text() == "mine") == bool(name)


def test_an_edited_export_stays_and_one_that_cannot_be_made_again_is_named(work, capsys):
    replace_in(work / "out/model/generation_config.json", "{", '{"top_k": 7,')
    shutil.rmtree(work / "out" / "checkpoints")
    (work / "out/model/README.md").unlink()
    resume(work, steps=2)
    assert "already finished" in capsys.readouterr().err
    (work / "out/model/config.json").unlink()
    with pytest.raises(SkyliftError, match=r"config\.json is missing, and .* has no checkpoint"):
        resume(work, steps=2)


def read_pairs_otherwise(monkeypatch):
    """Stand in for a later release, which leaves out the last row and finds one more word in each prompt."""
    read = preprocess.read_rows

    def corrected(*arguments):
        for row in list(read(*arguments))[:-1]:
            row.value["prompt"][0]["content"] += " more"
            yield row

    monkeypatch.setattr(preprocess, "read_rows", corrected)
    monkeypatch.setattr(preprocess, "CACHE_VERSION", preprocess.CACHE_VERSION + 1)


def test_a_later_reading_of_the_same_files_is_a_warning_and_other_files_are_refused(
    llama, tmp_path, monkeypatch, capsys
):
    (folder := tmp_path / "data").mkdir()
    rows, options = tiny.pair_rows(7), OPTIONS | {"method": "dpo", "data__cache": tmp_path / "cache"}
    file = tiny.write_rows(folder / "pairs.jsonl", rows)
    stop = lambda run, _: run.step == 1 and run.stop()  # noqa: E731
    skylift.train(harness.settings(llama, folder, tmp_path / "out", **options | {"lr": 1e-12}), callbacks=stop)
    read_pairs_otherwise(monkeypatch)

    def go_on():
        return harness.train(llama, folder, tmp_path / "out", **options | {"lr": 1e-12})

    tiny.write_rows(file, rows[::-1])
    with pytest.raises(SkyliftError, match=r"the data has changed since \(.*pairs\.jsonl was edited"):
        go_on()
    tiny.write_rows(file, rows)
    more = tiny.write_rows(folder / "more.jsonl", rows[:3])
    with pytest.raises(SkyliftError, match=r"more\.jsonl is new"):
        go_on()
    more.unlink()
    # The weights have not moved, so the loss is log 2 only if the reference is that of the new tokens.
    assert column(go_on(), "loss") == pytest.approx([np.log(2)] * 3, abs=1e-5)
    assert "in a corrected way" in (said := capsys.readouterr().err) and "were 7 samples and are 6" in said

    flip(tmp_path / "out" / "reference.dat", -30)
    options["epochs"] = 2
    assert column(go_on(), "loss") == pytest.approx([np.log(2)] * 6, abs=1e-5)
    assert "reference.dat is damaged" in (said := capsys.readouterr().err) and "corrected" not in said


TASK = '''
def score(completion_ids):
    return [sum(ids) % 7 for ids in completion_ids]

def shout(text: str) -> str:
    """Shout.

    Args:
        text: What.
    """
    return text.upper()
'''


def test_edited_rewards_and_tools_are_warned_of_and_damaged_rollouts_are_named(prompts, tmp_path, capsys):
    calls = "{% for call in x.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    calls = "{% for x in messages %}" + calls + "{{ x.content }}<|im_end|>{% endfor %}"
    model = tiny.save(tmp_path / "model", "llama", template="{{ tools | tojson if tools }}" + calls)
    (reward := tmp_path / "reward.py").write_text(TASK)
    (tools := tmp_path / "tools.py").write_text(TASK)
    options = rl_tasks.SMALL | {"rl__reward": [f"{reward}:score"], "rl__tools": [f"{tools}:shout"]}
    harness.train(model, prompts, tmp_path / "out", **options | {"steps": 1})
    replace_in(reward, "% 7", "% 7 + 100")
    replace_in(tools, "Shout.", "Shout it out.")
    rewards = column(harness.train(model, prompts, tmp_path / "out", **options | {"steps": 2}), "reward")
    said = capsys.readouterr().err
    assert rewards[0] < 7 and rewards[1] >= 100 and "a tool's schema" in said
    assert f"warning: {reward} has changed" in said and f"warning: {tools} has changed" in said

    file = tmp_path / "out" / "rollouts" / "step-00000001.jsonl"
    file.write_text("".join(file.read_text().splitlines(keepends=True)[:-1]))
    with pytest.raises(SkyliftError, match=r"step-00000001\.jsonl is damaged: it fails its checksum"):
        harness.train(model, prompts, tmp_path / "replay", **rl_tasks.SMALL, rl__replay=str(tmp_path / "out"))


def test_an_edited_loss_is_warned_of_once(llama, chats, tmp_path, capsys):
    file = tmp_path / "loss.py"
    for steps, factor in enumerate([1, 2, 2], 1):
        file.write_text(f"def mine(out):\n    return -{factor}{'.0' * (factor > 1)} * out.logprobs.sum()\n")
        harness.train(llama, chats, tmp_path / "out", steps=steps, loss=f"{file}:mine", **OPTIONS)
        assert (f"warning: {file} has changed" in capsys.readouterr().err) == (steps == 2)


def test_a_changed_token_of_a_megatron_set_is_refused(llama, tmp_path):
    megatron.write(tmp_path / "set", np.arange(9000) % 200, np.array([0, 9000]), 300)
    options = OPTIONS | {"method": "pretrain", "max_length": 8}
    harness.train(llama, tmp_path / "set", tmp_path / "out", steps=1, **options)
    flip(tmp_path / "set.bin", 2)
    with pytest.raises(SkyliftError, match="the data has changed"):
        harness.train(llama, tmp_path / "set", tmp_path / "out", steps=2, **options)


def test_a_flipped_bit_in_any_file_of_a_store_is_mended_in_the_cache_and_named_elsewhere(llama, tmp_path, capsys):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [x | {"label": True} for x in tiny.chat_rows(3)])
    options = {"data__cache": tmp_path / "cache"}
    expected = harness.epoch(llama, rows, **options)
    (manifest,) = (tmp_path / "cache").rglob("store.json")
    files = sorted(manifest.parent.iterdir())
    assert len(files) == 9
    for file in files:
        flip(file, file.read_text().index('"rows": 3') + 8 if file == manifest else -1)
        with pytest.raises(SkyliftError, match=f"the store {manifest.parent} is damaged"):
            harness.epoch(llama, manifest.parent)
        assert harness.epoch(llama, rows, **options) == expected
        assert "and is made again" in capsys.readouterr().err


def test_damaged_latents_are_made_again_and_a_changed_pipeline_is_refused(saved_once, tmp_path, capsys):
    model = shutil.copytree(saved_once(tiny_diffusion.save, "pixart"), tmp_path / "model")
    rows = tiny_diffusion.write_pictures(tmp_path, "pixart", 2)
    options = {"method": "diffusion", "diffusion__resolution": 8, "data__cache": tmp_path / "cache", **OPTIONS}
    harness.train(model, rows, tmp_path / "out", steps=1, **options)
    whole = {file: file.read_bytes() for file in (tmp_path / "cache").rglob("*.safetensors")}
    for number, file in enumerate(whole):
        flip(file, -2) if number else os.truncate(file, 50)
    harness.train(model, rows, tmp_path / "out", steps=2, **options)
    assert "is made again" in capsys.readouterr().err and all(x.read_bytes() == whole[x] for x in whole)
    replace_in(model / "scheduler/scheduler_config.json", '"num_train_timesteps": 1000', '"num_train_timesteps": 900')
    with pytest.raises(SkyliftError, match=r"num_train_timesteps in scheduler/scheduler_config\.json was 1000"):
        harness.train(model, rows, tmp_path / "out", steps=3, **options)


def test_a_large_file_is_hashed_once_until_it_is_written_to(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_LARGE_BYTES", 0)
    (file := tmp_path / "weights").write_bytes(bytes(100))
    calls = []

    def checksum(folder=tmp_path / "cache"):
        return cache.cached_checksum(DataConfig(cache=str(folder)), "test", [file], lambda: calls.append(1) or "sum")

    assert [checksum(), checksum(), len(calls)] == ["sum", "sum", 2]  # The file is too new to trust its times.
    monkeypatch.setattr(cache, "_SETTLED_SECONDS", -1)
    assert [checksum(), checksum(), len(calls)] == ["sum", "sum", 3]
    changed = file.stat().st_ctime_ns
    while file.stat().st_ctime_ns == changed:
        flip(file, 50)
    assert [checksum(), checksum(), len(calls)] == ["sum", "sum", 4]
    assert [checksum(file / "cannot be made"), len(calls)] == ["sum", 5]


@pytest.mark.parametrize(("first", "second", "kind"), [("out", "out", "store"), ("out", "out.bin", "megatron")])
def test_a_second_writer_is_refused_and_the_first_one_finishes(llama, cli, tmp_path, monkeypatch, first, second, kind):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"text": "a red kite"}, {"text": "the hills"}])
    command, write, results = (
        ("preprocess", "--model", llama, "--data", rows, "--format", kind),
        preprocess.write_store,
        [],
    )

    def interrupted(*arguments):
        monkeypatch.setattr(preprocess, "write_store", write)
        results.append(cli(*command, "--output", tmp_path / second))
        return write(*arguments)

    monkeypatch.setattr(preprocess, "write_store", interrupted)
    assert cli(*command, "--output", tmp_path / first)[0] == 0
    assert results[0][0] == 1 and "another process is writing" in results[0][2]
    assert harness.epoch(llama, tmp_path / first, max_length=8) == harness.epoch(llama, rows, max_length=8)
    assert list(tmp_path.glob(".*")) == []
