"""RL's losses and advantages against formulas on plain transformers and against TRL, and on several layouts."""

import copy

import numpy as np
import pytest
import torch
import transformers

import harness
import plain
import rl_tasks
from harness import column
from rl_tasks import SMALL, episodes, named


def scored(model, episode, heat=1.0):
    """(log-probabilities, entropies) of the sampled tokens."""
    ids, start = torch.tensor(episode["prompt"] + episode["tokens"]), len(episode["prompt"])
    table = (model(input_ids=ids[None], use_cache=False).logits[0, start - 1 : -1] / heat).log_softmax(-1)
    return table.gather(1, ids[start:, None])[:, 0], -(table.exp() * table).sum(-1)


def advantages(step, kind):
    rewards = torch.tensor([x["reward"] for x in step], dtype=torch.float64).view(-1, 4)
    if kind == "dapo":  # 4 tokens of grace before the limit of 10
        rewards = rewards + torch.tensor([min(0, (6 - len(x["tokens"])) / 4) for x in step]).view(-1, 4)
    if kind == "rloo":
        return (rewards - (rewards.sum(1, keepdim=True) - rewards) / 3).flatten().float()
    centred = rewards - rewards.mean(1, keepdim=True)
    return (centred if kind == "dr_grpo" else centred / (rewards.std(1, keepdim=True) + 1e-4)).flatten().float()


def descend(model, optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    return loss.item(), norm.item()


def adam(model):
    return torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-4, weight_decay=0.0)


def assert_follows(line, updates):
    assert [line["loss"], line["grad_norm"]] == pytest.approx(np.mean(updates, axis=0), rel=5e-4, abs=2e-5)


CASES = {
    "grpo": {"rl__kl": 0.1, "rl__entropy": 0.05, "rl__temperature": 0.6, "rl__top_p": 0.9},
    "dr_grpo": {"rl__variant": "dr_grpo", "rl__reward": [named(rl_tasks.constant_on_even_rows)]},
    "gspo": {"rl__variant": "gspo"},
    "rloo": {"rl__variant": "rloo"},
    "dapo": {"method": "dapo", "rl__overlong": 4},
    "stale": {"rl__staleness": 1, "rl__correction_cap": 1.2},
}


@pytest.mark.parametrize("kind", CASES)
def test_each_loss_follows_its_formula(llama, prompts, tmp_path, kind):
    options, model, first = CASES[kind], plain.load(llama), plain.load(llama)
    lines = harness.train(llama, prompts, tmp_path / "out", **SMALL | options, rl__updates=2)
    heat, optimizer = options.get("rl__temperature", 1.0), adam(model)
    for line in lines:
        step, before, updates = episodes(tmp_path / "out", line["step"]), copy.deepcopy(model), []
        for _ in range(2):
            losses = []
            for episode, advantage in zip(step, advantages(step, kind), strict=True):
                new, entropy = scored(model, episode, heat)
                old, reference = (scored(x, episode, heat)[0].detach() for x in (before, first))
                ratio = {"gspo": (new - old).mean(), "rloo": (new - old).sum()}.get(kind, new - old).exp()
                clipped = ratio.clamp(0.8, 1.28 if kind == "dapo" else 1.2)
                loss = -torch.minimum(ratio * advantage, clipped * advantage).expand(len(new))
                if kind == "stale":
                    loss = loss * (old - torch.tensor(episode["logprobs"])).exp().clamp(max=1.2)
                if kind == "grpo":
                    loss = loss + 0.1 * ((reference - new).exp() - (reference - new) - 1) - 0.05 * entropy
                losses.append(loss)
            means = {"dapo": torch.cat(losses).mean(), "dr_grpo": torch.cat(losses).sum() / (12 * 10)}
            updates.append(descend(model, optimizer, means.get(kind, sum(x.mean() for x in losses) / 12)))
        assert_follows(line, updates)
        assert line["clipped"] > 0
        assert line["logprob_gap"] > 0.05 if kind == "stale" and line["step"] == 2 else line["logprob_gap"] < 1e-4


