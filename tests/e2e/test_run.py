"""Run around a loop of the user's own, and `train` with the user's rows, loss and callbacks."""

import json
import os
import random
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import harness
import plain
import skylift
import tiny
from harness import column
from skylift import Run, SkyliftError, Trainer

ROWS = tiny.chat_rows(24)
EXAMPLE = """
import json, sys
import skylift

model, rows, count = sys.argv[1], json.load(open("rows.json")), int(sys.argv[2])
trainer = skylift.Trainer.from_pretrained(model, precision="fp32", optim=skylift.OptimConfig(weight_decay=0))
samples = [trainer.encode(row) for row in rows]


def weighted(out):
    return -(out.logprobs * out.inputs["weight"]).sum()


with skylift.Run("out", trainer, checkpoint_every=2) as run:
    for step in run.steps(count):
        batch = [x.with_inputs(weight=2.0) for x in samples[4 * step - 4 : 4 * step]]
        metrics = trainer.forward_backward(batch, weighted, normalize="tokens")
        metrics |= trainer.optim_step(lr=1e-3)
        run.log(metrics)
trainer.save_pretrained("out/model")
"""


def plain_doubled(model, steps):
    """(losses, gradient norms, the model) of twice the cross-entropy, on four rows a step."""
    reference, tokenizer = plain.load(model), transformers.AutoTokenizer.from_pretrained(model)
    optimizer, losses, norms = torch.optim.AdamW(reference.parameters(), lr=1e-3, weight_decay=0), [], []
    for step in range(steps):
        batch = [plain.encode(tokenizer, x["prompt"], x["completion"]) for x in ROWS[4 * step : 4 * step + 4]]
        losses.append(2 * plain.backward(reference, batch))
        for parameter in reference.parameters():
            parameter.grad *= 2
        norms.append(torch.nn.utils.clip_grad_norm_(reference.parameters(), 1.0).item())
        optimizer.step()
    return losses, norms, reference


def assert_follows_plain(model, output, steps):
    losses, norms, reference = plain_doubled(model, steps)
    lines = harness.metrics(output)
    assert column(lines, "step") == list(range(1, steps + 1))
    assert column(lines, "loss") == pytest.approx(losses, rel=1e-4)
    assert column(lines, "grad_norm") == pytest.approx(norms, rel=1e-4)
    torch.testing.assert_close(plain.load(output / "model").state_dict(), reference.state_dict(), rtol=0, atol=2e-4)


