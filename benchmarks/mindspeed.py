"""What `skylift mindspeed` makes of the PyTorch scripts in a checkout of MindSpeed-LLM. No shell runs them.

python benchmarks/mindspeed.py CHECKOUT [--parts counts steps tests test-steps walk-through]
"""

import argparse
import contextlib
import io
import json
import math
import os
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from itertools import pairwise
from pathlib import Path

import pyarrow
import pyarrow.parquet
import safetensors.torch
import tokenizers
import torch
import transformers
import yaml

from skylift.cli.main import run
from skylift.config.values import build, flatten
from skylift.distributed.layout_rules import LayoutRules
from skylift.errors import SkyliftError
from skylift.mindspeed import benchmark_mode, shell
from skylift.mindspeed.entry_points import translate_command
from skylift.mindspeed.flags import Invocation
from skylift.mindspeed.translate import UNFINISHED, render, translate
from skylift.models.support import ModelCapabilities, no_packing_reason_from_config

# Billions of parameters, as the makers round them, by a pattern of the script's path. A count within 0.5% agrees.
PUBLISHED = {
    "deepseek2_lite/": 15.7,
    "deepseek3/|deepseek32/": 671,
    "deepseek4_flash/": 284,
    "gemma2_9b": 9.24,
    "gemma2_27b": 27.2,
    "glm45-air/": 106,
    "glm45/": 355,
    "glm5/|glm52/": 744,
    "hunyuan3/": 295,
    "llama2_13b": 13.0,
    "longcat/": 560,
    "magistral/": 23.6,
    "minimax27/": 229,
    "phi35_mini": 3.82,
    "phi35_moe": 41.9,
    "qwen25_72b": 72.7,
    "qwen25_7b": 7.61,
    "qwen3_0point6b": 0.596,
    "qwen3_1point7b": 1.72,
    "qwen3_4b": 4.02,
    "qwen3_8b": 8.19,
    "qwen3_14b": 14.8,
    "qwen3_32b": 32.8,
    "qwen3_30b": 30.5,
    "qwen3_235b": 235,
    "qwen3_480b": 480,
    "qwen3_(coder_)?next/": 80,
    "seed_oss/": 36.2,
    "kimi2/": 1030,
}
NOT_IN_TRANSFORMERS = "ling_v2/|plm/|gated_deltanet/"
PARTS = ("counts", "steps", "tests", "test-steps", "walk-through")
TRAINS = r"\b(pretrain_\w+|posttrain_gpt|train_fsdp2)\.py"
SMALL = {
    "hidden-size": 64, "ffn-hidden-size": 64, "num-attention-heads": 4, "num-query-groups": 2, "kv-channels": 16,
    "num-layers": 4, "vocab-size": 512, "padded-vocab-size": 512, "num-experts": 8, "num-zero-experts": 2,
    "moe-router-topk": 2, "moe-ffn-hidden-size": 16, "moe-intermediate-size": 16,
    "moe-shared-expert-intermediate-size": 16, "moe-router-num-groups": 2, "moe-router-group-topk": 1,
    "q-lora-rank": 16, "kv-lora-rank": 16, "qk-head-dim": 16, "qk-pos-emb-head-dim": 8, "v-head-dim": 16,
    "o-lora-rank": 16, "o-groups": 2, "index-head-dim": 16, "index-topk": 16, "linear-key-head-dim": 8,
    "linear-value-head-dim": 8, "linear-num-key-heads": 2, "linear-num-value-heads": 4, "seq-length": 48,
    "global-batch-size": 2, "train-iters": 1, "lr-decay-iters": 1, "workers": 1, "first-k-dense-replace": 1,
    "fix-sub-seq-length": 16,
}  # fmt: skip
# A CPU has nowhere to swap to, and there is one process.
LEFT_OUT = r"torchrun\.|.*-parallel-size|noop-layers|num-layer-list|.*virtual-pipeline|schedules|swap-|load$|lora-load"


def meta_model(flags, translations):
    """The model that the printed config describes."""
    fields = yaml.safe_load(render(flags, translations, Path()))["model_config"]
    config = transformers.AutoConfig.for_model(translations[-1].model_type, **fields, pad_token_id=None)
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config)


def parameter_count(flags, translations):
    return sum(parameter.numel() for parameter in meta_model(flags, translations).parameters())


