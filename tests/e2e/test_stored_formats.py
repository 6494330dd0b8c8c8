"""Everything that release a053660 stored still opens, and goes on as that release went on.

The fixtures and the expected values are that release's own output: see tests/stored/a053660/write_fixtures.py.
"""

import json
import os
import shutil
import tarfile
import time
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import harness
import plain
import tiny

STORED = Path(__file__).parents[1] / "stored" / "a053660"
EXPECTED = json.loads((STORED / "expected.json").read_text())


def unpacked(name, root):
    """The fixtures in an archive, as if the release had written them in `root`."""
    with tarfile.open(STORED / name) as archive:
        archive.extractall(root, filter="data")
    for file in root.rglob("*"):
        if file.suffix in (".json", ".jsonl", ".yaml") and EXPECTED["root"] in (text := file.read_text()):
            file.write_text(text.replace(EXPECTED["root"], str(root)))
    return root


@pytest.fixture
def root(tmp_path):
    root = unpacked("fixtures.tar.xz", tmp_path / "stored")
    relocate_media(root / "stores" / "media", root)
    return root


def relocate_media(store, root):
    """The paths in a store's media.dat change in length, and so do the offsets and the size that describe it."""
    media, ends = (store / "media.dat").read_bytes(), np.fromfile(store / "media_ends.dat", "<i8")
    records = [media[start:end].replace(EXPECTED["root"].encode(), bytes(root)) for start, end in pairwise(ends)]
    size = (store / "media.dat").write_bytes(b"".join(records))
    np.cumsum([0, *map(len, records)]).astype("<i8").tofile(store / "media_ends.dat")
    manifest = json.loads((store / "store.json").read_text())
    manifest["bytes"]["media"] = size
    (store / "store.json").write_text(json.dumps(manifest))


@pytest.fixture
def succeed(cli, root):
    """Run a command of expected.json, with further arguments, and return all that it printed."""

    def call(command, *arguments):
        status, printed, said = cli(*(word.format(root=root) for word in command.split()), *arguments)
        assert status == 0, said
        return printed + said

    return call


def assert_close(ours, theirs, where=""):
    """Nested JSON values have the same keys, and numbers that agree to 1e-4. Timings may differ."""
    if isinstance(theirs, dict):
        assert ours.keys() == theirs.keys(), where
        for key in (key for key in theirs if not key.endswith("seconds")):
            assert_close(ours[key], theirs[key], f"{where}/{key}")
    elif isinstance(theirs, list):
        assert len(ours) == len(theirs), where
        for index, pair in enumerate(zip(ours, theirs, strict=True)):
            assert_close(*pair, f"{where}/{index}")
    else:
        assert ours == (pytest.approx(theirs, rel=1e-4, abs=2e-5) if isinstance(theirs, float) else theirs), where


def json_lines(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def modification_times(folder):
    return {file: file.stat().st_mtime_ns for file in folder.rglob("*") if file.is_file()}


def assert_resumes(succeed, root, name, command):
    output, expected = root / "runs" / name, EXPECTED["stopped"][name]
    before = harness.metrics(output)
    assert "Resuming after step 2" in succeed(command)
    assert harness.metrics(output)[:2] == before
    added_since = {"eval_token_accuracy"}
    later = [{key: x for key, x in line.items() if key not in added_since} for line in harness.metrics(output)[2:]]
    assert_close(later, expected["metrics"])
    ours, theirs = load_file(output / expected["weights"]), load_file(root / "exports" / f"{name}.safetensors")
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", EXPECTED["stopped"])
def test_a_stopped_run_resumes_with_the_same_command(succeed, root, name):
    """DPO's reference log-probs and diffusion's latents are read from their caches, and not computed again."""
    latents, reference = modification_times(root / "cache"), (root / "runs/dpo/reference.dat").stat()
    assert_resumes(succeed, root, name, EXPECTED["stopped"][name]["command"])
    assert latents and modification_times(root / "cache") == latents
    assert (root / "runs/dpo/reference.dat").stat().st_mtime_ns == reference.st_mtime_ns


@pytest.mark.parametrize("name", harness.mostly_slow(EXPECTED["stopped"], ["sft"]))
def test_a_stopped_run_resumes_from_its_config_file(succeed, root, name):
    assert_resumes(succeed, root, name, f"train {{root}}/runs/{name}/config.yaml --nproc 1")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["two-ranks", "ppo"])