def test_ppo_follows_its_formulas(llama, prompts, tmp_path):
    torch.manual_seed(1)
    critic = transformers.AutoModelForSequenceClassification.from_pretrained(llama, num_labels=1).eval()
    critic.save_pretrained(tmp_path / "critic")
    transformers.AutoTokenizer.from_pretrained(llama).save_pretrained(tmp_path / "critic")
    options = {"method": "ppo", "rl__critic": str(tmp_path / "critic"), "rl__gamma": 0.9, "rl__gae_lambda": 0.8}
    lines = harness.train(llama, prompts, tmp_path / "out", **SMALL | options, rl__updates=2, rl__value_clip=0.01)
    model = plain.load(llama)
    optimizers = adam(model), adam(critic)

    def values(x):
        hidden = critic.model(input_ids=torch.tensor([x["prompt"] + x["tokens"]]))[0]
        return critic.score(hidden)[0, len(x["prompt"]) - 1 : -1, 0]

    for line in lines:
        step, estimates, updates, fits = episodes(tmp_path / "out", line["step"]), [], [], []
        for x in step:
            v, n = [*values(x).tolist(), 0.0], len(x["tokens"])
            deltas = [x["reward"] * (t == n - 1) + 0.9 * v[t + 1] - v[t] for t in range(n)]
            estimates += [sum((0.9 * 0.8) ** k * delta for k, delta in enumerate(deltas[t:])) for t in range(n)]
        estimates, old = torch.tensor(estimates), torch.cat([scored(model, x)[0] for x in step]).detach()
        white, old_values = (estimates - estimates.mean()) / estimates.std(), torch.cat([*map(values, step)]).detach()
        for _ in range(2):
            ratio = (torch.cat([scored(model, x)[0] for x in step]) - old).exp()
            loss = -torch.minimum(ratio * white, ratio.clamp(0.8, 1.2) * white).mean()
            updates.append(descend(model, optimizers[0], loss))
            new, returns = torch.cat([*map(values, step)]), old_values + estimates
            errors = (new - returns) ** 2, (new.clamp(old_values - 0.01, old_values + 0.01) - returns) ** 2
            fits.append(descend(critic, optimizers[1], torch.maximum(*errors).mean() / 2)[0])
        assert_follows(line, updates)
        assert line["value_loss"] == pytest.approx(np.mean(fits), rel=5e-4)


THEIRS = {
    "grpo": ({"rl__kl": 0.1}, {"loss_type": "grpo", "beta": 0.1, "use_bias_correction_kl": False}),
    "dr_grpo": (CASES["dr_grpo"], {"loss_type": "dr_grpo", "scale_rewards": "none"}),
    "gspo": (CASES["gspo"], {"loss_type": "grpo", "importance_sampling_level": "sequence"}),
    "dapo": ({"method": "dapo", "rl__overlong": 0}, {"loss_type": "dapo", "epsilon_high": 0.28}),
    "rloo": (CASES["rloo"], {"beta": 0.0}),
}


@pytest.mark.parametrize("kind", THEIRS)
def test_trl_takes_the_same_steps_on_the_same_samples(llama, prompts, tmp_path, kind):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    lines = harness.train(llama, prompts, tmp_path / "out", **SMALL | THEIRS[kind][0], rl__updates=2)
    steps, played = [episodes(tmp_path / "out", n) for n in (1, 2)], []
    config, trainer = (trl.RLOOConfig, trl.RLOOTrainer) if kind == "rloo" else (trl.GRPOConfig, trl.GRPOTrainer)

    class Replaying(trainer):
        def _generate(self, prompts):
            played.append(steps[len(played)])
            return super()._generate(prompts)

        def _tokenize_prompts(self, prompts):
            return [x["prompt"] for x in played[-1]], *super()._tokenize_prompts(prompts)[1:]

        def _generate_single_turn(self, *arguments):
            theirs, ours = super()._generate_single_turn(*arguments), [x["tokens"] for x in played[-1]]
            return (ours, *theirs[1:]) if isinstance(theirs, tuple) else ours

    def reward(**_):
        return [x["reward"] for x in played[-1]]

    options = {"per_device_train_batch_size": 12, "num_generations": 4, "num_iterations": 2, "max_steps": 4}
    options |= {"learning_rate": 1e-2, "adam_epsilon": 1e-4, "lr_scheduler_type": "constant", "logging_steps": 1}
    options |= {"max_completion_length": 10, "bf16": False, "use_cpu": True, "report_to": [], "save_strategy": "no"}
    rows = datasets.Dataset.from_list([{"prompt": "unused"}] * 6)
    theirs = Replaying(str(llama), reward, config(str(tmp_path / "trl"), **options, **THEIRS[kind][1]), rows)
    theirs.train()
    logged = [(x["loss"], x["grad_norm"]) for x in theirs.state.log_history[:4]]
    for line, updates in zip(lines, (logged[:2], logged[2:]), strict=True):
        assert_follows(line, updates)