def layout_fault(flags, translations):
    """What the start of a run would say against the script's layout. A translation does not check that."""
    config, model = build(flatten(translations[-1].options)), meta_model(flags, translations)
    capabilities = ModelCapabilities(no_packing_reason_from_config(model.config, config.max_length))
    try:
        LayoutRules(model, capabilities, False).layout(config.parallel, flags.invocation.world_size, suggest=False)
    except SkyliftError as error:
        return str(error)
    return None


def unaccounted(path, *commands):
    """The flags in the text that the translation says nothing of, found without its reader of scripts."""
    text = re.sub(r"(^|\s)(#|ray ).*", "", path.read_text())
    mentioned = {flag.spelling for flags in commands for flag, _, _ in flags.translations()}
    mentioned |= set(re.findall(r"(--\S+) is in a branch", notes := " ".join(commands[0].notes)))
    for name in re.findall(r"the flags in \$(\w+)", notes):
        mentioned |= set(re.findall(r"--[\w.:-]+", re.search(rf'{name}=(".*?"|\(.*?\))', text, re.DOTALL)[1]))
    return set(re.findall(r"(?<![\w-])--[a-z][\w.:-]*", text)) - mentioned


def fault_of(flags):
    if refused := [f"{flag.spelling} ({why})" for flag, status, why in flags.translations() if status == "refused"]:
        return "refused: " + "; ".join(refused)
    return next((note for note in flags.notes if note.startswith(UNFINISHED)), "")


def outcome_of(name, flags, translations, counts):
    if fault := fault_of(flags):
        return fault
    if "hidden-size" not in flags:
        return "translated"
    size = next((size for pattern, size in PUBLISHED.items() if re.search(pattern, name)), None)
    if size is None:
        return "translated"
    key = json.dumps([translations[-1].model_type, translations[-1].options["model_config"]])
    counts[key] = counts.get(key) or parameter_count(flags, translations) / 1e9
    return "published count" if abs(counts[key] / size - 1) <= 0.005 else f"{counts[key]:.1f}B, published as {size}B"


def save_tokenizer(folder):
    """One token for each byte."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({symbol: id for id, symbol in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = tokenizers.pre_tokenizers.ByteLevel(False), tokenizers.decoders.ByteLevel()
    template = "{% for m in messages %}{{ m.content }}{{ eos_token if m.role == 'assistant' else ': ' }}{% endfor %}"
    arguments = {"tokenizer_object": backend, "eos_token": "<|endoftext|>", "chat_template": template}
    transformers.PreTrainedTokenizerFast(**arguments).save_pretrained(folder)


def step(flags, translations, folder):
    """The loss of one step of the script's own command, with smaller sizes and random weights."""
    method, words = translations[0].options["method"], []
    for flag, _, _ in flags.translations():
        values = [str(min(SMALL[flag.name], int(flag.text)))] if flag.name in SMALL else flag.values
        if flag.name in ("long-factor", "short-factor"):
            values = [",".join(flag.text.split(",")[:8])]
        words += [] if re.match(LEFT_OUT, flag.name) else [flag.spelling, *values]
    answers = {"pretrain": {"text": "1 2 3 " * 30}, "sft": {"prompt": "1", "completion": "2 3"}}
    row = answers.get(method, {"prompt": "1", "chosen": "2", "rejected": "3"})
    (folder / "rows.jsonl").write_text((json.dumps(row) + "\n") * 64)
    save_tokenizer(folder / "model")
    for name, path in {"--tokenizer-name-or-path": "model", "--data-path": "rows.jsonl", "--save": "run"}.items():
        words += [name, str(folder / path)]
    entry = "pretrain_gpt.py" if method == "pretrain" else "posttrain_gpt.py"
    _, (shrunk,) = translate_command([shell.Word(word) for word in words], Invocation(entry))
    config = transformers.AutoConfig.from_pretrained(shrunk.options["model"])
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / "model")
    with contextlib.redirect_stderr(said := io.StringIO()):
        if run(["mindspeed", entry, *words, "--load", str(folder / "model")]):
            raise SkyliftError(said.getvalue().partition("skylift: error: ")[2].strip())
    return json.loads((folder / "run" / "metrics.jsonl").read_text().splitlines()[0])["loss"]