def test_a_stopped_run_resumes_on_two_ranks(succeed, root, name):
    succeed(EXPECTED["stopped"][name]["command"], "--nproc", 2)
    for ours, theirs in zip(
        harness.metrics(root / "runs" / name)[2:], EXPECTED["stopped"][name]["metrics"], strict=True
    ):
        assert_close(ours, theirs | {"computed_tokens": ours["computed_tokens"]})  # Ranks share fewer prefixes.


def test_a_stopped_run_refuses_other_options(cli, root):
    status, _, said = cli("train", root / "runs/sft/config.yaml", "--seed", 1)
    assert status == 1 and "--seed is 0 there and 1 here" in said


@pytest.mark.parametrize("name", EXPECTED["finished"])
def test_a_finished_run_says_so(succeed, root, name):
    output = root / "finished" / name
    before = harness.metrics(output), modification_times(output / "model")
    assert "already finished" in succeed(EXPECTED["finished"][name])
    assert (harness.metrics(output), modification_times(output / "model")) == before


def test_a_finished_run_goes_on_with_more_steps(succeed, root):
    assert "Resuming after step 4" in succeed(EXPECTED["finished"]["sft"], "--steps", 5)
    assert harness.column(harness.metrics(root / "finished/sft"), "step") == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("name", EXPECTED["new"])
def test_a_new_run_starts_from_a_store_an_adapter_rollouts_or_a_converted_checkpoint(succeed, root, name):
    for file in (root / "data").glob("*.jsonl") if name.endswith("store") else ():
        file.unlink()
    succeed(EXPECTED["new"][name]["command"], "--output", root / "new")
    assert_close(harness.metrics(root / "new"), EXPECTED["new"][name]["metrics"])


def test_the_stores_are_of_both_versions(root):
    versions = {file.parent.name: json.loads(file.read_text())["version"] for file in root.glob("stores/*/store.json")}
    assert versions == {"chats": 1, "documents": 1, "prompts": 1, "media": 2}


def test_rollouts_are_written_as_they_were(succeed, root):
    succeed(EXPECTED["stopped"]["grpo"]["command"])
    ours, theirs = (json_lines(root / x / "grpo/rollouts/step-00000004.jsonl") for x in ("runs", "finished"))
    assert (ours[0].pop("version"), theirs[0].pop("version")) == (2, 1)  # which only adds keys
    assert_close([{key: x[key] for key in y} for x, y in zip(ours, theirs, strict=True)], theirs)


@pytest.mark.parametrize("name", ["sft", "lora", "two-ranks"])
def test_a_checkpoint_converts(succeed, root, name):
    succeed("convert", "--model", root / "runs" / name, "--output", root / "new")
    ours, theirs = (load_file(root / x / "model.safetensors") for x in ("new", f"exports/{name}-step-2"))
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("name", EXPECTED["evals"])
def test_evaluation_results_are_written_as_they_were_and_never_overwritten(cli, succeed, root, name):
    command, old, new = EXPECTED["evals"][name], root / "evals" / name, root / "new"
    succeed(command, "--output", new)
    assert_close(*(json.loads((folder / "results.json").read_text()) for folder in (new, old)))
    assert_close(json_lines(new / "answers.jsonl"), json_lines(old / "answers.jsonl"))
    assert "already holds results" in cli(*command.format(root=root).split(), "--output", old)[2]


def test_a_diffusion_adapter_finds_its_pipeline_and_sizes_in_its_note(succeed, root):
    succeed(EXPECTED["drawing"], "--output", root / "new")
    ours, theirs = (
        np.array([Image.open(file) for file in sorted((root / folder).glob("*.png"))], dtype=int)
        for folder in ("new", "drawn")
    )
    assert ours.shape == theirs.shape == (6, 8, 8, 3) and np.abs(ours - theirs).max() <= 1


def test_report_reads_metrics_usage_and_rollouts(succeed, root):
    succeed("report", root / "finished/sft", root / "finished/grpo", "--output", root / "report.html")
    page = (root / "report.html").read_text()
    for text in ("Validation loss", "Reward", "Peak memory", "MFU", "Completions of", "kite"):
        assert text in page
    assert f"step 4: {harness.metrics(root / 'finished/sft')[3]['loss']:.4g}" in page


def test_compare_finds_that_old_and_new_module_records_agree(succeed, root):
    succeed(EXPECTED["finished"]["sft"], "--output", root / "new")
    assert "They agree on 4 recorded steps" in succeed("compare", root / "finished/sft", root / "new")
    ours, theirs = (json_lines(root / folder / "usage.jsonl") for folder in ("new", "finished/sft"))
    assert [line.keys() for line in ours] == [line.keys() for line in theirs]
    ours, theirs = (json.loads((root / x / "modules/step-00000001.json").read_text()) for x in ("new", "finished/sft"))
    assert [list(ours[way]) for way in ("forward", "backward")] == [
        list(theirs[way]) for way in ("forward", "backward")
    ]


