"""Diffusion-DPO and GRPO for flow models, against their papers' formulas on diffusers' own models."""

import json
import math
from functools import partial
from itertools import pairwise

import numpy as np
import pytest
import torch
from PIL import Image

pytest.importorskip("diffusers")

import harness
import plain_diffusion as plain
import skylift
import tiny
import tiny_diffusion
from plain_diffusion import CASES
from skylift import SkyliftError

REWARDS = """
import numpy as np

def bright(images=None, videos=None):
    return [np.mean(x) / 255 for x in images or videos]

def scaled(prompts, factor):
    return [len(prompt) * x for prompt, x in zip(prompts, factor)]

def broken(images):
    return [1 / 0]

def corner(images=None, videos=None):  # Of many pixels, some would round another way on another layout.
    return [np.ravel(x)[-12:].mean() / 255 for x in images or videos]

def short(images):
    return [1.0]
"""
STEPS = {"lr": 1e-3, "optim__eps": 1e-4, "optim__schedule": "constant", "eval_every": 1, "data__validation": 1}


@pytest.fixture(scope="module")
def drawing(saved_once):
    return partial(saved_once, tiny_diffusion.save)


@pytest.fixture
def reward(tmp_path):
    (tmp_path / "rewards.py").write_text(REWARDS)
    return lambda name: f"{tmp_path / 'rewards.py'}:{name}"


def write_pairs(folder, case, count=1):
    """(the file, the contents of the first pair's pictures)."""
    file, contents = plain.write_rows(folder, case, ["a kite"] * (count + 1))
    names = [row.get("image") or row["video"] for row in map(json.loads, file.read_text().splitlines())]
    rows = [{"prompt": "a kite", "chosen": chosen, "rejected": rejected} for chosen, rejected in pairwise(names)]
    return tiny.write_rows(folder / "pairs.jsonl", rows), contents[:2]


def write_prompts(folder, count):
    return tiny.write_rows(folder / "prompts.jsonl", [{"prompt": f"kite {n}", "factor": n} for n in range(count)])


def grpo(case, *rewards, **more):
    options = {"method": "flow-grpo", "rl__reward": rewards, "rl__group_size": 3, "diffusion__denoising_steps": 4}
    return case.settings(**options | {"diffusion__prompt_dropout": 0.1, "batch_size": 2} | more)


@pytest.mark.parametrize("name", harness.mostly_slow(["sdxl", "wan_i2v"], quick=[]))
def test_the_preference_loss_equals_its_formula(drawing, tmp_path, name):
    """After an update, so that the policy is not the reference. Both videos start from the chosen one's frame."""
    case, seen, beta = CASES[name], [], 30.0
    file, (chosen, rejected) = write_pairs(tmp_path, case)
    trainer, pairs = plain.started(drawing(name), file, "pairs", **case.settings(method="diffusion-dpo", batch_size=2))

    def loss(out):
        seen[:] = [out]
        return skylift.losses.diffusion_dpo(out, beta=beta)

    assert trainer.forward_backward(pairs, loss, reference=True)["loss"] == pytest.approx(math.log(2))
    trainer.optim_step(3e-3)
    ours, (out,) = trainer.forward_backward(pairs, loss, reference=True)["loss"], seen
    policy, reference, expected = plain.load(trainer.save_pretrained(tmp_path / "model")), plain.load(drawing(name)), 0
    for first in (0, 2):
        differences, noises = [], []
        for n, content in enumerate((chosen, rejected), first):
            shown = case, chosen, out.timestep[first].item(), out.target[n][None]
            (error, noise), (old, _) = (plain.error_of(x, *shown, frames=content[1]) for x in (policy, reference))
            differences.append(error - old.detach()), noises.append(noise)
        torch.testing.assert_close(*noises, rtol=0, atol=1e-4)
        expected = expected - torch.nn.functional.logsigmoid(-beta / 2 * (differences[0] - differences[1])) / 2
    expected.backward()
    assert ours == pytest.approx(expected.item(), rel=1e-4) and abs(ours - math.log(2)) > 1e-3
    plain.assert_same_gradients(plain.gradients(trainer.model), plain.gradients(plain.as_trained(policy)), 1e-4)


