"""`skylift eval` on a chat file, against plain transformers on one chat at a time."""

import json

import pytest
import torch
import transformers

import harness
import tiny


def test_the_loss_and_token_accuracy_are_those_of_plain_transformers(llama, cli, tmp_path):
    rows = tiny.chat_rows(12)
    turns = [
        [{"role": "user", "content": x["prompt"]}, {"role": "assistant", "content": x["completion"]}] for x in rows
    ]
    chats = [sum(turns[start : start + count], []) for start, count in ((0, 1), (1, 3), (4, 2), (6, 6))]  # noqa: RUF017
    file = tiny.write_rows(tmp_path / "chats.jsonl", [{"messages": chat} for chat in chats])
    (*_, logged) = harness.train(llama, file, tmp_path / "run", steps=8, lr=1e-2, eval_data=[file])
    model, tokenizer = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "run" / "model"), tiny.tokenizer()
    logprobs, correct = [], []
    for chat in chats:
        for end in range(2, len(chat) + 1, 2):
            prompt = tokenizer.encode(
                tokenizer.apply_chat_template(chat[: end - 1], tokenize=False, add_generation_prompt=True)
            )
            answer = [*tokenizer.encode(chat[end - 1]["content"]), tiny.TURN_END]
            table = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
            logprobs += table[range(len(answer)), answer].tolist()
            correct += (table.argmax(-1) == torch.tensor(answer)).tolist()
    flags = "--model", tmp_path / "run" / "model", "--precision", "fp32"
    status, output, _ = cli("eval", *flags, "--data", file, "--output", tmp_path / "scores")
    found = json.loads((tmp_path / "scores" / "results.json").read_text())["overall"]
    assert status == 0 and f"{found['loss']:.4f}" in output and (found["chats"], found["tokens"]) == (4, len(correct))
    assert found["loss"] == pytest.approx(-sum(logprobs) / len(logprobs), rel=1e-5) == logged["eval_loss"]
    assert 0 < found["token_accuracy"] == pytest.approx(sum(correct) / len(correct))
    (tmp_path / "text.txt").write_text("some text")
    assert "Use --task perplexity" in cli("eval", *flags, "--data", tmp_path / "text.txt")[2]
    prompts = tiny.write_rows(tmp_path / "prompts.jsonl", [{"prompt": "Why?"}])
    assert cli("eval", *flags, "--data", prompts)[0] == 1
