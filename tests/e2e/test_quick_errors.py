"""A wrong path or option is reported before torch is imported, and no other library writes to our output."""

import json
import os
import pty
import shlex
import subprocess
import sys
from contextlib import suppress

import pytest

import harness
import tiny
from skylift.cli.main import COMMANDS

TRAIN = "train --model {model} --data chats.jsonl --output out"
SLIPS = {
    f"{TRAIN} --data missing.jsonl": "the data missing.jsonl does not exist",
    f"{TRAIN} --data 'none/*.jsonl'": "does not exist",
    f"{TRAIN} --data notes.docx": "ending .docx are not read",
    f"{TRAIN} --data empty": "holds no data files",
    f"{TRAIN} --eval-data missing.jsonl": "does not exist",
    f"{TRAIN} --eval-tasks mmlu=missing": "does not exist",
    f"{TRAIN} --model ./nowhere": "./nowhere does not exist",
    f"{TRAIN} --model nobody/nothing": "Check the name",
    f"{TRAIN} --model empty": "no config.json",
    f"{TRAIN} --model run": "Give run/model",
    f"{TRAIN} --output chats.jsonl/out": "cannot be written",
    f"{TRAIN} --data.chat-template missing.jinja": "missing.jinja does not exist",
    f"{TRAIN} --device tpu": "--device must be one of",
    f"{TRAIN} --parallel.tp 2 --parallel.pp 2": "Add --nproc 4",
    f"{TRAIN} --lora.alpha 4": "needs --lora.rank",
    f"{TRAIN} --stpes 4": "Did you mean --steps",
    f"{TRAIN} --method grpo --rl.reward model:./nowhere": "./nowhere does not exist",
    f"{TRAIN} --method ppo --rl.reward exact --rl.critic ./nowhere": "./nowhere does not exist",
    f"{TRAIN} --method grpo --rl.replay nowhere": "no folder nowhere",
    f"{TRAIN} --method distill --distill.teacher ./nowhere": "./nowhere does not exist",
    f"{TRAIN} --fork nowhere": "neither a run's folder",
    f"{TRAIN} --method diffusion --data missing": "does not exist",
    "sweep sweep.yaml --model {model} --data missing.jsonl --output out": "does not exist",
    "inspect --model {model} --data missing.jsonl": "does not exist",
    "preprocess --model ./nowhere --data chats.jsonl": "does not exist",
    "preprocess --model {model} --data chats.jsonl --output run": "already exists",
    "generate --model {model} --data missing.jsonl": "does not exist",
    "chat --model ./nowhere": "does not exist",
    "serve --model ./nowhere": "does not exist",
    "serve --model {model} --port 70000": "at most",
    "verify --model ./nowhere --server http://127.0.0.1:8080/v1": "does not exist",
    "verify --model {model} --server 127.0.0.1:8080": "takes an address",
    "eval --model {model} --data missing.jsonl": "does not exist",
    "eval --model {model} --task mmlu --data chats.jsonl --output chats.jsonl/x": "cannot be written",
    "convert --model ./nowhere --output new": "does not exist",
    "convert --model {model} --output new --keep-adapter": "is for a Skylift checkpoint",
    "plan --model ./nowhere": "does not exist",
    "plan --model {model} --output none/plan.yaml": "cannot be written",
    "report nowhere": "is not a run's folder",
    "compare nowhere elsewhere": "is not a run's folder",
    "translate missing.yaml": "missing.yaml",
    "mindspeed translate missing.sh": "missing.sh",
    "mindspeed nothing.py": "does not stand in",
    "mindspeed compare missing.sh missing.log": "missing.sh",
    "cache prune --older-than soon": "must be a number",
    "doctor --device tpu": "invalid choice",
}
IN_ONE_PROCESS = """
import contextlib, io, json, sys
from skylift.cli.main import run
for words in json.load(sys.stdin):
    with contextlib.redirect_stderr(io.StringIO()) as said:
        status = run(words)
    print(json.dumps([status, said.getvalue(), sorted({"torch", "transformers"} & set(sys.modules))]))
"""


def test_every_command_reports_a_slip_before_it_imports_torch(llama, chats, tmp_path):
    assert {command.split()[0] for command in SLIPS} == set(COMMANDS)
    for folder in ("empty", "run"):
        (tmp_path / folder).mkdir()
    for name, text in {"notes.docx": "", "run/run.json": "{}", "sweep.yaml": "grid: {lr: [1, 2]}"}.items():
        (tmp_path / name).write_text(text)
    commands = json.dumps([shlex.split(command.format(model=llama)) for command in SLIPS])
    done = subprocess.run(
        [sys.executable, "-c", IN_ONE_PROCESS], input=commands, cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    for (command, words), line in zip(SLIPS.items(), done.stdout.splitlines(), strict=True):
        status, said, imported = json.loads(line)
        assert (status, imported) == (1, []) and words in said, (command, said)
    assert not (tmp_path / "out").exists()


NOISY = """
import warnings, torch, transformers, tqdm

def noise(run, metrics):
    warnings.warn_explicit("a library's warning", FutureWarning, torch.__file__, 1, "torch.nn.functional")
    transformers.logging.get_logger("transformers.modeling_utils").warning("a library's log line")
    list(tqdm.tqdm(range(3), desc="a library's bar"))
    warnings.warn("the user's own warning")
"""


@pytest.mark.slow
def test_only_skylift_and_the_users_code_write_to_a_terminal(llama, tmp_path):
    tiny.write_rows(tmp_path / "chats.jsonl", tiny.chat_rows(4))
    (tmp_path / "noisy.py").write_text(NOISY)
    words = [*TRAIN.format(model=llama).split(), "--lora.rank", "2", "--callbacks", "noisy.py:noise"]
    shown = on_a_terminal([sys.executable, "-m", "skylift", *words], tmp_path)
    assert "the user's own warning" in shown and len(harness.metrics(tmp_path / "out")) == 1
    assert not any(text in shown for text in ("a library's", "Loading weights", "it/s", "torchao")), shown


def on_a_terminal(command, folder):
    """All that the command shows on a terminal, without the variables by which the tests silence the libraries."""
    environment = {name: x for name, x in os.environ.items() if not name.endswith(("PROGRESS_BARS", "VERBOSITY"))}
    screen, terminal = pty.openpty()
    with (
        subprocess.Popen(command, cwd=folder, stdout=terminal, stderr=terminal, env=environment),
        os.fdopen(screen, "rb", 0) as file,
    ):
        os.close(terminal)
        shown = b""
        with suppress(OSError):  # Linux says so when the terminal is closed.
            while block := file.read(4096):
                shown += block
    return shown.decode()