def test_a_flipped_bit_in_a_store_is_found_by_its_samples_hash(cli, root):
    command = "inspect", "--model", root / "models/text", "--data", root / "stores/chats"
    for name in ("tokens", "mask", "sequence_ends", "sample_ends", "first_marked"):
        whole = (file := root / "stores" / "chats" / f"{name}.dat").read_bytes()
        file.write_bytes(whole[:16] + bytes([whole[16] ^ 1]) + whole[17:])
        status, _, said = cli(*command)
        assert status == 1 and "stores/chats is damaged" in said, name
        file.write_bytes(whole)


@pytest.fixture
def misread(tmp_path, monkeypatch):
    """Runs on texts to which that release gave two BOS tokens: see tests/stored/a053660/write_corrected.py."""
    monkeypatch.setenv("SKYLIFT_CACHE", str(tmp_path / "cache"))
    return unpacked("corrected.tar.xz", tmp_path)


def edit(file, old, new, when=None):
    text = file.read_text()
    assert old in text
    file.write_text(text.replace(old, new))
    os.utime(file, (when, when) if when is not None else (time.time() + 1,) * 2)


@pytest.mark.parametrize("has_cache", [True, False])
def test_a_run_goes_on_from_its_position_with_corrected_tokens(cli, misread, has_cache):
    if has_cache:  # which shows that the file is the same, even though it looks newer
        edit(misread / "texts.jsonl", "kite", "kite")
    else:
        shutil.rmtree(misread / "cache")
    assert cli("convert", "--model", misread / "stopped", "--output", misread / "step-2")[0] == 0
    status, _, said = cli("train", misread / "stopped/config.yaml")
    assert status == 0 and "warning: the data now gives other tokens" in said and "Resuming after step 2" in said

    begin, end = 259, tiny.END_OF_TEXT
    stream = [id for n in range(20) for id in (begin, *tiny.tokenizer().encode(f"kite {n:02}"), end)]
    windows = torch.tensor(stream[60:90]).view(3, 10)
    pieces = [x for window in windows for x in window.tensor_split((window == begin).nonzero()[:, 0]) if len(x) > 1]
    model = plain.load(misread / "step-2")
    total = sum(model(x[None], labels=x[None]).loss.item() * (len(x) - 1) for x in pieces)
    lines = harness.metrics(misread / "stopped")
    assert lines[2]["loss"] == pytest.approx(total / sum(len(x) - 1 for x in pieces), rel=1e-5) and len(lines) == 6
    said = cli("train", misread / "stopped/config.yaml")[2]
    assert "already finished" in said and "other tokens" not in said


def test_a_finished_run_stays_finished_under_a_corrected_reading_and_gets_its_weights_back(cli, misread):
    assert "already finished" in cli("train", misread / "finished/config.yaml")[2]
    whole = harness.weights(misread / "finished")
    (misread / "finished/model/model.safetensors").unlink()
    assert "model.safetensors is missing" in cli("train", misread / "finished/config.yaml")[2]
    torch.testing.assert_close(harness.weights(misread / "finished"), whole, rtol=0, atol=0)


@pytest.mark.parametrize("evidence", ["time", "cache"])
def test_a_run_whose_files_have_changed_is_still_refused(cli, misread, evidence):
    if evidence == "time":
        shutil.rmtree(misread / "cache")
    os.utime(misread / "stopped/run.json", (100, 100))
    edit(misread / "texts.jsonl", "kite 07", "bite 07", when=200 if evidence == "time" else 0)
    status, _, said = cli("train", misread / "stopped/config.yaml")
    assert status == 1 and "the data has changed" in said


@pytest.mark.parametrize(
    ("file", "old", "new", "status", "message"),
    [
        ("model/config.json", '"num_hidden_layers": 2', '"num_hidden_layers": 1', 1, "the model has changed since"),
        ("stopped/run.json", '"contents"', '"content"', 1, "run.json is damaged"),
        ("stopped/checkpoints/*/checkpoint.json", "position", "positiom", 1, "checkpoint.json is missing, damaged"),
        ("stopped/checkpoints/*/checkpoint.json", '"position": 6', '"position": 4', 0, "4 samples in 2 steps of 3"),
    ],
)
def test_changes_are_noticed_without_checksums(cli, misread, file, old, new, status, message):
    edit(next(misread.glob(file)), old, new)
    result = cli("train", misread / "stopped/config.yaml")
    assert result[0] == status and message in result[2]
