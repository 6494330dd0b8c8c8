"""The report, the comparer, the profile and the planner."""

import json
import math
import os
import shutil
import subprocess
from functools import partial
from html.parser import HTMLParser

import pytest
import torch
import transformers

import forests
import harness
import rl_tasks
import tiny
from skylift import RlConfig, SkyliftError
from skylift.devices.cpu import Cpu
from skylift.engine.optimizer_step import TrainerState
from skylift.monitoring.profile import own_times

RECORDED = {"steps": 2, "lr": 1e-2, "optim__eps": 1e-4, "record": ["1-2"], "batch_size": 5}
HOSTILE = '<script>document.title="ran"</script><img src=x onerror="document.title=\'ran\'"></td></table><b>bold'


class WrongBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.factor, None


def with_fault(change):
    """Within the second layer's MLP, from the second step on."""
    seen = []

    def hook(module, inputs, output):
        if torch.is_grad_enabled() and getattr(module, "out_features", 0) == 48:  # gate, up, gate, up in each step
            seen.append(module)
            return change(output) if len(seen) > 4 and module is seen[3] else None

    return torch.nn.modules.module.register_module_forward_hook(hook)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda x: x * 1.02, "They part at step 2, forward, in model.layers.1.mlp:"),
        (lambda x: WrongBackward.apply(x, 1.05), "They part at step 2, backward, in model.layers.1.mlp:"),
        (lambda x: x * math.inf, "not finite is at step 2, forward, in model.layers.1.mlp, of"),
        (lambda x: WrongBackward.apply(x, math.nan), "not finite is at step 2, backward, in model.layers.1.mlp, of"),
    ],
)
def test_a_planted_fault_is_named(llama, chats, cli, capsys, tmp_path, change, words):
    harness.train(llama, chats, tmp_path / "good", **RECORDED)
    with with_fault(change):
        harness.train(llama, chats, tmp_path / "bad", **RECORDED)
    said, way = capsys.readouterr().err, "backward" if "backward" in words else "forward"
    assert (f"in step 2, the first value that is not finite is {way} in model.layers.1.mlp." in said) == (
        "finite" in words
    )
    status, output, _ = cli("compare", tmp_path / "good", tmp_path / "bad")
    assert status == 1 and words in output


CASES = [("qwen3_moe", 4, "tp=2 pp=2 ep=2"), ("llama", 4, "cp=2"), ("qwen3_5", 2, ""), ("gpt2", 2, "pp=2")]


@pytest.mark.parametrize("case", harness.mostly_slow(CASES, quick=CASES[-1:]), ids=str)
@pytest.mark.slow
def test_two_layouts_compare_as_equal(family, chats, cli, ranks, tmp_path, case):
    name, size, words = case
    harness.train(family(name), chats, tmp_path / "plain", **RECORDED | {"record": []})
    harness.train(family(name), chats, tmp_path / "one", **RECORDED, share_prefixes=False, micro_tokens=100)
    options = RECORDED | harness.parallel(words) | {"memory__recompute": "full", "profile": [2]}
    ranks.run(size, harness.train, family(name), chats, tmp_path / "many", **options)
    status, output, _ = cli("compare", tmp_path / "one", tmp_path / "many", "--tolerance", 1e-4)
    assert status == 0 and "They agree on 2 recorded steps" in output and "--nproc:  | " in output
    harness.assert_same_run(tmp_path / "many", tmp_path / "plain")  # watching changes nothing
    assert "recorded no step in common" in cli("compare", tmp_path / "one", tmp_path / "plain")[2]
    folder = tmp_path / "many" / "profile" / "step-00000002"
    assert "The slowest rank is" in (folder / "summary.txt").read_text()
    assert any(x["name"] == "aten::mm" for x in json.loads((folder / "rank-1.trace.json").read_text())["traceEvents"])
    assert json.loads((folder / "rank-1.memory.json").read_text())["microseconds_and_bytes_allocated_in_the_step"]


