"""GRPO teaches SmolLM2 a task of two turns, through an agent that knows only OpenAI's API.

    python examples/rl_agent.py [plain|framework]

The user names a locker and a PIN, and then asks for one of them. The reward is for that number without the other.
`framework` plays the same episodes with the OpenAI Agents SDK, which needs `pip install openai-agents`.
"""

import json
import random
import sys
from pathlib import Path

import openai

SYSTEM = "Be very brief."


def turns(row):
    return f"My locker is {row['locker']} and my PIN is {row['PIN']}.", f"What is my {row['asked']}?"


def reward(row, answer):
    right, other = (str(row[name]) for name in sorted(("locker", "PIN"), key=lambda name: name != row["asked"]))
    return float(right in answer and other not in answer)


async def plain(row, base_url, api_key, model):
    messages = [{"role": "system", "content": SYSTEM}]
    async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        for text in turns(row):
            messages.append({"role": "user", "content": text})
            reply = await client.chat.completions.create(model=model, messages=messages)
            messages.append({"role": "assistant", "content": reply.choices[0].message.content})
    return reward(row, messages[-1]["content"])


async def framework(row, base_url, api_key, model):
    import agents

    agents.set_tracing_disabled(True)  # It would send every episode to OpenAI.
    async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        agent = agents.Agent("clerk", instructions=SYSTEM, model=agents.OpenAIChatCompletionsModel(model, client))
        history = []
        for text in turns(row):
            result = await agents.Runner.run(agent, [*history, {"role": "user", "content": text}])
            history = result.to_input_list()
    return reward(row, result.final_output)


def main(name="plain"):
    import skylift

    folder, draw = Path(f"out-agent-{name}"), random.Random(0)
    folder.mkdir(exist_ok=True)
    numbers = draw.sample(range(100, 1000), 2 * 72)  # No held-out task has a number that training has seen.
    rows = [{"locker": numbers.pop(), "PIN": numbers.pop(), "asked": ("locker", "PIN")[n % 2]} for n in range(72)]
    for file, part in (("train.jsonl", rows[24:]), ("held-out.jsonl", rows[:24])):
        (folder / file).write_text("".join(json.dumps(row) + "\n" for row in part))
    rl = skylift.RlConfig(agent=f"{__file__}:{name}", max_new_tokens=12, workers=1)
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    files = {"data": folder / "train.jsonl", "eval_data": folder / "held-out.jsonl"}

    def held_out_reward(sampler):
        sampler.score(groups := sampler.generate(rows[:24], temperature=0.0))
        return skylift.rollout_metrics(groups)["reward"]

    untrained = skylift.Trainer.from_pretrained(model, rl=rl)
    print(f"Before: held out {untrained.submit(held_out_reward, wait=True).result():.2f}", flush=True)
    untrained.close()
    options = {"method": "grpo", "batch_size": 4, "steps": 5, "lr": 2e-5}
    skylift.train(skylift.Config(model=model, output=folder / "run", rl=rl, **files, **options))
    for line in map(json.loads, (folder / "run" / "metrics.jsonl").read_text().splitlines()):
        held = f", held out {line['eval_reward']:.2f}" if "eval_reward" in line else ""
        print(f"Step {line['step']}: reward {line['reward']:.2f}, logprob_gap {line['logprob_gap']:.0e}{held}")


if __name__ == "__main__":
    main(*sys.argv[1:])
