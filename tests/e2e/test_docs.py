"""The docs name only what exists, and their commands run."""

import re
import runpy
import shlex
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import harness
import tiny
import tiny_media
from skylift.cli.flags import Parser
from skylift.config.values import FIELDS, build
from skylift.dispatch import checked

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_reference_pages_are_current():
    for name, page in runpy.run_path(str(ROOT / "scripts" / "reference.py"))["PAGES"].items():
        assert (ROOT / "docs" / name).read_text() == page(), "run `make docs`"


def test_every_train_command_in_the_docs_is_valid():
    text = "\n".join(page.read_text() for page in PAGES).replace("\\\n", " ")
    commands = re.findall(r"^skylift train (--.*)", text, re.MULTILINE)
    assert len(commands) > 5
    for command in commands:
        given, _ = Parser("train", "", FIELDS).read_flags(shlex.split(command))
        checked(build(({"model": "the parent's"} if "fork" in given else {}) | given))


def test_links_between_pages_lead_somewhere():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\(([\w/.-]+)(?:#[\w-]+)?\)", page.read_text())]
    assert links
    assert [link for page, link in links if not (page.parent / link).exists()] == []


# These need several devices, a server, a published data set, a long run or a Megatron job. Each has its own tests.
NOT_RUN = re.compile(
    r"--nproc|vllm|offload|--eval-tasks|qwen3-hf|job\.yaml|plan\.yaml --|--method diffusion|drawn"
    r"|--rl\.(tools|env|agent)|--fork"
)
RUN = ("train", "inspect", "preprocess", "generate", "plan", "report", "compare")


def commands(page):
    found = re.findall(r"^skylift (.*)", page.read_text().replace("\\\n", " "), re.MULTILINE)
    return [shlex.split(x, comments=True) for x in dict.fromkeys(found) if x.startswith(RUN) and not NOT_RUN.search(x)]


def tiny_model(name, words, family, folder):
    if "VLM" in name:
        return tiny_media.save(folder / "seeing", "idefics3")
    if "--quant.aware" in words:
        pytest.importorskip("torchao")
    return family({"zai-org/GLM-5": "glm5", "zai-org/GLM-4.5-Air": "glm4_moe"}.get(name, "llama"))


WITH_COMMANDS = [page for page in PAGES if commands(page) and page.name != "walkthrough.md"]  # That has its own test.


@pytest.mark.parametrize("page", WITH_COMMANDS, ids=lambda page: page.name)
def test_the_commands_in_the_docs_run(page, family, cli, tmp_path, monkeypatch):
    """In order, on tiny models and a few made-up rows, and for as few steps as they allow."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / "corpus").mkdir()
    (tmp_path / "web.txt").write_text("a red kite " * 500)
    with pa.output_stream("corpus/a.jsonl.zst") as file:
        file.write(b'{"text": "over nine quiet hills"}\n' * 9)
    for name in ("chats", "held-out", "long", "gsm8k", "questions"):
        tiny.write_rows(tmp_path / f"{name}.jsonl", tiny.chat_rows(3))
    tiny.write_rows(tmp_path / "pairs.jsonl", tiny.pair_rows(2))
    row = {"question": ["what"], "answer": ["kite"], "image": [tiny_media.encoded(tiny_media.picture(0))]}
    pq.write_table(pa.table(row), "questions.parquet")
    for number, words in enumerate(commands(page)):
        if "--model" in words and not Path(words[at := words.index("--model") + 1]).exists():
            words[at] = tiny_model(words[at], words, family, tmp_path)
        if "--distill.teacher" in words:
            words[words.index("--distill.teacher") + 1] = family("llama")
        if "--output" in words and Path(words[at := words.index("--output") + 1]).exists():
            words[at] += f"-{number}"
        if words[0] == "train":
            words += ["--batch-size", 2] + ["--steps", 5 if "--profile" in words else 1] * ("--record" not in words)
            words += ["--max-length", 64] * ("pretrain" in words or "web.txt" in words)
        words += ["--rl.max-new-tokens", 4] * ("grpo" in words or words[0] == "generate")
        if words[0] == "report":
            words = [word if word != "other-run" else "out" for word in words]
        status, _, error = cli(*words)
        assert status == 0, (words, error)


def test_the_python_in_the_guide_runs(llama, tmp_path, monkeypatch):
    """Its blocks in order, in one namespace, on a tiny model and for two steps."""
    monkeypatch.chdir(tmp_path)
    names = {
        "model": str(llama),
        "teacher_model": str(llama),
        "rows": tiny.chat_rows(8),
        "pair_rows": tiny.pair_rows(2),
    }
    for block in re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "python.md").read_text(), re.DOTALL):
        exec(block.replace("steps(100)", "steps(2)"), names)
    assert [line["step"] for line in harness.metrics("out")] == [1, 2] and names["trainer"].version > 2
