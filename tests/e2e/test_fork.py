"""Forks, mixes that change, longer runs and --overwrite."""

import math
import shutil
from collections import Counter

import pytest
import torch

import harness
import skylift
import tiny
from skylift.config import fork


@pytest.fixture
def sources(tmp_path):
    """Each row's answer is its source's letter and its own number."""
    rows = {name: [{"prompt": "sky", "completion": f"{name}{n}"} for n in range(12)] for name in "abc"}
    return [tiny.write_rows(tmp_path / f"{name}.jsonl", own) for name, own in rows.items()]


def answers(config, **more):
    """Those of each step that this call trains."""
    steps = [[]]

    def loss(out):
        steps[-1] += [tiny.tokenizer().decode(x.tokens[x.mask][:-1]) for x in out.sequences]
        return skylift.losses.cross_entropy(out)

    skylift.train(config.updated(more), loss=loss, callbacks=[lambda *_: steps.append([])])
    return [sorted(step) for step in steps[:-1]]


def test_a_fork_that_changes_nothing_is_its_parent(cli, llama, sources, tmp_path):
    options = {"steps": 5, "lr": 1e-2, "shuffle": True, "data__weights": [1, 2, 4], "optim__warmup_share": 0.3}
    parent = harness.train(llama, sources, tmp_path / "parent", checkpoint__every=1, checkpoint__keep=9, **options)
    assert harness.column(parent, "lr")[:3] == [5e-3, 1e-2, 1e-2]
    assert cli("train", "--fork", tmp_path / "parent/checkpoints/step-2", "--output", tmp_path / "fork")[0] == 0
    for name in ("step", "loss", "lr", "grad_norm"):
        assert harness.column(harness.metrics(tmp_path / "fork"), name) == harness.column(parent, name)[2:]
    torch.testing.assert_close(harness.weights(tmp_path / "fork"), harness.weights(tmp_path / "parent"), rtol=0, atol=0)
    anneal = ["--optim.schedule", "linear", "--optim.decay-after", 5, "--steps", 9, "--lr", 4e-3]
    assert cli("train", "--fork", tmp_path / "parent", "--output", tmp_path / "anneal", *anneal)[0] == 0
    assert harness.column(harness.metrics(tmp_path / "anneal"), "lr") == pytest.approx([4e-3, 3e-3, 2e-3, 1e-3])
    for flags, message in {
        ("--lora.rank", 2, "--steps", 9): "--lora.rank is 0 there and 2 here",
        (): "Raise --steps",
    }.items():
        status, _, errors = cli("train", "--fork", tmp_path / "parent", "--output", tmp_path / "no", *flags)
        assert status == 1 and message in errors
    with pytest.raises(skylift.SkyliftError, match="has the checkpoints: step-00000001, "):
        fork.locate(str(tmp_path / "parent/checkpoints/step-7"))


def test_a_fork_goes_on_in_each_source_and_resumes_without_its_parent(llama, sources, tmp_path):
    config = harness.settings(llama, sources[:2], tmp_path / "parent", steps=2, shuffle=True, data__weights=[3, 1])
    before = answers(config)
    changes = {"data.files": sources[::-1], "data.weights": [1, 0, 1], "fork": config.output, "steps": 5}
    whole = answers(config, output=tmp_path / "whole", **changes)
    assert all(Counter(x[0] for x in step) == {"a": 2, "c": 2} for step in whole)
    assert sorted(x for step in before + whole for x in step if x[0] == "a") == sorted(f"a{n}" for n in range(12))
    cut = answers(config, output=tmp_path / "cut", **changes | {"steps": 3})
    skipping = answers(config, output=tmp_path / "skip", **changes | {"steps": 4, "fork_skip": 4})
    shutil.rmtree(config.output)
    assert cut + answers(config, output=tmp_path / "cut", **changes) == whole and skipping == whole[1:]


def test_a_mix_changes_at_its_step(llama, sources, tmp_path):
    options = {"steps": 5, "shuffle": True, "data__weights": [1, 0, 0], "data__weights_from": ["5=0,1,0", "3=1,0,1"]}
    steps = answers(harness.settings(llama, sources, tmp_path / "run", **options))
    assert ["".join(x[0] for x in step) for step in steps] == ["aaaa", "aaaa", "aacc", "aacc", "bbbb"]
    assert len({x for step in steps for x in step}) == 20
    for entry, message in {"3": "STEP=WEIGHT", "3=1,1": "2 numbers for 3", "3=0,0,0": "no source"}.items():
        with pytest.raises(skylift.SkyliftError, match=message):
            harness.settings(llama, sources, data__weights_from=[entry])


def test_a_longer_run_says_what_becomes_of_the_rate_and_overwrite_starts_anew(llama, chats, tmp_path, capsys):
    output = tmp_path / "run"
    harness.train(llama, chats, output, steps=2, lr=1e-2)
    harness.train(llama, chats, output, steps=3, lr=1e-2)
    assert f"jumps from 0.005 to {1e-2 * (1 + math.cos(math.pi * 2 / 3)) / 2:.3g}" in capsys.readouterr().err
    (output / "notes.txt").write_text("mine")
    for model, data, message in (
        (output / "model", chats, "would delete --model"),
        (llama, "none.jsonl", "none.jsonl"),
    ):
        with pytest.raises(skylift.SkyliftError, match=message):
            harness.train(model, data, output, steps=1, overwrite=True)
    assert len(harness.metrics(output)) == 3
    assert harness.column(harness.train(llama, chats, output, steps=1, lr=1e-3, overwrite=True), "lr") == [1e-3]
    assert [x.name for x in output.glob("checkpoints/*")] == ["step-00000001"] and (output / "notes.txt").exists()
    assert "overwrite: false" in (output / "config.yaml").read_text()
