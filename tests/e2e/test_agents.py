"""`--rl.agent`: agents that are written against the real openai client, on a tiny model."""

import base64
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import trl

import harness
import plain
import rl_agents
import serving
import skylift
import tiny
import tiny_media
from rl_tasks import SMALL, episodes, varied
from rl_tasks import named as reward
from skylift.rl.agent_calls import AgentCalls
from skylift.rl.episode import Episode
from skylift.sampling.base import SamplingParams

TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {}}}]


def options(agent, **more):
    return SMALL | {"rl__agent": f"{rl_agents.__file__}:{agent.__name__}", "rl__reward": [], "rl__stop": []} | more


def tasks(folder, *names):
    return tiny.write_rows(folder / "tasks.jsonl", [{"task": x} for x in names or [f"kite {n}" for n in range(12)]])


def sequences(episode):
    return [*episode["branches"], episode]


def plain_gradient_norm(model, played, group_size):
    """GRPO's first step, with transformers on one sequence at a time. Also holds the log-probs to the recorded ones."""
    reference, rewards = plain.load(model), torch.tensor([x["reward"] for x in played]).view(-1, group_size)
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
    for episode, advantage in zip(played, advantages.flatten(), strict=True):
        parts = []
        for x in sequences(episode):
            ids, mask = torch.tensor([x["prompt"] + x["tokens"]]), torch.tensor(x["sampled"]).bool()
            each = reference(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]
            parts.append(each[len(x["prompt"]) - 1 :][mask])
            assert parts[-1].tolist() == pytest.approx(x["logprobs"], abs=1e-4)
        (-advantage * torch.cat(parts).mean() / len(played)).backward()
    return torch.cat([x.grad.flatten() for x in reference.parameters()]).norm().item()


def test_a_chat_is_one_sequence_of_the_tokens_that_were_sampled(llama, tmp_path, capsys):
    """A random model writes half characters and control tokens, which no text would give back."""
    lines = harness.train(llama, tasks(tmp_path), tmp_path / "out", **options(rl_agents.chats, data__validation=2))
    played = episodes(tmp_path / "out", 1)
    for x in played:
        # The template ends such a turn with another token, so the next one has another context.
        ends_early = any(tiny.END_OF_TEXT in y["tokens"] for y in sequences(x))
        assert ends_early or (not x["branches"] and len(x["turns"]) == 5)
    assert lines[0]["grad_norm"] == pytest.approx(plain_gradient_norm(llama, played, 4), rel=1e-3)
    assert all(line["logprob_gap"] < 1e-5 for line in lines) and "eval_reward" in lines[-1]
    assert "the agent sets temperature, which has no effect" in capsys.readouterr().err


def test_forks_and_rewrites_are_trained_in_their_own_contexts_and_replay(llama, tmp_path):
    given = options(rl_agents.forks, rl__reward=[reward(varied)], steps=1)
    (line,) = harness.train(llama, data := tasks(tmp_path), tmp_path / "out", **given)
    played = episodes(tmp_path / "out", 1)
    assert all(len(sequences(x)) >= 3 and x["rewards"].keys() == {"forks", "varied"} for x in played)
    assert line["grad_norm"] == pytest.approx(plain_gradient_norm(llama, played, 4), rel=1e-3)
    assert line["computed_tokens"] < 0.5 * line["tokens"]
    harness.train(llama, data, tmp_path / "again", **given, rl__replay=str(tmp_path / "out"))
    torch.testing.assert_close(harness.weights(tmp_path / "again"), harness.weights(tmp_path / "out"))


@pytest.mark.slow
def test_an_agent_that_fails_in_any_way_costs_only_its_episode(llama, tmp_path):
    faults = {"raises": "KeyError", "blocks": "nor returned within 5 seconds", "dies": "ended with status 3"}
    faults |= {"never ends": "--rl.max-calls", "is silent": "made no call", "praises": "a reward is a number"}
    agent = options(rl_agents.unreliable)["rl__agent"]
    trainer = skylift.Trainer.from_pretrained(llama, rl={"agent": agent, "timeout": 5, "workers": 1, "max_calls": 6})
    try:
        for names in (["dies", "a", "b"], [x for x in [*faults, "a", "b"] if x != "dies"]):
            rows = [{"task": name} for name in names]
            groups = trainer.submit(lambda x: (x.score(own := x.generate(rows)), own)[1], wait=True).result()  # noqa: B023
            for name, (episode,) in zip(names, groups, strict=True):
                assert faults[name] in episode.fault if name in faults else episode.reward is not None
    finally:
        trainer.close()