def test_work_that_cannot_change_the_result_is_skipped(llama, prompts, tmp_path, monkeypatch):
    options = SMALL | CASES["dr_grpo"] | {"steps": 1}
    (all_of_it,) = harness.train(llama, prompts, tmp_path / "all", **options, rl__entropy=1e-12)
    monkeypatch.setattr("skylift.engine.engine.Engine.per_token", None)  # no old policy and no reference
    (line,) = harness.train(llama, prompts, tmp_path / "out", **options)
    assert line["computed_tokens"] < 0.6 * all_of_it["computed_tokens"] < 0.3 * line["tokens"]
    assert line["grad_norm"] == pytest.approx(all_of_it["grad_norm"], rel=1e-5)


def test_dynamic_sampling_draws_on_until_the_rewards_differ(llama, prompts, tmp_path):
    options = {"method": "dapo", "rl__reward": CASES["dr_grpo"]["rl__reward"]}
    harness.train(llama, prompts, tmp_path / "out", **SMALL | options)
    assert [column(episodes(tmp_path / "out", n), "group")[::4] for n in (1, 2)] == [[1, 3, 5], [7, 9, 11]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options", "layouts"),
    [
        ("llama", {"rl__kl": 0.1, "rl__entropy": 0.1, "rl__variant": "gspo"}, [(2, ""), (4, "tp=2 pp=2"), (2, "cp=2")]),
        ("qwen3_moe", {"method": "ppo", "rl__mini_batches": 2}, [(2, "pp=2")]),
        ("qwen3_moe", {"method": "ppo", "rl__mini_batches": 2}, [(2, "ep=2"), (4, "tp=2 cp=2")]),
        ("deepseek_v3", {"rl__replay_routing": True, "lora__rank": 2, "rl__kl": 0.1}, [(4, "tp=2 ep=2")]),
    ],
)
def test_a_replay_gives_the_same_run_on_any_layout(ranks, family, prompts, tmp_path, name, options, layouts):
    arguments, options = (family(name), prompts), SMALL | options | {"rl__updates": 2}
    harness.train(*arguments, tmp_path / "played", **options)
    replay = options | {"rl__replay": str(tmp_path / "played"), "rl__reward": [named(rl_tasks.broken)]}
    harness.train(*arguments, tmp_path / "single", **replay)
    harness.assert_same_run(tmp_path / "played", tmp_path / "single", 0)
    for number, (size, words) in enumerate(layouts):
        ranks.run(size, harness.train, *arguments, tmp_path / str(number), **replay, **harness.parallel(words))
        harness.assert_same_run(tmp_path / str(number), tmp_path / "single", 1e-3)


@pytest.mark.parametrize("name", ["qwen3_moe", "deepseek_v3", "gpt_oss"])
def test_other_experts_than_the_generators_are_logged_and_can_be_replayed(family, prompts, tmp_path, name):
    """A stale generator routes otherwise for certain, where rounding does so only now and then."""
    options = SMALL | {"rl__staleness": 1, "memory__recompute": "full"}
    free = harness.train(family(name), prompts, tmp_path / "free", **options)
    forced = harness.train(family(name), prompts, tmp_path / "forced", **options, rl__replay_routing=True)
    assert free[0]["routing_mismatch"] == 0 and free[1]["routing_mismatch"] > 0.02
    assert column(forced, "routing_mismatch") == [0, 0]
    assert forced[0]["grad_norm"] == pytest.approx(free[0]["grad_norm"], rel=1e-5)
    assert forced[1]["grad_norm"] != pytest.approx(free[1]["grad_norm"], rel=1e-4)
