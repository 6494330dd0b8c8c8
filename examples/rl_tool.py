"""GRPO teaches SmolLM2 to call a tool for products that it cannot work out.

SmolLM2 has never seen a tool call, so a short fine-tuning shows it one in a third of its examples. RL then finds that
calling pays.
"""

import json
import random
from pathlib import Path

FOLDER = Path("out-tool")
TEMPLATE = (  # SmolLM2's own has no place for tools
    "{% for tool in tools or [] %}Tool: {{ tool.function.name }}{{ '\\n' }}{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{% for call in m.tool_calls or [] %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
)


def times(a: int, b: int) -> int:
    """Multiply two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return int(a) * int(b)


def chat(generator, calls):
    a, b = generator.randrange(100, 1000), generator.randrange(100, 1000)
    call = {"type": "function", "function": {"name": "times", "arguments": {"a": a, "b": b}}}
    aside = [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": str(a * b)}]
    return [{"role": "user", "content": f"{a} * {b}?"}, *aside * calls, {"role": "assistant", "content": str(a * b)}]


def write(name, chats):
    tools = [{"type": "function", "function": {"name": "times"}}]
    (FOLDER / name).write_text("".join(json.dumps({"messages": turns, "tools": tools}) + "\n" for turns in chats))
    return FOLDER / name


def main():
    import skylift

    FOLDER.mkdir(exist_ok=True)
    generator = random.Random(0)
    (FOLDER / "template.jinja").write_text(TEMPLATE)
    shown = write("shown.jsonl", [chat(generator, calls=n % 3 == 0) for n in range(96)])
    data = skylift.DataConfig(files=[shown], chat_template=str(FOLDER / "template.jinja"))
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = skylift.train(skylift.Config(model=model, data=data, output=FOLDER / "sft", batch_size=6, lr=1e-4))
    # RL takes a chat up to its last turn as the prompt, and that turn as the answer to compare with.
    training, held_out = (write(x, [chat(generator, calls=False) for _ in range(32)]) for x in ("a.jsonl", "b.jsonl"))
    rl = skylift.RlConfig(reward=["exact"], tools=[f"{__file__}:times"], max_new_tokens=64, max_turns=2)
    options = {"method": "grpo", "batch_size": 2, "steps": 8, "eval_every": 4, "lr": 3e-5}
    skylift.train(
        skylift.Config(model=model, data=training, eval_data=held_out, output=FOLDER / "rl", rl=rl, **options)
    )
    for line in map(json.loads, (FOLDER / "rl" / "metrics.jsonl").read_text().splitlines()):
        held = f"; held out, {line['eval_reward']:.0%} right" if "eval_reward" in line else ""
        print(f"Step {line['step']}: {line.get('tool_calls', 0):.0%} call the tool, {line['reward']:.0%} right{held}")


if __name__ == "__main__":
    main()
