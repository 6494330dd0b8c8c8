"""The command line: options, messages, and the run folder."""

import json
import os
import pickle
import pty
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch
import yaml
from filelock import FileLock
from safetensors.torch import load_file

import harness
import skylift
import tiny
from harness import column
from skylift.engine.engine import Engine
from skylift.files import checksum

SKYLIFT = [sys.executable, "-m", "skylift"]


@pytest.fixture
def command(llama, chats, tmp_path):
    return ["train", "--model", llama, "--data", chats, "--output", tmp_path / "out", "--batch-size", 4]


def assert_refused(result, *words):
    status, _, errors = result
    (message,) = [line for line in errors.splitlines() if line.startswith("skylift: error: ")]
    assert status == 1 and errors.rstrip().endswith(message) and "Traceback" not in errors
    assert all(word in message for word in words), message


def snapshot(folder):
    return {path: checksum(path) for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def weights(output):
    return load_file(output / "model" / "model.safetensors")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--data missing.json", ["missing.json", "does not exist"]),
        ("--learning-rate 1", ["unknown option --learning-rate"]),
        ("--optim.warmpu 1", ["Did you mean --optim.warmup"]),
        ("--model nobody/nothing", ["nobody/nothing", "Check the name"]),
        ("--model ./nowhere", ["./nowhere does not exist"]),
        ("--steps many", ["--steps", "whole number"]),
        ("--lr nan", ["--lr", "finite"]),
        ("--batch-size 0", ["at least 1"]),
        ("--steps 2 --epochs 1", ["Give one"]),
        ("--method dpo", ["holds chats", "--method sft"]),
        ("--max-length 4", ["--max-length 4"]),
        ("--model-config depth=3", ["no field 'depth'"]),
        ("--model-config hidden_size=64", ["shape", "random weights"]),
        ("--model-config attention_dropout=0.1", ["--dropout true"]),
        ("--lora.rank 2 --lora.targets nothing", ["'nothing'", "q_proj"]),
        ("--lora.alpha 4", ["no effect", "--lora.rank"]),
        ("--dpo.beta 0.3", ["no effect", "--method dpo"]),
        ("--moe.aux-weight 0.1", ["no effect"]),
        ("--eval-every 5", ["no effect", "--eval-data"]),
        ("--dropout true", ["no effect"]),
        ("--data.documents line", ["no effect"]),
        ("--data.weights 1 2", ["2 numbers for 1 sources"]),
        ("--device cuda", ["no such device"]),
        ("absent.yaml", ["absent.yaml"]),
    ],
)
def test_a_slip_ends_in_one_message_and_leaves_the_output_free(cli, command, flags, words):
    assert_refused(cli(*command, *flags.split()), *words)
    assert cli(*command, "--steps", 1)[0] == 0


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda folder: (folder / "config.json").unlink(), ["no config.json"]),
        (lambda folder: (folder / "config.json").write_text("{"), ["config.json cannot be read"]),
        (lambda folder: (folder / "config.json").write_text('{"model_type": "mine"}'), ["never runs"]),
        (lambda folder: [file.unlink() for file in folder.glob("tokenizer*")], ["tokenizer"]),
        (lambda folder: os.truncate(folder / "model.safetensors", 5000), ["model.safetensors cannot be read"]),
        (lambda folder: (folder / "model.safetensors").unlink(), ["no weights", "--method pretrain"]),
        (lambda folder: (folder / "model.safetensors").rename(folder / "model-1.safetensors"), ["nor its index"]),
    ],
)
def test_a_broken_model_folder_ends_in_one_message(cli, command, llama, tmp_path, damage, words):
    damage(shutil.copytree(llama, tmp_path / "model"))
    assert_refused(cli(*command, "--model", tmp_path / "model"), *words)


@pytest.mark.parametrize("lr", [1e30, 50])
def test_a_diverged_run_stops_and_exports_nothing(cli, command, tmp_path, lr):
    assert_refused(cli(*command, "--lr", lr, "--steps", 50), "diverged", "--lr")
    assert len(harness.metrics(tmp_path / "out")) < 10
    assert not (tmp_path / "out" / "model").exists()


def test_the_patience_with_bad_steps_can_be_set(cli, command, tmp_path):
    assert_refused(cli(*command, "--lr", 1e30, "--steps", 50, "--optim.max-bad-steps", 12), "diverged")
    assert len(harness.metrics(tmp_path / "out")) == 1 + 12


