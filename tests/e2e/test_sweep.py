"""`skylift sweep`, and the report on several runs."""

import base64
import json
import re

import pytest

import harness
import tiny
import tiny_media
from skylift.errors import Interrupted
from skylift.run import Run


def cells(page, heading):
    table = page.partition(f"<h2>{heading}")[2].partition("</table>")[0]
    rows = [re.findall(r"<t[dh][^>]*>(.*?)</t[dh]>", row, re.DOTALL) for row in table.split("<tr>")[1:]]
    return [[re.sub(r"<b .*</b> ", "", cell) for cell in row] for row in rows]


@pytest.fixture
def sweep(llama, chats, cli, tmp_path):
    def call(grid, *flags):
        shared = f"model: {llama}\ndata: {{files: {chats}, validation: 4}}\noutput: {tmp_path / 'all'}\n"
        shared += "steps: 2\nbatch_size: 4\neval_every: 1\nprecision: fp32\nshuffle: false\n"
        (tmp_path / "sweep.yaml").write_text(f"{shared}grid:\n  {grid}\n")
        return cli("sweep", tmp_path / "sweep.yaml", *flags)

    return call


@pytest.mark.slow
def test_a_sweep_resumes_goes_past_a_failure_and_ranks_its_runs(sweep, llama, chats, tmp_path, monkeypatch):
    grid, enter, seen = "lr: [1e-3, 1e39, 1e-2]\n  optim: {schedule: [constant]}", Run.__enter__, []

    def interrupt_the_second(run):
        seen.append(run)
        if len(seen) == 2:
            raise Interrupted("stopped", 15)
        return enter(run)

    monkeypatch.setattr(Run, "__enter__", interrupt_the_second)
    assert sweep(grid)[0] == 143
    status, output, said = sweep(grid)
    assert status == 1 and said.count("already finished") == 1 and "1 of 3 runs failed: lr=1e+39," in said
    names = [f"lr={lr},optim.schedule=constant" for lr in (0.01, 0.001)]
    options = {"steps": 2, "data__validation": 4, "eval_every": 1, "optim__schedule": "constant"}
    alone = harness.train(llama, chats, tmp_path / "alone", lr=0.01, **options)
    harness.assert_same_run(tmp_path / "all" / names[0], tmp_path / "alone", 0)
    best = min(harness.column(alone, "eval_loss"))
    assert [
        line.split()[0] for line in output.splitlines()[:2]
    ] == names and f"eval_loss {best:.4f} at step 2" in output
    head, first, second, _ = cells((tmp_path / "all" / "report.html").read_text(), "Options that differ")
    assert head == ["run", "best validation", "--lr"]
    assert (first, second[0]) == ([names[0], f"eval_loss {best:.4g} at step 2", "0.01"], names[1])


@pytest.mark.parametrize(
    ("grid", "flags", "words"),
    [
        ("lr: [1, fast]", [], "line 10: --lr must be a number"),
        ("lr: 1", [], "line 10: --lr needs a list"),
        ("rl: [1]", [], "line 10: unknown option"),
        ("lr: [1, 1.0]", [], "lr=1.0 twice"),
        ("output: [a, b]", [], "output cannot be in the grid"),
        ("lr: [1]", ["--lr", 2], "--lr is in the grid"),
        ("lora.rank: [2, 0]", ["--lora.alpha", 4], "in the run lora.rank=0, --lora.alpha has no effect"),
        (f"seed: {list(range(40))}\n  lr: {list(range(40))}", [], "over 1,000 combinations"),
        ("", [], "has no grid"),
    ],
)
def test_a_bad_grid_is_refused_before_any_run(sweep, tmp_path, grid, flags, words):
    status, _, said = sweep(grid, *flags)
    assert status == 1 and words in said and not (tmp_path / "all").exists()


def test_grids_add_up_and_paths_give_distinct_folders(sweep, cli, tmp_path):
    files = [tmp_path / name / "rows.jsonl" for name in "ab"]
    for file in files:
        file.parent.mkdir()
        tiny.write_rows(file, tiny.chat_rows(8))
    status, output, _ = sweep(f"- data: [{files[0]}, {files[1]}]\n  - epochs: [2]", "--dry-run")
    names = [line.removeprefix(f"{tmp_path / 'all'}/") for line in output.splitlines()]
    assert status == 0 and len(set(names)) == 3 and names[2] == "epochs=2.0"
    assert all(re.fullmatch(r"data=rows\.jsonl-\w{6}", name) for name in names[:2])
    assert "a grid is for `skylift sweep`" in cli("train", tmp_path / "sweep.yaml")[2]


def fake_run(folder, lines, options="lr: 1\n"):
    folder.mkdir(parents=True)
    (folder / "config.yaml").write_text(options)
    (folder / "run.json").write_text("{}")
    tiny.write_rows(folder / "metrics.jsonl", [{"step": step} | line for step, line in enumerate(lines, 1)])
    return folder


def test_the_best_validation_goes_by_the_metrics_direction(cli, tmp_path):
    for name, rewards in {"low": [0.1, 0.3, 0.2], "high": [0.5, None, 0.4]}.items():
        fake_run(tmp_path / "runs" / name, [{"eval_reward": x} for x in rewards], f"seed: {len(name)}")
    assert cli("report", tmp_path / "runs")[0] == 0
    assert cells((tmp_path / "runs" / "report.html").read_text(), "Options that differ")[1:] == [
        ["high", "eval_reward 0.5 at step 1", "4"],
        ["low", "eval_reward 0.3 at step 2", "3"],
    ]


def test_the_report_has_sources_answers_and_pictures(cli, tmp_path):
    line = {"eval_loss": 2, "eval_loss/<a>.jsonl": 1, "eval_token_accuracy": 0.5}
    run, picture = fake_run(tmp_path / "run", [line, line]), tiny_media.encoded(tiny_media.picture(0))
    (tmp_path / "private.png").write_bytes(picture + b"private")
    for step in (1, 2):
        (folder := run / "samples" / f"step-{step:08}").mkdir(parents=True)
        (folder / "0.png").write_bytes(picture)
        samples = [{"prompt": "<i>Why?", "answer": f"<b>answer {step}", "reference": "Because."}]
        samples += [{"prompt": 'a "kite"', "file": "0.png"}, {"prompt": "x", "file": "../../../private.png"}]
        (folder / "samples.json").write_text(json.dumps({"version": 1, "samples": samples}))
    assert cli("report", run)[0] == 0
    page = (run / "report.html").read_text()
    assert "Validation loss: &lt;a&gt;.jsonl" in page and "Validation token accuracy" in page and "<i>Why" not in page
    assert [row[1] for row in cells(page, "Samples of")[1:]] == ["&lt;b&gt;answer 1", "&lt;b&gt;answer 2", "Because."]
    assert list(map(base64.b64decode, re.findall(r'src="data:image/png;base64,(.*?)"', page))) == [picture] * 2