def test_a_step_that_is_taken_again_is_recorded_once(llama, chats, cli, tmp_path, monkeypatch):
    """In fp16 after an overflow, and after running out of memory."""
    harness.train(llama, chats, tmp_path / "exact", **RECORDED)
    with monkeypatch.context() as patch:
        patch.setattr("skylift.engine.base_trainer.TrainerState", partial(TrainerState, loss_scale=2.0**24))
        lines = harness.train(llama, chats, tmp_path / "half", precision="fp16", **RECORDED)
    assert lines[0]["loss_scale"] < 2**24
    assert cli("compare", tmp_path / "exact", tmp_path / "half", "--tolerance", 0.05)[0] == 0
    faults = [MemoryError()]

    def fail_once(x):
        if faults:
            raise faults.pop()

    with with_fault(fail_once):
        harness.train(llama, chats, tmp_path / "tight", **RECORDED)
    assert not faults and cli("compare", tmp_path / "exact", tmp_path / "tight", "--tolerance", 1e-4)[0] == 0


def test_every_update_of_a_step_is_recorded_on_one_scale(llama):
    def recorded(scale):
        engine = harness.engine(llama)
        engine.loss_scale = scale
        with engine.recording() as recorder:
            for seed in (0, 1):
                engine.train(engine.plan([(x,) for x in forests.related(seed)]), 0.0)
        return [x for figures in recorder.all_reduce()["backward"].values() for x in figures]

    assert recorded(1024.0) == pytest.approx(recorded(1.0))


def test_a_cost_leaves_out_what_is_nested_in_it():
    spans = [("outer", 0, 10, 1), ("inner", 1, 3, 1), ("innermost", 2, 1, 1), ("inner", 6, 2, 1), ("inner", 0, 7, 2)]
    events = [{"ph": "X", "name": name, "ts": at * 1e6, "dur": time * 1e6, "tid": tid} for name, at, time, tid in spans]
    assert own_times(events, True) == {"outer": 5, "inner": 11, "innermost": 1}