def test_a_single_bad_step_is_skipped_and_counted(cli, command, tmp_path, monkeypatch):
    calls, accumulate = [], Engine.accumulate

    def spoil_the_second(engine, *arguments):
        calls.append(accumulate(engine, *arguments))
        engine.decoder.model.lm_head.weight.grad[0, 0] += torch.nan if len(calls) == 2 else 0
        return calls[-1]

    monkeypatch.setattr(Engine, "accumulate", spoil_the_second)
    assert cli(*command, "--steps", 4)[0] == 0
    lines = harness.metrics(tmp_path / "out")
    assert [(line["grad_norm"] is None, line.get("skipped_steps")) for line in lines] == [
        (0, None),
        (1, 1),
        (0, 1),
        (0, 1),
    ]


def test_a_model_too_large_is_refused_before_it_is_built(cli, tmp_path):
    tiny.config("llama", hidden_size=2**16, intermediate_size=2**20).save_pretrained(tmp_path / "huge")
    tiny.tokenizer().save_pretrained(tmp_path / "huge")
    (tmp_path / "text.txt").write_text("some text")
    options = "--model", tmp_path / "huge", "--data", tmp_path / "text.txt", "--output", tmp_path / "out"
    assert_refused(cli("train", "--method", "pretrain", *options), "out of memory", "GiB free")


