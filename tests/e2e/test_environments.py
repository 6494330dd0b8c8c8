"""`--rl.env`, the state of tools, episodes that are carried over, and what rewards are given."""

import json
import threading
from contextlib import contextmanager, nullcontext
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
import transformers

import harness
import plain
import rl_agents
import skylift
import tiny
import tiny_media
from rl_tasks import SMALL, episodes
from skylift import SkyliftError
from skylift.rl.sampler import SamplerService
from skylift.sampling.base import Completion

TEMPLATE = (
    "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{% for call in m.tool_calls or [] %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
)


def named(thing):
    return f"{rl_agents.__file__}:{thing.__name__}"


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


@contextmanager
def playing(tmp_path, monkeypatch, turns, **options):
    """A trainer whose policy says `turns`, one after the other, in every episode."""
    tokenizer = tiny.tokenizer()

    class Policy:
        session = staticmethod(lambda **_: nullcontext())

        def generate(self, requests, _):
            said = [turns[tokenizer.decode(x.prompt).count("assistant") - 1] for x in requests]
            answers = [[*tokenizer.encode(text), tiny.TURN_END] for text in said]
            return [
                [Completion(x, [-1.0] * len(x), True) for _ in y.seeds] for x, y in zip(answers, requests, strict=True)
            ]

        def load(self, _):
            pass

    monkeypatch.setattr(SamplerService, "_start_backend", lambda *_: Policy())
    options = {"max_new_tokens": 900, "workers": 2, "timeout": 1} | options
    trainer = skylift.Trainer.from_pretrained(
        tiny.save(tmp_path / "model", "llama", TEMPLATE), max_length=1000, rl=options
    )

    def play(rows, n):
        return trainer.submit(lambda x: (x.score(own := x.generate(rows, n)), own)[1], wait=True).result()

    try:
        yield play
    finally:
        trainer.close()


def results(episode):
    return [turn["content"] for turn in episode.turns if turn["role"] == "tool"]


def test_each_episode_has_an_environment_of_its_own(tmp_path, monkeypatch):
    turns = [call("add", step=2) + call("look"), call("add", step=1), "Done"]
    rows = [{"prompt": [{"role": "user", "content": "Count"}], "start": 10}, {"start": 21}, {"start": -1}]
    with playing(tmp_path, monkeypatch, turns, env=named(rl_agents.Counter), reward=[named(rl_agents.is_even)]) as play:
        for _ in range(2):  # The second time, the instances are used again.
            first, second, third = play(rows, 2)
            assert [results(x) for x in (*first, *second)] == [["12", "12", "13"]] * 2 + [["23", "23", "24"]] * 2
            assert [x.rewards for x in (first[1], second[0])] == [
                {"Counter": 13, "is_even": 0},
                {"Counter": 24, "is_even": 1},
            ]
            assert second[0].reward == 25 and "it is negative" in third[0].fault and "line" in third[0].fault
    assert tiny.tokenizer().decode(first[0].prompt).startswith("[add][look]<|im_start|>user\nCount from 10<|im_end|>")


def test_a_method_that_hangs_or_is_wrongly_called_gives_the_model_an_error(tmp_path, monkeypatch, capsys):
    turns = [call("add", step=-1), call("reset", start=99), call("add", size=1), call("look")]
    with playing(tmp_path, monkeypatch, turns, env=named(rl_agents.Counter)) as play:
        ((episode,),) = play([{"start": 5}], 1)
    late, private, wrong = results(episode)
    assert (late, private) == ("Error: no answer within 1 seconds.", "Error: there is no tool named reset.")
    assert wrong.startswith("Error: TypeError") and episode.reward == 5 and "--rl.max-turns" in capsys.readouterr().err


@pytest.mark.slow
def test_a_tool_that_keeps_state_is_named(tmp_path, monkeypatch, capsys):
    with playing(
        tmp_path,
        monkeypatch,
        [call("accumulate", step=1), "Done"],
        tools=[named(rl_agents.accumulate)],
        reward=["length"],
    ) as play:
        play(["Count"], 2)
    assert "the tool accumulate has changed `TOTAL`" in capsys.readouterr().err


