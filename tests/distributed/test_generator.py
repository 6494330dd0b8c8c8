"""A generator that is divided over ranks, against one process."""

import pytest

import harness
import rl_agents
import tiny
import tiny_media
from rl_tasks import SMALL, episodes
from skylift import SkyliftError


def assert_same_samples(ranks, size, model, data, folder, on_ranks, **options):
    harness.train(model, data, folder / "one", **options)
    ranks.run(size, harness.train, model, data, folder / "many", **options, **on_ranks)
    for step in (1, 2):  # The second is sampled from weights that were handed over.
        for ours, wanted in zip(episodes(folder / "many", step), episodes(folder / "one", step), strict=True):
            assert ours["tokens"] == wanted["tokens"] and ours["logprobs"] == pytest.approx(
                wanted["logprobs"], abs=1e-3
            )
    harness.assert_same_run(folder / "many", folder / "one", 1e-3)


CASES = {
    "tp": ("llama", 2, 2, "", {}),
    "two generators, experts": ("qwen3_moe", 4, 2, "ep=4", {"rl__replay_routing": True}),
    "more ranks than KV heads": ("qwen3", 4, 4, "tp=2 pp=2", {"lora__rank": 2}),
    "latent attention": ("deepseek_v3", 2, 2, "tp=2", {"rl__carry_over": 4}),
    "sinks and biased experts": ("gpt_oss", 2, 2, "", {}),
    "recurrent layers": ("qwen3_5_moe", 2, 2, "", {"lora__rank": 2}),
    "sparse attention": ("glm5", 2, 2, "", {}),
    "beside the trainer": ("llama", 2, 2, "", {"rl__staleness": 1}),
}


@pytest.mark.parametrize("case", harness.mostly_slow(CASES, ["tp"]))
def test_a_sharded_generator_gives_the_samples_of_one_process(ranks, family, prompts, tmp_path, case):
    name, size, tp, layout, options = CASES[case]
    on_ranks = {"rl__tp": tp, **harness.parallel(layout)}
    assert_same_samples(ranks, size, family(name), prompts, tmp_path, on_ranks, **SMALL | options)


@pytest.mark.slow
def test_the_agents_of_each_rank_share_the_generator(ranks, llama, tmp_path):
    data = tiny.write_rows(tmp_path / "tasks.jsonl", [{"task": f"kite {n}"} for n in range(6)])
    options = SMALL | {"rl__agent": f"{rl_agents.__file__}:forks", "rl__reward": [], "rl__stop": []}
    assert_same_samples(ranks, 2, llama, data, tmp_path, {"rl__tp": 2}, **options)


@pytest.mark.slow
def test_dapo_on_a_vision_model_with_lora_samples_ahead_on_four_ranks(ranks, saved_once, tmp_path):
    """examples/recipes has this job at 72B."""
    for seed in range(8):
        tiny_media.picture(seed).save(tmp_path / f"{seed}.png")
    data = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "What?", "images": [f"{n}.png"]} for n in range(8)])
    options = SMALL | {"method": "dapo", "lora__rank": 2, "rl__staleness": 1, "steps": 3}
    on_ranks = {"rl__tp": 2, "parallel__tp": 2}
    assert_same_samples(ranks, 4, saved_once(tiny_media.save, "qwen2_5_vl"), data, tmp_path, on_ranks, **options)


def test_a_generator_larger_than_the_job_is_refused(llama, prompts, tmp_path):
    with pytest.raises(SkyliftError, match=r"--rl\.tp 2 does not divide the 1 process of"):
        harness.train(llama, prompts, tmp_path / "out", **SMALL, rl__tp=2)
