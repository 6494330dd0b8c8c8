"""Two real runs that must learn: pretraining from random weights, and DPO judged on pairs that it never saw.

python benchmarks/learning.py pretrain dpo
"""

import argparse
import json
import math
import re
import tempfile
from collections import Counter
from pathlib import Path

import tokenizers
import transformers

import skylift
import workloads


def validations(folder, **options):
    skylift.train(skylift.Config(output=folder / "run", precision="fp32", **options))
    lines = map(json.loads, (folder / "run" / "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if "eval_loss" in line]


def pretrain(data, folder):
    text = data / "shakespeare" / "input.txt"
    backend = tokenizers.ByteLevelBPETokenizer()
    backend.train([str(text)], vocab_size=512, special_tokens=["<|end|>"], show_progress=False)
    backend.save(str(folder / "tokenizer.json"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"), eos_token="<|end|>")
    tokenizer.save_pretrained(folder / "small")
    sizes = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 4, "num_attention_heads": 4}
    transformers.LlamaConfig(vocab_size=512, eos_token_id=0, **sizes).save_pretrained(folder / "small")
    options = {"steps": 300, "batch_size": 24, "max_length": 128, "lr": 5e-3, "optim": {"name": "muon", "warmup": 20}}
    source = {"files": text, "validation": 0.05}
    lines = validations(folder, model=folder / "small", data=source, method="pretrain", **options)
    counts = Counter(backend.encode(text.read_text()).ids)
    entropy = -sum(count / counts.total() * math.log(count / counts.total()) for count in counts.values())
    print(f"unigram entropy {entropy:.3f}")
    for line in lines:
        print(f"step {line['step']}: validation loss {line['eval_loss']:.3f}")


def dpo(data, folder):
    """The preference is for the shorter answer: an Alpaca answer's first sentence over its first two."""
    pairs = {}
    for row in workloads.alpaca(data, None):
        question, sentences = row["prompt"][0]["content"], re.split(r"(?<=[a-z]\.) ", row["completion"][0]["content"])
        if len(sentences) > 1 and len(question + sentences[0] + sentences[1]) < 400:
            pairs[question] = {"prompt": question, "chosen": sentences[0], "rejected": " ".join(sentences[:2])}
    (folder / "pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs.values()))
    options = {"steps": 12, "batch_size": 8, "lr": 5e-6, "eval_every": 4, "optim": {"warmup": 4}}
    source = {"files": folder / "pairs.jsonl", "validation": 48}
    for line in validations(folder, model="HuggingFaceTB/SmolLM2-135M-Instruct", data=source, method="dpo", **options):
        print(
            f"step {line['step']}: held-out loss {line['eval_loss']:.3f}, "
            f"accuracy {line['eval_reward_accuracy']:.2f}, margin {line['eval_reward_margin']:.2f}"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=("pretrain", "dpo"))
    parser.add_argument("--data", type=Path, default=Path("../shared/data"), help="holds shakespeare/, llama-factory/")
    options = parser.parse_args()
    for name in options.names:
        with tempfile.TemporaryDirectory() as folder:
            {"pretrain": pretrain, "dpo": dpo}[name](options.data, Path(folder))


if __name__ == "__main__":
    main()