@pytest.mark.parametrize(
    ("steps", "words"), [("0", "takes steps such as"), ("5-3", "takes steps such as"), ("9", "beyond the run's 2")]
)
def test_steps_that_cannot_be_watched_are_refused(llama, chats, tmp_path, steps, words):
    with pytest.raises(SkyliftError, match=words):
        harness.train(llama, chats, tmp_path / "out", steps=2, profile=[steps])


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts, self.lines = [], [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        if tag == "polyline":
            self.lines.append([tuple(map(float, x.split(","))) for x in dict(attributes)["points"].split()])

    def handle_data(self, data):
        self.texts.append(data)


@pytest.fixture
def report(llama, prompts, chats, cli, tmp_path):
    """Of an RL run that says hostile things, and of a live run of 100,000 steps with one spike."""
    harness.train(llama, prompts, tmp_path / "rl", **rl_tasks.SMALL)
    file = tmp_path / "rl" / "rollouts" / "step-00000002.jsonl"
    head, first, *rest = file.read_text().splitlines()
    first = json.loads(first) | {"turns": [{"role": "assistant", "content": HOSTILE}]}
    file.write_text("\n".join([head, json.dumps(first), *rest]) + "\n")
    (line,) = harness.train(llama, chats, tmp_path / "<i>long", steps=1)
    lines = (json.dumps(line | {"step": n, "loss": 50 if n == 54_321 else 5 / n**0.1}) for n in range(1, 100_001))
    (tmp_path / "<i>long" / "metrics.jsonl").write_text("\n".join(lines) + '\n{"step": 100001, "lo')
    assert cli("report", tmp_path / "<i>long", tmp_path / "rl", "--output", tmp_path / "report.html")[0] == 0
    return tmp_path / "report.html"


def check(page):
    assert HOSTILE in page.texts and not {"script", "img"} & set(page.tags) and "Skylift report" in page.texts[:2]
    assert {"Loss", "Reward", "MFU, %", "Peak memory, GiB", "--method", "100,000", "sky sky sky kite 3"} <= set(
        page.texts
    )
    assert any(text.endswith("<i>long") for text in page.texts)
    (left, _), (right, _), (spike, _) = page.lines[0][0], page.lines[0][-1], min(page.lines[0], key=lambda x: x[1])
    assert len(page.lines[0]) < 1100 and (spike - left) / (right - left) == pytest.approx(0.54321, abs=1e-3)


def test_the_report_keeps_text_as_text_and_spikes_in_sight(report, cli, tmp_path):
    check(Page(report.read_text()))
    assert report.stat().st_size < 300_000
    assert "is not an earlier report" in cli("report", tmp_path / "rl", "--output", tmp_path / "rl" / "config.yaml")[2]
    assert "is not a run's folder" in cli("report", tmp_path / "rl" / "model")[2]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_the_report_in_a_browser(report, tmp_path):
    """Also without its content policy, so that the escaping stands on its own."""
    report.write_text(report.read_text().replace("Content-Security-Policy", "none"))
    words = ["chromium", "--headless", "--disable-gpu", "--disable-background-networking", "--disable-sync"]
    words += ["--disable-component-update", "--no-first-run", *["--no-sandbox"] * (os.geteuid() == 0)]
    words += [
        f"--user-data-dir={tmp_path / 'browser'}",
        "--window-size=1280,1900",
        f"--screenshot={tmp_path / 'shot.png'}",
    ]
    done = subprocess.run(
        [*harness.only_loopback(), *words, "--dump-dom", report.as_uri()], capture_output=True, text=True, timeout=120
    )
    check(Page(done.stdout))


@pytest.mark.skipif(not harness.HAS_PIPELINES, reason="the best plan has a pipeline, which needs torch 2.9")
@pytest.mark.slow
def test_a_plan_counts_the_weights_and_its_config_is_valid(cli, tmp_path):
    transformers.DeepseekV3Config().save_pretrained(tmp_path)
    words = "plan", "--model", tmp_path, "--device", "h100", "--batch-size", 15360, "--max-length", 4096
    status, output, _ = cli(*words, "--count", 4096, "--json", "--top", 9999, "--output", tmp_path / "best.yaml")
    found = json.loads(output)
    fitting = [x["seconds"] for x in found if x["fits"]]
    assert status == 0 and fitting == sorted(fitting) and 0 < len(fitting) < len(found) and found[0]["layout"]["ep"] > 1
    for x in found:
        assert x["memory"]["optimizer"] == pytest.approx(8 * 671_026_404_352 * x["layout"]["replicas"] / 4096)
    # Its report has 37B weights at work on each token; attention adds a quarter at this length.
    assert 1 < min(x["compute"] for x in found) / (6 * 37e9 * 15360 * 4096 / (4096 * 989e12 / 2)) < 1.3
    assert f"ep: {found[0]['layout']['ep']}" in (tmp_path / "best.yaml").read_text()
    assert cli("plan", tmp_path / "best.yaml", "--device", "h100", "--count", 4096)[0] == 0
    status, _, error = cli(*words, "--count", 8)
    assert status == 1 and "no layout fits" in error


def test_a_plan_takes_the_length_that_the_run_would(llama, cli, tmp_path):
    model = "--model", llama, "--model-config", "max_position_embeddings=9000"
    status, output, _ = cli("plan", *model, "--method", "grpo", "--device", "a100")
    assert status == 0 and f"samples of {2048 + RlConfig().max_new_tokens:,} tokens" in output


def train_in_little_memory(total, *args, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Cpu, "total_bytes", lambda _: total)
        harness.train(*args, **options)


def test_train_takes_the_planners_layout_when_fsdp_would_not_fit(llama, cli, ranks, tmp_path):
    file = tiny.write_rows(tmp_path / "text.jsonl", [{"text": "kite " * 100}])
    options = {"method": "pretrain", "max_length": 4096, "batch_size": 2, "steps": 1, "memory__recompute": "none"}
    words = "--max-length", 4096, "--batch-size", 2, "--memory.recompute", "none", "--count", 2, "--json", "--top", 99
    found = json.loads(cli("plan", "--model", llama, *words)[1])
    fsdp, context = (next(x["peak"] for x in found if x["layout"][axis] == 2) for axis in ("shards", "ulysses"))
    ranks.run(2, train_in_little_memory, (fsdp + context) / 0.9, llama, file, tmp_path / "out", **options)
    assert "cp: 2" in (tmp_path / "out" / "config.yaml").read_text()
    harness.train(llama, file, tmp_path / "single", **options)
    harness.assert_same_run(tmp_path / "out", tmp_path / "single")
