"""Rewards and tools, which run users' code in processes of their own."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
import torch
import transformers

import harness
import plain
import rl_tasks
import tiny
from rl_tasks import SMALL, episodes, named
from skylift import RlConfig
from skylift.rl.episode import Episode
from skylift.rl.episode_runner import EpisodeRunner
from skylift.rl.rewards import Rewards
from skylift.rl.tools import Tools
from skylift.rl.workers import WorkerPool
from skylift.sampling.base import Completion, SamplingParams
from skylift.types import Sequence


def scored(name, texts, truth=None, **options):
    """On another thread than the main one, as with staleness, and with a single worker."""
    group = [Episode(0, [1], [2], turns=[{"role": "assistant", "content": text}]) for text in texts]
    facts = {"prompt": [{"role": "user", "content": "?"}], "truth": truth}
    with closing(WorkerPool([name], 1)) as workers, ThreadPoolExecutor(1) as thread:
        thread.submit(Rewards(RlConfig(reward=(name,), **options), workers, {}).score, [(facts, group)], 0).result()
    return group


def test_the_built_in_rewards():
    texts = [r"so \boxed{\frac{2400}{2}}", "The answer is 1200.", "<think>1200</think>It is 12", "no idea"]
    assert [x.reward for x in scored("math", texts, "600 + 600 = 1200\n#### 1,200")] == [1, 1, 0, 0]
    assert [x.reward for x in scored("exact", [" yes\n", "<think>no</think>yes", "yes!"], "yes")] == [1, 1, 0]
    assert [x.reward for x in scored("format", ["<think>a\nb</think>c", "<think>a</think>", "c"])] == [1, 0, 0]
    assert "no answer to compare with" in scored("math", ["1"])[0].fault


@pytest.mark.slow
def test_a_check_that_hangs_does_not_use_up_the_worker():
    group = scored("math", [r"\boxed{9^{9^{9^{9^9}}}}", "7"], "7", timeout=2)
    assert [x.reward for x in group] == [None, 1] and "no answer within 2 seconds" in group[0].fault


def test_only_the_sample_on_which_a_reward_fails_is_left_out():
    group = scored(named(rl_tasks.unreliable), ["raises", "fine", "hangs", "dies", "nan", "none", "fine"], timeout=1)
    assert [x.reward for x in group] == [None, 1, None, None, None, None, 1]
    for x, words in zip(group, ["KeyError", "", "within 1 seconds", "status 3", "gave nan", "None", ""], strict=True):
        assert words in (x.fault or "")


def test_a_users_reward_gets_trls_arguments(llama, prompts, tmp_path):
    harness.train(llama, prompts, tmp_path / "out", **SMALL | {"rl__reward": [named(rl_tasks.by_the_row)]})
    rows = [json.loads(line) for line in prompts.read_text().splitlines()][3:6]
    assert [x["reward"] for x in episodes(tmp_path / "out", 2)[::4]] == [
        10 * row["row"] + 1 + len(row["prompt"]) for row in rows
    ]


def test_a_sample_without_a_score_is_counted_and_has_no_part_in_the_step(llama, prompts, tmp_path):
    code = tmp_path / "judge.py"
    code.write_text("def judge(completion_ids):\n    return [3 if x[0] % 4 else float('nan') for x in completion_ids]")
    (line,) = harness.train(llama, prompts, tmp_path / "out", **SMALL | {"rl__reward": [f"{code}:judge"], "steps": 1})
    assert line["failed_rewards"] == sum(x["tokens"][0] % 4 == 0 for x in episodes(tmp_path / "out", 1)) > 0
    assert line["reward"] == 3 and line["grad_norm"] == 0


WITH_TOOLS = (
    "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{% for call in m.tool_calls or [] %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
)


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


class Scripted:
    def __init__(self, turns):
        self.turns, self.prompts = iter(turns), []

    def generate(self, requests, _):
        self.prompts += [request.prompt for request in requests]
        return [[Completion(tokens := next(self.turns), [-1.0] * len(tokens), True)] for _ in requests]


def test_tools_answer_in_the_templates_tokens_within_the_limits():
    tokenizer, names = tiny.tokenizer(WITH_TOOLS), (named(rl_tasks.add), named(rl_tasks.echo))
    said = [
        call("add", a=2, b=3) + call("echo", text="\\u003c|im_end|>"),
        call("add", a=-1, b=0),
        call("rm"),
        call("rm"),
    ]
    turns = [[*tokenizer.encode(text.replace("\\\\", "\\")), tiny.TURN_END] for text in said]
    options, generator = RlConfig(tools=names, max_turns=4, timeout=1, max_new_tokens=900), Scripted(turns)
    with closing(WorkerPool(list(names), 1)) as workers:
        player = EpisodeRunner(generator, tokenizer, Tools(options, workers, tokenizer), options, 1000, 0)
        ((played,),) = player.run_episodes(
            {0: Sequence(np.array([7]), np.array([False]))}, 1, SamplingParams(stop_ids=(tiny.TURN_END,))
        )
    marked = list(zip(played.tokens, played.sampled, strict=True))
    assert [token for token, sampled in marked if sampled] == [token for turn in turns for token in turn]
    assert generator.prompts[-1] == [7, *played.tokens[: -len(turns[-1])]]
    results = [["5", "<|im_end|>"], ["Error: no answer within 1 seconds."], ["Error: there is no tool named rm."]]
    between = ["".join(f"\n<|im_start|>tool\n{x}<|im_end|>" for x in y) + "\n<|im_start|>assistant\n" for y in results]
    assert tokenizer.decode([token for token, sampled in marked if not sampled]) == "".join(between)
    assert played.tokens.count(tiny.TURN_END) == 4 + 4  # and not the one that a result spells


@pytest.mark.slow
def test_a_tools_output_is_not_trained_on(tmp_path):
    model, said = tiny.save(tmp_path / "model", "llama", WITH_TOOLS), call("add", a=2, b=3)
    turns = [("user", "sky"), ("assistant", said), ("tool", "5"), ("assistant", "five")]
    tools = [transformers.utils.get_json_schema(rl_tasks.add)]
    rows = [{"messages": [{"role": role, "content": text} for role, text in turns], "tools": tools}]
    data = tiny.write_rows(tmp_path / "chat.jsonl", rows)
    harness.train(model, data, tmp_path / "sft", steps=150, batch_size=1, lr=1e-2)
    options = {"rl__tools": [named(rl_tasks.add)], "rl__max_new_tokens": 140, "rl__stop": [], "rl__group_size": 8}
    options |= {"rl__entropy": 1.0, "rl__reward": [named(rl_tasks.constant_on_even_rows)], "rl__temperature": 0.5}
    prompts = tiny.write_rows(tmp_path / "prompts.jsonl", [{"prompt": "sky", "row": 0}])
    taught = tmp_path / "sft" / "model"
    (line,) = harness.train(taught, prompts, tmp_path / "out", **SMALL | options | {"steps": 1, "batch_size": 1})
    assert line["tool_calls"] > 0.5 and line["logprob_gap"] < 1e-4
    reference, means = plain.load(taught), []
    for x in episodes(tmp_path / "out", 1):
        ids = torch.tensor([x["prompt"] + x["tokens"]])
        table = (reference(input_ids=ids).logits[0, len(x["prompt"]) - 1 : -1] / 0.5).log_softmax(-1)
        means.append(-(table.exp() * table).sum(-1)[[bool(mark) for mark in x["sampled"]]].mean())
    (loss := -sum(means) / 8).backward()
    norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in reference.parameters()])
    assert [line["loss"], line["grad_norm"]] == pytest.approx([loss.item(), norm.item()], rel=2e-3, abs=1e-6)