@pytest.mark.slow
def test_the_documented_loop_resumes_from_one_process_onto_torchrun_and_back(llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("rows.json").write_text(json.dumps(ROWS))
    Path("loop.py").write_text(EXAMPLE)

    def here(count):
        monkeypatch.setattr(sys, "argv", ["loop.py", str(llama), str(count)])
        exec(EXAMPLE, {})

    here(1)
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    done = subprocess.run(
        [sys.executable, *torchrun, "loop.py", llama, "4"], capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0 and done.stderr.count("Resuming after step 1.") == 1, done.stderr
    here(6)
    here(6)  # nothing is left to do, and the export is still of the trained weights
    assert_follows_plain(llama, tmp_path / "out", 6)


class Counter:
    def __init__(self):
        self.state = {"steps": [], 3: (None, {1.5}), "table": np.zeros((2, 0)), "python": random.Random(0).getstate()}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def loop(model, output, count, leave_after=None):
    """Two trainers, a loader, a torch optimizer and an object of the user's, each of which changes in every step."""
    torch.manual_seed(0)
    policy, counter, scale = Trainer.from_pretrained(model, precision="fp32"), Counter(), torch.nn.Linear(1, 1)
    critic, optimizer = Trainer.from_pretrained(model, head="score", like=policy), torch.optim.Adam(scale.parameters())
    data = policy.load_data(ROWS, batch_size=5)
    state = {"critic": critic, "counter": counter, "scale": scale, "adam": optimizer}
    with Run(output, policy, data=data, state=state, checkpoint_every=2) as run:
        for step in run.steps(count):
            batch = data.next_batch()
            drift = (policy.logprobs(batch)[0] - policy.logprobs(batch, reference=True)[0]).sum()
            run.log(policy.forward_backward(batch) | policy.optim_step(1e-2) | {"drift": drift})
            critic.forward_backward(batch, lambda out: (out.scores - 1).square().sum())
            scale(torch.ones(1)).square().backward()
            optimizer.step()
            optimizer.zero_grad()
            counter.state["steps"].append(torch.tensor(step))
            run.log({"value": critic.optim_step(1e-2)["loss"], "scale": scale.bias.item(), "version": critic.version})
            if step == leave_after:
                break
    return counter.state


def test_a_resume_restores_everything_that_the_run_was_given(llama, tmp_path):
    expected = loop(llama, tmp_path / "whole", 6)
    loop(llama, tmp_path / "parts", 6, leave_after=3)
    state = loop(llama, tmp_path / "parts", 6)
    ours, theirs = ([x | {"seconds": 0} for x in harness.metrics(tmp_path / name)] for name in ("parts", "whole"))
    assert ours == theirs and ours[0]["drift"] == 0 and abs(ours[3]["drift"]) > 0.1
    assert state.pop("table").shape == expected.pop("table").shape and state == expected


def test_a_signal_saves_and_a_crash_loses_only_what_follows_the_checkpoint(llama, tmp_path):
    def attempt(act):
        trainer, seen = Trainer.from_pretrained(llama), []
        with Run(tmp_path / "out", trainer, checkpoint_every=2) as run:
            for step in run.steps(6):
                run.log(trainer.forward_backward([trainer.encode(ROWS[step])]) | trainer.optim_step())
                seen.append(step)
                act(step)
        return seen

    before = signal.getsignal(signal.SIGTERM)
    with pytest.raises(skylift.Interrupted, match="after step 1"):
        attempt(lambda _: os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(ZeroDivisionError):
        attempt(lambda step: 1 / (3 - step))
    assert signal.getsignal(signal.SIGTERM) is before
    assert attempt(lambda _: None) == [3, 4, 5, 6] and column(harness.metrics(tmp_path / "out"), "step") == [
        *range(1, 7)
    ]


def test_state_that_would_need_a_pickle_is_refused_before_the_first_step(llama, tmp_path):
    (counter := Counter()).state["function"] = print
    with (
        pytest.raises(SkyliftError, match="never a pickle"),
        Run(tmp_path, Trainer.from_pretrained(llama), state={"mine": counter}),
    ):
        pass


def doubled(out):
    return -2 * out.logprobs.sum()


def config(model, output, **options):
    settings = {"batch_size": 4, "steps": 3, "lr": 1e-3, "shuffle": False, "precision": "fp32"}
    return skylift.Config(model=model, output=output, optim={"schedule": "constant"}, **settings | options)


@pytest.mark.parametrize("kind", harness.mostly_slow(["rows", "dataset", "nproc"], quick=["rows", "dataset"]))
def test_train_takes_rows_a_loss_and_callbacks_on_any_thread(llama, tmp_path, kind):
    rows, factor, results = (
        pytest.importorskip("datasets").Dataset.from_list(ROWS) if kind == "dataset" else ROWS,
        2,
        [],
    )
    given = {"loss": lambda out: -factor * out.logprobs.sum(), "callbacks": [lambda run, x: {"half": x["loss"] / 2}]}
    settings = config(llama, tmp_path, **({"nproc": 2} if kind == "nproc" else {}))
    thread = threading.Thread(
        target=lambda: results.append(skylift.train(settings, data=iter(rows) if kind == "rows" else rows, **given))
    )
    thread.start()
    thread.join()
    assert results == [tmp_path / "model"] and all(x["half"] == x["loss"] / 2 for x in harness.metrics(tmp_path))
    assert_follows_plain(llama, tmp_path, 3)


def test_a_run_is_not_resumed_with_other_rows_or_another_loss(llama, tmp_path):
    skylift.train(
        config(llama, tmp_path), data=ROWS, loss=doubled, callbacks=lambda run, _: run.step == 2 and run.stop()
    )
    assert column(harness.metrics(tmp_path), "step") == [1, 2]
    with pytest.raises(SkyliftError, match="the data has changed"):
        skylift.train(config(llama, tmp_path), data=ROWS[1:], loss=doubled)
    with pytest.raises(SkyliftError, match=r"--loss is .*doubled"):
        skylift.train(config(llama, tmp_path), data=ROWS)
    skylift.train(config(llama, tmp_path), data=ROWS, loss=doubled)
    assert_follows_plain(llama, tmp_path, 3)


MINE = """
def doubled(out):
    return -2 * out.logprobs.sum()

class Ranks:
    def __call__(self, run, metrics):
        return {"ranks": run.trainer.world_size}
"""


@pytest.mark.slow
def test_the_command_takes_a_loss_and_callbacks_under_nproc(cli, llama, chats, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(MINE)
    flags = "--steps 3 --batch-size 4 --lr 1e-3 --shuffle false --optim.schedule constant --precision fp32 --nproc 2"
    own = "--loss mine.py:doubled --callbacks mine.py:Ranks --output out"
    assert cli("train", "--model", llama, "--data", chats, *flags.split(), *own.split())[0] == 0
    assert column(harness.metrics("out"), "ranks") == [2, 2, 2]
    assert_follows_plain(llama, tmp_path / "out", 3)


@pytest.mark.parametrize(
    ("text", "flag", "message"),
    [
        (MINE, "--loss mine.py", "FILE.py:FUNCTION"),
        (MINE, "--callbacks other.py:f", "does not exist"),
        (MINE, "--loss mine.py:tripled", "has no function tripled"),
        ("\nimport nothing_by_this_name", "--loss mine.py:f", "line 2: ModuleNotFoundError"),
        ("def f(:", "--callbacks mine.py:f", "line 1"),
    ],
)
def test_a_file_that_cannot_be_loaded_gets_a_message(cli, llama, chats, tmp_path, monkeypatch, text, flag, message):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(text)
    status, _, errors = cli("train", "--model", llama, "--data", chats, "--output", "out", *flag.split())
    assert status == 1 and message in errors and not Path("out").exists()


@pytest.mark.slow
def test_a_notebook_trains_twice_and_shows_a_progress_bar(llama, tmp_path):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    call = "skylift.train(skylift.Config(model={!r}, output='out', steps={}, batch_size=2), data=rows, loss=mine)"
    cells = [f"import skylift\nrows = {ROWS!r}\ndef mine(out): return -out.logprobs.sum()"]
    cells += [call.format(str(llama), steps) for steps in (2, 3)]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    nbclient.NotebookClient(notebook, timeout=300, resources={"metadata": {"path": str(tmp_path)}}).execute()
    for cell, steps in zip(notebook.cells[1:], (2, 3), strict=True):
        (bar,) = [output.data["text/html"] for output in cell.outputs if output.output_type == "display_data"]
        assert f'<progress value="{steps}" max="{steps}">' in bar