def steps(results):
    """One script of each kind: by family, method, use of LoRA and of fp8, and benchmark mode."""
    kinds = {}
    for name, (_, translations) in results.items():
        last = translations[-1]
        if last.command == "train" and last.model_type and last.options["method"] in ("pretrain", "sft", "dpo"):
            uses = [key in last.options for key in ("lora.rank", *benchmark_mode.OPTIONS)]
            kinds.setdefault((last.model_type, last.options["method"], last.options["precision"] == "fp8", *uses), name)
    taken = 0
    for name in kinds.values():
        with tempfile.TemporaryDirectory() as folder:
            os.environ["SKYLIFT_CACHE"] = folder
            try:
                loss = step(*results[name], Path(folder))
                taken += math.isfinite(loss)
                print(f"  {name}: loss {loss:.3f}", flush=True)
            except SkyliftError as error:
                print(f"  {name}: {error}", flush=True)
    print(f"{taken} of {len(kinds)} shrunk scripts took a step")


def walk_through(folder):
    """The commands of tests/0day/glm4-9b-0414, with smaller sizes, our paths, and 4 processes at TP 2 and PP 2."""
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 4, "head_dim": 16, "vocab_size": 512}
    ids = {"pad_token_id": None, "eos_token_id": 256}
    config = transformers.Glm4Config(**sizes, **ids, num_attention_heads=4, rms_norm_eps=1e-5)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder / "hf")
    save_tokenizer(folder / "hf")
    rows = [{"instruction": f"Add {n}.", "input": "1", "output": f"{n + 1}"} for n in range(200)]
    rows = [row | {"text": " ".join(row.values())} for row in rows]  # the columns of Alpaca's file
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "alpaca.parquet")
    for split, count in (("dev", 5), ("test", 4)):
        (folder / "mmlu" / split).mkdir(parents=True)
        (folder / "mmlu" / split / f"algebra_{split}.csv").write_text(
            "".join(f"{n}+0,{n},7,8,9,A\n" for n in range(count))
        )
    small = SMALL | {"train-iters": 10, "lr": 1e-2, "max-new-tokens": 8, "tokenizer-name-or-path": "hf"}
    small |= {
        "pipeline-model-parallel-size": 2,
        "target-pipeline-parallel-size": 2,
        "data-path": "alpaca_text_document",
    }
    stages = [
        ("ckpt*hf2mcore*", {"load-dir": "hf", "save-dir": "mcore"}),
        ("data_convert*", {"input": "alpaca.parquet", "output-prefix": "alpaca"}),
        ("pretrain*", {"load": "mcore", "save": "trained"}),
        ("generate*", {"load": "trained"}),
        ("evaluate*", {"load": "trained", "task-data-path": "mmlu/test", "seq-length": 512}),
        ("ckpt*mcore2hf*", {"load-dir": "trained", "save-dir": "trained-hf"}),
        ("ckpt*mcore2hf*", {"load-dir": "mcore", "save-dir": "hf-again"}),
    ]
    scripts = Path("tests/0day/glm4-9b-0414").absolute()
    os.environ["SKYLIFT_CACHE"] = str(folder / "cache")
    os.chdir(folder)
    for pattern, own in stages:
        (script,) = scripts.glob(pattern)
        command = next(
            [x.text for x in c] for c in shell.read(script, {}).commands if c[0].text in ("python", "torchrun")
        )
        at = next(index for index, word in enumerate(command) if word.endswith(".py"))
        words = [
            str((small | own).get(flag[2:], word)) if flag[:2] == "--" else word
            for flag, word in pairwise(command[at:])
        ]
        whole = ["mindspeed", command[at], *words]
        if command[0] == "torchrun":
            ranks = f"--standalone --local-addr 127.0.0.1 --nproc-per-node {4 if 'pretrain' in command[at] else 2}"
            launcher = [sys.executable, "-m", "torch.distributed.run", *ranks.split(), "-m", "skylift"]
            status = subprocess.run(launcher + whole, input=b"Add 3.\n").returncode
        else:
            status = run(whole)
        print(f"{script.name}: status {status}", flush=True)
        if status:
            sys.exit(status)
    losses = [json.loads(line)["loss"] for line in (folder / "trained/metrics.jsonl").read_text().splitlines()]
    print(f"loss {losses[0]:.2f} at step 1, {losses[-1]:.2f} at step {len(losses)}")
    for first, second in (("hf", "hf-again"), ("trained/model", "trained-hf")):
        left, right = (weights(folder / name) for name in (first, second))
        print(f"{second} equals {first}: {left.keys() == right.keys() and all(left[x].equal(right[x]) for x in left)}")