def test_the_policy_and_its_loss_equal_their_formulas(drawing, reward, tmp_path):
    """The SDE is DanceGRPO's, with guidance. One update makes the ratios differ from 1, and some are clipped."""
    case, eta, clip, kl, guidance = CASES["sd3"], 0.5, 3e-4, 0.3, 2.0
    options = grpo(case, reward("bright"), diffusion__guidance=guidance, diffusion__shift=3.0)
    trainer, (prompt, _) = plain.started(drawing("sd3"), write_prompts(tmp_path, 2), "prompts", **options)
    (group,) = trainer.sample([prompt], 2, eta=eta, same_noise=True)
    samples = [x.with_inputs(advantage=a) for picture, a in zip(group, (1.0, -0.7), strict=True) for x in picture.steps]
    loss = partial(skylift.losses.flow_grpo, clip=clip, kl=kl)
    assert trainer.forward_backward(samples, loss, reference=True)["logprob_gap"] < 1e-6
    trainer.optim_step(2e-4)
    metrics = trainer.forward_backward(samples, loss, reference=True)
    policy, old = plain.load(trainer.save_pretrained(tmp_path / "model")), plain.load(drawing("sd3"))
    calls = [plain.first_call(old, case, text, {})[0] for text in ("kite 0", "")]

    def step_from(pipeline, z, level, following):
        given = {"hidden_states": z[None], "timestep": torch.tensor([1000 * level])}
        told, untold = (pipeline.transformer(**call | given)[0][0].double() for call in calls)
        flow = untold + guidance * (told - untold)
        score = -(z - (1 - level) * (z - level * flow)) / level**2
        mean = z + (following - level) * (flow - eta**2 / 2 * score)
        return torch.distributions.Normal(mean, eta * math.sqrt(level - following))

    levels, terms, noises = [3 * x / (1 + 2 * x) for x in (1, 0.75, 0.5, 0.25)], [], []
    for picture, advantage in zip(group, (1.0, -0.7), strict=True):
        states = [x.transition.noisy[0] for x in picture.steps]
        for (z, result), between in zip(pairwise(states), pairwise(levels), strict=False):
            now, then = step_from(policy, z, *between), step_from(old, z, *between)
            ratio = (now.log_prob(result) - then.log_prob(result).detach()).mean().exp()
            surrogate = torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)
            terms.append(kl * torch.distributions.kl_divergence(now, then).mean() - surrogate)
            noises.append(((result - then.mean) / then.stddev).detach())
    assert torch.equal(*(x.steps[0].transition.noisy[0] for x in group)) and len(samples) == 6
    assert abs(torch.cat(noises).mean()) < 0.1 and abs(torch.cat(noises).std() - 1) < 0.1
    assert 0 < metrics["clipped"] < 1
    # Only the steps whose result is the start of another can be written out above.
    trainer.optim_step(0.0)
    ours = trainer.forward_backward([x for n, x in enumerate(samples) if n % 3 < 2], loss, reference=True)["loss"]
    (expected := sum(terms) / 4).backward()
    assert ours == pytest.approx(expected.item(), rel=1e-5)
    plain.assert_same_gradients(plain.gradients(trainer.model), plain.gradients(policy.transformer))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "name", "words"), [("dpo", "flux", ""), ("grpo", "wan22", ""), ("grpo", "flux", "cp=2 cp_mode=ring")]
)
def test_ranks_and_a_resume_change_nothing(drawing, ranks, reward, tmp_path, method, name, words):
    """The reference is still the starting model after a resume. Each rank has three pictures to draw, or one pair."""
    case = plain.Case(name, 16 if name == "wan22" else 12)
    if method == "dpo":
        file = write_pairs(tmp_path, case, 4)[0]
        options = case.settings(method="diffusion-dpo", dpo__beta=10, batch_size=3, diffusion__denoising_steps=2)
    else:
        file = write_prompts(tmp_path, 4)
        options = grpo(case, reward("corner"), rl__kl=0.1, rl__mini_batches=2, diffusion__clip=0.1)
    harness.train(drawing(name), file, tmp_path / "single", **STEPS, **options, steps=2)
    ranks.run(
        2, harness.train, drawing(name), file, tmp_path / "out", **STEPS, **options, steps=1, **harness.parallel(words)
    )
    harness.train(drawing(name), file, tmp_path / "out", **STEPS, **options, steps=2, micro_tokens=1)
    harness.assert_same_run(tmp_path / "out", tmp_path / "single")
    for step in ("step-00000001", "step-00000002"):
        ours, theirs = (next(tmp_path.glob(f"{run}/samples/{step}/0.*")) for run in ("out", "single"))
        assert (
            np.abs(
                np.asarray(Image.open(ours).convert("RGB"), int) - np.asarray(Image.open(theirs).convert("RGB"))
            ).mean()
            < 1
        )


@pytest.mark.slow
def test_the_reward_rises_on_held_out_prompts(drawing, reward, tmp_path):
    options = grpo(CASES["sd3"], reward("bright"), rl__group_size=8, diffusion__guidance=1, diffusion__eta=0.7)
    options |= {"lr": 3e-2, "steps": 16, "eval_every": 2, "data__validation": 4, "diffusion__samples": 0}
    lines = harness.train(drawing("sd3"), write_prompts(tmp_path, 12), tmp_path / "out", **options)
    assert lines[-1]["eval_reward"] > lines[1]["eval_reward"] + 0.02  # which is seven times the spread in a group


def test_rewards_get_their_columns_and_a_clip_model_gives_its_cosine(drawing, reward, tmp_path):
    clip, processor = tiny_diffusion.save_clip(tmp_path / "clip")
    options = grpo(CASES["sd3"], f"model:{tmp_path / 'clip'}", reward("scaled"), rl__reward_weights=[2, 0.5])
    trainer, prompts = plain.started(drawing("sd3"), write_prompts(tmp_path, 2), "prompts", **options)
    groups = trainer.sample(prompts, 2)
    inputs = processor(
        text="kite 1", images=groups[1][1].pixels, padding="max_length", max_length=12, return_tensors="pt"
    )
    cosine = (clip(**inputs).logits_per_image / clip.logit_scale.exp()).item()
    expected = {"reward": 2 * cosine + 3, "reward_model": cosine, "reward_scaled": 6}
    assert trainer.score(groups)[1][1] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("name", "reward_name", "options", "message"),
    [
        ("sd3", "broken", {}, r"the reward broken failed on 'kite 0': ZeroDivisionError.*rewards\.py, line 11"),
        ("sd3", "short", {}, "a finite number for each of 3 pictures"),
        ("sd3", "missing", {}, "has no function missing"),
        ("sd3", "bright", {"rl__reward": "math"}, "reads text"),
        ("sd3", "bright", {"rl__temperature": 0.5}, "is not for --method flow-grpo"),
        ("pixart", "bright", {}, "is for flow matching"),
    ],
)
def test_a_slip_in_a_reward_is_named(drawing, reward, tmp_path, name, reward_name, options, message):
    with pytest.raises(SkyliftError, match=message):
        options = grpo(CASES[name], reward(reward_name), **options)
        harness.train(drawing(name), write_prompts(tmp_path, 2), tmp_path / "out", **options)
