"""docs/walkthrough.md as it is written, on SmolLM2, with llama.cpp's real converter and server.

Skylift's commands run in this process, to save their imports. Only the server's port is changed, to a free one.
"""

import os
import re
import shlex
import socket
import subprocess
import sys
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import pytest
from huggingface_hub import ModelCard

import harness
import tiny

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs" / "walkthrough.md").read_text()
LLAMA_CPP = Path(os.environ.get("SKYLIFT_LLAMA_CPP") or Path(sys.prefix, "llama.cpp"))  # `make test-slow` installs it
SERVER = LLAMA_CPP / "server" / "bin" / "llama-server"


def commands():
    blocks = re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)
    return [shlex.split(line) for block in blocks for line in block.replace("\\\n", " ").splitlines()]


@contextmanager
def llama_server(words, *flags):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = str(free.getsockname()[1])
    command = [SERVER, *(word.replace("8080", port) for word in words[1:-1]), *flags]
    environment = os.environ | {"LLAMA_ARG_THREADS": "1"}
    with Path("server.log").open("w") as log, subprocess.Popen(command, stdout=log, stderr=log, env=environment) as x:

        def is_up():
            assert x.poll() is None, Path("server.log").read_text()[-2000:]
            try:
                return urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=10).status == 200
            except OSError:
                return False

        try:
            harness.wait_until(is_up, 180)
            yield port
        finally:
            x.kill()


@pytest.mark.slow
def test_the_walk_ends_in_a_server_that_passes_and_each_planted_fault_is_named(smollm, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(ROOT / "examples")
    *own, convert, serve, verify = commands()
    assert [words[0] for words in (convert, serve)] == ["python", "llama-server"]
    for program, *words in own:
        status, _, said = cli(*words)
        assert (program, status) == ("skylift", 0) and "warning" not in said, said
    card = ModelCard.load("runs/final/README.md")
    assert card.data.base_model == "HuggingFaceTB/SmolLM2-135M-Instruct" and "| eval_loss |" in card.text

    if not SERVER.exists():
        pytest.skip("the walk ran up to its GGUF. The rest needs llama.cpp: see scripts/install-llama-cpp.sh")
    Path("llama.cpp").symlink_to(LLAMA_CPP / "source")
    done = subprocess.run([sys.executable, *convert[1:]], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]

    def verified(*fault):
        with llama_server(serve, *fault) as port:
            shorter = ["--long-prompt", 1] if fault else []
            status, output, said = cli(*(word.replace("8080", port) for word in verify[1:]), *shorter)
        causes = re.findall(r"^Cause: (.*?)\.", output, re.MULTILINE)
        assert status == bool(causes), said
        return causes, output

    causes, output = verified()
    assert not causes and "skipped  " not in output and output.count("ok       log-probs") == 3, output
    Path("other.jinja").write_text(tiny.CHATML)  # without the default system prompt
    causes, output = verified("--chat-template-file", "other.jinja")
    assert causes == ["chat template"] and "training has 'system\\nYou are a helpful" in output, output
    causes, output = verified("--override-kv", "tokenizer.ggml.eos_token_id=int:30")
    assert causes == ["end token"] and "the server stops at '.' (id 30)" in output, output
    causes, output = verified("--rope-freq-base", "10000")
    assert causes == ["RoPE base"], output
    assert 7_000 < int(re.search(r"a base of about ([\d,]+)", output)[1].replace(",", "")) < 14_000, output


def test_the_walks_python_runs(llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(ROOT / "examples")
    (block,) = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    exec(block.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(llama)), names := {})
    assert (names["adapter"] / "adapter_model.safetensors").is_file()