def test_a_failed_allocation_ends_in_one_message(cli, command, monkeypatch):
    monkeypatch.setattr(Engine, "accumulate", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    assert_refused(cli(*command), "out of memory", "--micro-tokens")


def test_an_existing_run_is_never_overwritten(cli, command, chats, tmp_path):
    output = tmp_path / "out"
    assert cli(*command, "--steps", 3)[0] == 0
    before = snapshot(output)
    assert cli(*command, "--steps", 3, "--micro-tokens", 50)[0] == 0
    assert_refused(cli(*command, "--steps", 3, "--lr", 0.5), "--lr is 2e-05 there and 0.5 here")
    assert_refused(cli(*command, "--steps", 2), "--steps is 3 there and 2 here")
    with FileLock(output / ".lock"):
        assert_refused(cli(*command, "--steps", 9), "another run is writing")
    tiny.write_rows(chats, tiny.chat_rows(24, seed=9))
    assert_refused(cli(*command, "--steps", 9), "the data has changed")
    assert snapshot(output) == before
    tiny.write_rows(chats, tiny.chat_rows(24))
    shutil.rmtree(output / "checkpoints")
    assert_refused(cli(*command, "--steps", 9), "no checkpoint")
    (tmp_path / "mine" / "model").mkdir(parents=True)
    assert_refused(cli(*command, "--output", tmp_path / "mine"), "already has a model")


@pytest.mark.parametrize(
    ("name", "options"),
    [("gpt2", {"dropout": True}), ("glm5", {"optim__name": "muon"}), ("qwen3_moe", {"lora__rank": 2})],
)
def test_a_resumed_run_equals_an_unbroken_one(family, name, options, chats, tmp_path):
    options = {"lr": 1e-2, "optim__schedule": "constant", "shuffle": True, **options}
    whole = harness.train(family(name), chats, tmp_path / "whole", steps=9, **options)
    harness.train(family(name), chats, tmp_path / "parts", steps=4, **options)
    parts = harness.train(family(name), chats, tmp_path / "parts", steps=9, **options)
    assert column(parts, "loss") == column(whole, "loss")
    first, second = (next((tmp_path / run / "model").glob("*.safetensors")) for run in ("whole", "parts"))
    assert checksum(first) == checksum(second)


def test_more_epochs_go_on_from_a_short_last_step_and_take_every_sample(llama, chats, tmp_path):
    harness.train(llama, chats, tmp_path / "out", epochs=1, batch_size=7)
    lines = harness.train(llama, chats, tmp_path / "out", epochs=2, batch_size=7)
    assert sum(column(lines, "tokens")) == 2 * sum(len(sample[0][0]) for sample in harness.epoch(llama, chats))


def test_a_damaged_checkpoint_falls_back_to_the_one_before(cli, command, tmp_path):
    command += ["--optim.schedule", "constant", "--checkpoint.every", 2, "--lr", 0.01]
    cli(*command, "--steps", 8, "--output", tmp_path / "whole")
    cli(*command, "--steps", 6)
    older, newer = sorted((tmp_path / "out" / "checkpoints").iterdir())
    with next(newer.glob("*.distcp")).open("r+b") as file:
        file.write(b"damage")
    assert "damaged checkpoint" in cli(*command, "--steps", 8)[2]
    assert older.name == "step-00000004"
    assert column(harness.metrics(tmp_path / "out"), "step") == list(range(1, 9))
    torch.testing.assert_close(weights(tmp_path / "out"), weights(tmp_path / "whole"), rtol=0, atol=0)


def test_a_checkpoints_index_cannot_run_code(cli, command, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    cli(*command, "--steps", 1)
    (folder,) = (tmp_path / "out" / "checkpoints").iterdir()
    (folder / ".metadata").write_bytes(pickle.dumps(Payload()))
    manifest = json.loads((folder / "checkpoint.json").read_text())
    manifest["files"][".metadata"] = checksum(folder / ".metadata")
    (folder / "checkpoint.json").write_text(json.dumps(manifest))
    assert_refused(cli(*command, "--steps", 2), "not written by Skylift")
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_a_terminal_gets_a_bar_and_sigterm_saves(command, tmp_path):
    screen, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    process = subprocess.Popen([*SKYLIFT, *map(str, command), "--steps", "100000"], stderr=terminal, env=environment)
    os.close(terminal)
    shown, deadline = b"", time.monotonic() + 120
    try:
        while b"left" not in shown and time.monotonic() < deadline:
            shown += os.read(screen, 4096)
        process.send_signal(signal.SIGTERM)
        while b"resumes" not in shown and time.monotonic() < deadline:
            shown += os.read(screen, 4096)
        assert process.wait(60) == 128 + signal.SIGTERM
    finally:
        process.kill()
        os.close(screen)
    assert all(word.encode() in shown for word in ("━", "loss", "tokens/s"))
    step = len(harness.metrics(tmp_path / "out"))
    assert (tmp_path / "out" / "checkpoints" / f"step-{step:08}").is_dir()


def test_flags_yaml_python_and_the_saved_config_give_one_run(cli, llama, chats, tmp_path):
    text = f"model: {llama}\ndata: [{chats}]\nepochs: 9\nlr: 1e-2\noptim: {{weight-decay: 0.1, warmup: 7}}\n"
    (tmp_path / "run.yaml").write_text(text)
    cli("train", tmp_path / "run.yaml", "--output", tmp_path / "a", "--steps", 3, "--optim.warmup=2")
    cli("train", tmp_path / "a" / "config.yaml", "--output", tmp_path / "b")
    optim = skylift.OptimConfig(weight_decay=0.1, warmup=2)
    model = skylift.train(skylift.Config(model=llama, data=chats, output=tmp_path / "c", steps=3, lr=0.01, optim=optim))
    assert model == tmp_path / "c" / "model"
    assert column(harness.metrics(tmp_path / "a"), "lr") == [0.005, 0.01, 0.01]
    for other in "bc":
        torch.testing.assert_close(weights(tmp_path / other), weights(tmp_path / "a"), rtol=0, atol=0)
    saved = yaml.safe_load((tmp_path / "a" / "config.yaml").read_text())
    assert saved["precision"] in ("fp32", "bf16") and saved["max_length"] == 2048 and saved["micro_tokens"] > 0


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("steps: 3\noptim:\n  clipp: 1\n", ["line 3", "--optim.clip"]),
        ("steps: 3\nlr: fast\n", ["line 2", "a number"]),
        ("steps: 3\nlr: 1\nsteps: 4\n", ["line 3", "also set on line 1"]),
        ("steps: [3\n", ["line 2", "not valid YAML"]),
        ("steps: !!python/name:os.getcwd\n", ["line 1", "not valid YAML"]),
    ],
)
def test_a_bad_config_names_its_line(cli, tmp_path, text, words):
    (tmp_path / "run.yaml").write_text(text)
    assert_refused(cli("train", tmp_path / "run.yaml"), "run.yaml", *words)


@pytest.mark.slow
def test_inspect_survives_an_ascii_locale(llama, tmp_path):
    data = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "你好", "completion": "A"}])
    command = [*SKYLIFT, "inspect", "--model", llama, "--data", data]
    result = subprocess.run(command, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert result.returncode == 0 and b"\\u4f60\\u597d" in result.stdout


@pytest.mark.parametrize("arguments", [[], ["train"], ["inspect"], ["preprocess"], ["plan"], ["doctor"]])
def test_help_does_not_wait_for_torch(arguments):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", *SKYLIFT[1:], *arguments, "--help"], capture_output=True
    )
    assert result.returncode == 0 and b"usage: skylift" in result.stdout
    assert b"torch" not in result.stderr and b"numpy" not in result.stderr