def test_a_rewritten_history_keeps_the_sampled_tokens_of_what_stays(llama):
    """Qwen3's template drops a thought once the user speaks again, and writes a call's JSON in its own way."""
    template = (Path(trl.__file__).parent / "chat_templates" / "qwen3.jinja").read_text()
    calls = AgentCalls(0, SamplingParams(stop_ids=(tiny.TURN_END,)), 200, 9, False, print)
    with serving.scripted(llama, template, calls) as (client, engine):
        encode, half = engine.tokenizer.encode, engine.tokenizer.encode("é")[:1]
        call = encode('<think>\nOne.\n</think>\n\n<tool_call>{"name":"add","arguments":{}}</tool_call>')
        answer = [*encode("x"), *half, *encode("y")]
        engine.answers += [call, encode("<think>\nTwo.\n</think>\n\n") + answer, "Bye"]
        messages = [{"role": "user", "content": "Hello"}]
        for following in ({"role": "tool", "content": "5"}, {"role": "user", "content": "More"}, None):
            reply = client.chat.completions.create(model="any", messages=messages, tools=TOOLS)
            messages += [reply.choices[0].message, following]
    first, second, third = (job.request.prompt for job in engine.jobs)
    assert second[: len(first) + len(call)] == first + call
    assert "Two." not in engine.tokenizer.decode(third) and json.dumps(answer)[1:-1] in json.dumps(third)
    calls.fill(episode := Episode(0, []), {})
    assert [sum(x.sampled) for x in episode.sequences] == [len(call) + 23 + len(answer) + 2, 4]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["idefics3", "qwen3_vl", "qwen3_5"])
def test_an_agent_may_send_images(saved_once, tmp_path, name):
    pictures = [base64.b64encode(tiny_media.encoded(tiny_media.picture(seed))).decode() for seed in range(4)]
    rows = [{"pictures": [f"data:image/png;base64,{x}" for x in pictures[n : n + 2]]} for n in range(3)]
    data, model = tiny.write_rows(tmp_path / "rows.jsonl", rows), saved_once(tiny_media.save, name)
    lines = harness.train(model, data, tmp_path / "out", **options(rl_agents.looks))
    assert all(x["logprob_gap"] < 1e-5 and x["grad_norm"] > 0 and not x["failed_rewards"] for x in lines)
    assert all(len(x["media"]) == 2 for x in episodes(tmp_path / "out", 1))


@pytest.mark.slow
@pytest.mark.parametrize("more", [{"method": "ppo"}, {"rl__engine": "process"}, {"rl__staleness": 1}], ids=str)
def test_agents_train_under_ppo_in_another_process_and_ahead(llama, tmp_path, more):
    first, _ = harness.train(llama, tasks(tmp_path), tmp_path / "out", **options(rl_agents.forks, **more))
    assert first["logprob_gap"] < 1e-5 and first["grad_norm"] > 0 and not first["failed_rewards"]


@pytest.mark.slow
def test_a_killed_run_resumes_and_uses_each_prompt_once(llama, tmp_path):
    given, data = options(rl_agents.chats, steps=4, checkpoint__every=1), tasks(tmp_path)
    harness.train(llama, data, tmp_path / "whole", **given)
    flags = [f"--{name.replace('__', '.')}={value}" for name, value in given.items() if value != []]
    flags += ["--model", llama, "--data", data, "--output", tmp_path / "out", "--precision=fp32", "--shuffle=false"]
    with subprocess.Popen([sys.executable, "-m", "skylift", "train", *flags]) as process:
        harness.wait_until((tmp_path / "out/rollouts/step-00000002.jsonl").exists, 200)
        process.kill()
    assert not (tmp_path / "out/model").exists()
    harness.train(llama, data, tmp_path / "out", **given)
    asked = [x["question"] for step in range(1, 5) for x in episodes(tmp_path / "out", step) if x["question"]]
    assert sorted(asked) == sorted(f"kite {n} 0" for n in range(12))
    harness.assert_same_run(tmp_path / "out", tmp_path / "whole")


@pytest.mark.slow
def test_an_agent_of_a_published_framework_trains_with_no_network(llama, tmp_path):
    """The example's, on the OpenAI Agents SDK. The benchmarks have what it learns on SmolLM2."""
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"locker": n, "PIN": 9, "asked": "PIN"} for n in range(2)])
    flags = ["--rl.agent", f"{Path(__file__).parents[2] / 'examples/rl_agent.py'}:framework", "--rl.workers", "1"]
    flags += ["--rl.reward", reward(varied), "--rl.group-size", "4", "--rl.max-new-tokens", "6", "--batch-size", "2"]
    flags += ["--model", llama, "--data", rows, "--output", tmp_path / "out", "--precision=fp32", "--method=grpo"]
    subprocess.run([*harness.only_loopback(), sys.executable, "-m", "skylift", "train", *flags], check=True)
    (line,), played = harness.metrics(tmp_path / "out"), episodes(tmp_path / "out", 1)
    assert len(played) == 8 and line["logprob_gap"] < 1e-5 and not line["failed_rewards"]
    assert line["grad_norm"] == pytest.approx(plain_gradient_norm(llama, played, 4), rel=1e-3)