def weights(folder):
    return {name: x for file in folder.glob("*.safetensors") for name, x in safetensors.torch.load_file(file).items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    os.chdir(options.checkout)
    if {"counts", "steps"}.intersection(options.parts):
        results = survey()
    if "steps" in options.parts:
        steps(results)
    if {"tests", "test-steps"}.intersection(options.parts):
        results = survey_tests()
    if "test-steps" in options.parts:
        steps(results)
    if "walk-through" in options.parts:
        with tempfile.TemporaryDirectory() as folder:
            walk_through(Path(folder))


def survey():
    paths = sorted(path for path in Path("examples").rglob("*.sh") if "mindspore" not in path.parts)
    outcomes, counts, results, statuses, dropped = defaultdict(list), {}, {}, defaultdict(int), {}
    for path in paths:  # any error but Skylift's own is a crash, and ends the report
        name, text = path.relative_to("examples").as_posix(), path.read_text()
        group = "an architecture" if re.search("--hidden-size|rlhf_gpt", text) else "no architecture"
        group += " that transformers lacks" * (group[0] == "a" and bool(re.search(NOT_IN_TRANSFORMERS, name)))
        try:
            ((flags, translations),) = translate(path)
        except SkyliftError as error:
            outcomes[group, "error: " + re.sub(r"^\S+( line \d+:)? |: \S+\.py, .*", "", str(error))].append(name)
            continue
        outcomes[group, outcome := outcome_of(name, flags, translations, counts)].append(name)
        results |= {} if outcome.startswith("refused") else {name: (flags, translations)}
        dropped |= {name: lost} if (lost := unaccounted(path, flags)) else {}
        for _, status, _ in flags.translations():
            statuses[status] += 1
    print(f"{len(paths)} scripts, no crash. Flags: {dict(statuses)}. Dropped in silence: {dropped or 'none'}")
    for group in sorted({group for group, _ in outcomes}):
        own = {outcome: names for (each, outcome), names in outcomes.items() if each == group}
        total = sum(map(len, own.values()))
        print(f"\n{total} state {group}")
        for outcome, names in sorted(own.items(), key=lambda item: -len(item[1])):
            listed = "" if outcome in ("translated", "published count") else f": {', '.join(names)}"
            print(f"  {len(names)} ({len(names) / total:.1%}) {outcome}{listed}")
    print()
    return results


def survey_tests():
    """The scripts in tests/ that train, and whose path names Qwen, Llama or GLM. MindSpore's are counted apart."""
    paths = [path for path in sorted(Path("tests").rglob("*.sh")) if re.search("qwen|llama|glm", str(path).lower())]
    outcomes, results, dropped = defaultdict(dict), {}, {}
    for path in (path for path in paths if re.search(TRAINS, path.read_text())):
        name, own = path.as_posix(), outcomes["MindSpore" if "mindspore" in path.parts else "PyTorch"]
        try:
            commands = translate(path)
        except SkyliftError as error:
            own[name] = str(error).removeprefix(name).lstrip(",: ")
            continue
        own[name] = "; ".join(filter(None, (fault_of(flags) for flags, _ in commands)))
        if not own[name] and "mindspore" not in path.parts:
            results[name] = commands[-1]
            dropped |= {name: lost} if (lost := unaccounted(path, *(flags for flags, _ in commands))) else {}
    for framework, own in sorted(outcomes.items(), reverse=True):
        translated = sum(not fault for fault in own.values())
        print(f"{translated} of {len(own)} {framework} scripts in tests/ translate ({translated / len(own):.1%})")
        print("".join(f"  {name}: {fault}\n" for name, fault in own.items() if fault), end="")
    benchmarks = sum(bool(x[-1].options.keys() & set(benchmark_mode.OPTIONS)) for _, x in results.values())
    print(f"{benchmarks} of the PyTorch ones are benchmarks. Dropped in silence: {dropped or 'none'}")
    stated = {name: x for name, x in results.items() if x[1][-1].model_type and x[0].invocation.world_size}
    faults = {name: fault for name, result in stated.items() if (fault := layout_fault(*result))}
    print(f"{len(stated) - len(faults)} of the {len(stated)} that state their model and devices have a possible layout")
    print("".join(f"  {name}: {fault}\n" for name, fault in faults.items()))
    return results


if __name__ == "__main__":
    main()