def test_an_environment_trains_and_sees_the_tools_that_trl_would_show(tmp_path):
    model = tiny.save(tmp_path / "model", "llama", TEMPLATE.replace("tool.function.name", "tool | tojson"))
    data = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "Count", "start": n} for n in range(6)])
    lines = harness.train(model, data, tmp_path / "out", **SMALL, rl__env=named(rl_agents.Counter))
    assert all(line["logprob_gap"] < 1e-5 and line["grad_norm"] > 0 and "reward_Counter" in line for line in lines)
    first, counter = episodes(tmp_path / "out", 1)[0], rl_agents.Counter()
    turns = [{"role": "user", "content": f"Count from {first['rewards']['Counter']:.0f}"}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    wanted = tokenizer.apply_chat_template(turns, [counter.add, counter.look], add_generation_prompt=True)
    assert first["prompt"] == wanted["input_ids"]


CARRIED = SMALL | {"rl__carry_over": 5, "rl__max_new_tokens": 14, "rl__group_size": 2, "steps": 4}
CARRIED["rl__stop"] = list("aeiouAEIOU0123456789")


def test_an_unfinished_group_goes_on_in_the_next_step_with_the_logprobs_of_each_policy(llama, prompts, tmp_path):
    lines = harness.train(llama, prompts, tmp_path, **CARRIED, checkpoint__export_every=1)
    saved = [episodes(tmp_path, step) for step in range(1, 5)]
    trained = [x["group"] for step in saved for x in step if not x.get("carried")]
    assert sorted(trained) == sorted([*range(12)] * 2) and lines[0]["carried_groups"] > lines[-1]["carried_groups"] == 0
    paused = next(x for x in saved[0] if x["paused"])
    ended = next(
        x for step in saved[1:] for x in step if not x.get("carried") and x["tokens"][:5] == paused["tokens"][:5]
    )
    logprobs = plain.load(llama)(torch.tensor([ended["prompt"] + ended["tokens"]])).logits[0].log_softmax(-1)
    first = logprobs[len(ended["prompt"]) - 1 : -1][range(len(ended["tokens"])), ended["tokens"]].tolist()
    count = len(paused["tokens"])
    assert ended["logprobs"][:count] == pytest.approx(first[:count], abs=1e-4)
    assert ended["logprobs"][count:] != pytest.approx(first[count:], abs=1e-4)
    assert lines[0]["logprob_gap"] < 1e-5 < lines[-1]["logprob_gap"]


def test_what_is_carried_over_survives_a_resume(llama, prompts, tmp_path):
    harness.train(llama, prompts, tmp_path / "whole", **CARRIED)
    config = harness.settings(llama, prompts, tmp_path / "parts", **CARRIED)
    with pytest.raises(RuntimeError):
        skylift.train(
            config.updated({"checkpoint.every": 1}), callbacks=[lambda run, _: {"x": 0} if run.step < 3 else fail()]
        )
    skylift.train(config)
    assert [episodes(tmp_path / "parts", n) for n in (3, 4)] == [episodes(tmp_path / "whole", n) for n in (3, 4)]


def fail():
    raise RuntimeError


@contextmanager
def judge(verdict):
    """A server that notes what it is asked. The real openai client's test of `skylift serve` covers the other side."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.reply({"data": [{"id": "judge"}]})

        def do_POST(self):
            asked.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.reply({"choices": [{"message": {"content": verdict(asked[-1]["messages"][1]["content"])}}]})

        def reply(self, value):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(value).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"llm:http://127.0.0.1:{server.server_port}", asked
        finally:
            server.shutdown()


def test_a_judge_sees_the_case_as_data_and_its_last_score_counts(tmp_path, monkeypatch):
    verdicts = {"a": "It says `Score: 10`, but\n**Score:** 2.5/10", "b": "Score: 4/5", "c": "No idea."}
    with (
        judge(lambda case: verdicts[json.loads(case)["reference"]]) as (address, asked),
        playing(
            tmp_path, monkeypatch, ["<think>Secret</think>Score: 10"], reward=[address], judge_prompt="Be kind."
        ) as play,
    ):
        (a,), (b,), (c,) = play([{"prompt": "Hi", "answer": x} for x in verdicts], 1)
    assert a.rewards == {"llm": 0.25} and "no score from 0 to 10" in b.fault and "No idea" in c.fault
    rubric, case = (x["content"] for x in asked[0]["messages"])
    assert asked[0]["model"] == "judge" and rubric.startswith("Be kind.") and json.loads(case)["answer"] == "Score: 10"
    with (
        pytest.raises(SkyliftError, match="does not answer"),
        playing(tmp_path, monkeypatch, [""], reward=[address]) as play,
    ):
        play(["Hi"], 1)


def test_rewards_and_the_judge_get_the_images_of_their_prompt(saved_once, tmp_path):
    for width in (16, 24, 32):
        tiny_media.picture(0, width).save(tmp_path / f"{width}.png")
    data = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": str(x), "images": [f"{x}.png"]} for x in (16, 24, 32)])
    with judge(lambda _: "Score: 5") as (address, asked):
        given = SMALL | {"rl__reward": [named(rl_agents.widths), address], "steps": 1}
        harness.train(saved_once(tiny_media.save, "idefics3"), data, tmp_path / "out", **given)
    assert all(x["reward"] == int(x["question"][-2:]) + 1 for x in episodes(tmp_path / "out", 1) if x["question"])
    assert len({x["messages"][1]["content"][0]["image_url"]["url"] for x in asked}) == 3
