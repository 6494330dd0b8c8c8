"""Have release a053660 write a small fixture of every format that Skylift stores.

    python tests/stored/a053660/write_fixtures.py CHECKOUT

CHECKOUT is a checkout of that commit. The results, beside this file, are read by tests/e2e/test_stored_formats.py:

- `fixtures.tar.xz` has the models, the data, and everything that the release wrote from them. It is an archive because
  a checkpoint of a tiny model is mostly headers, which compress well.
- `expected.json` has each command, and what the release logged when it ran that command on the fixtures.

The fixtures record what a release did. If a test of them fails, mend the code and do not write them again.
"""

import base64
import json
import os
import shutil
import signal
import subprocess
import sys
import tarfile
from pathlib import Path
from tempfile import TemporaryDirectory

HERE = Path(__file__).resolve().parent
ROOT = Path("/tmp/skylift-fixtures")  # The stored files name this folder, and the tests put their own in its place.

COMMON = "--steps 4 --batch-size 3 --precision fp32 --lr 0.01 --optim.eps 0.0001"
TEXT = "--model {root}/models/text"
CHATS = TEXT + " --data {root}/data/chats.jsonl"
PAIRS = TEXT + " --data {root}/data/pairs.jsonl"
RL = "--rl.reward {root}/data/rewards.py:varied --rl.max-new-tokens 10 --rl.stop a e i o u A E I O U --rl.workers 1"
PROMPTS = TEXT + " --data {root}/data/prompts.jsonl " + RL
VISION = "--model {root}/models/vision --media.processor do_image_splitting=false"
PICTURES = "--method diffusion --data {root}/data/pictures.jsonl --data.cache {root}/cache"
DIFFUSION = PICTURES + " --model {root}/models/diffusion --diffusion.resolution 8 --diffusion.text-length 4"
GRPO = " --method grpo --rl.group-size 4 --rl.kl 0.1 --rl.updates 2"

# Each of these runs is stopped by a signal after step 2 of 4, in runs/NAME.
STOPPED = {
    "sft": CHATS + " --data.validation 4 --eval-every 2 --record 1-4",
    "lora": CHATS + " --lora.rank 2 --model-config rms_norm_eps=0.01",
    "lora-dropout": CHATS + " --lora.rank 2 --lora.dropout 0.5",
    "two-ranks": CHATS,
    "fp16": CHATS + " --precision fp16",
    "int8-states": CHATS + " --optim.states int8",
    "muon": CHATS + " --optim.name muon",
    "pretrain": TEXT + " --data {root}/data/documents.jsonl --method pretrain --max-length 24",
    "reward": PAIRS + " --method reward",
    "dpo": PAIRS + " --method dpo",
    "grpo": PROMPTS + GRPO,
    "dapo": PROMPTS + " --method dapo --rl.group-size 4 --rl.reward {root}/data/rewards.py:constant_on_even_rows",
    "ppo": PROMPTS + " --method ppo --rl.critic-lr 0.02",
    "images": VISION + " --data {root}/data/images.jsonl",
    "diffusion": DIFFUSION + " --diffusion.ema 0.5",
}
# These run to their end, in finished/NAME.
FINISHED = {name: STOPPED[name] for name in ("sft", "lora", "grpo")} | {"diffusion-lora": DIFFUSION + " --lora.rank 2"}
STORES = {
    "chats": CHATS,
    "documents": TEXT + " --data {root}/data/documents.jsonl",
    "media": VISION + " --data {root}/data/images.jsonl",
}
# These are new runs that start from something that the release stored.
NEW = {
    "chats-store": TEXT + " --data {root}/stores/chats",
    "documents-store": TEXT + " --data {root}/stores/documents --method pretrain --max-length 24",
    "prompts-store": TEXT + " --data {root}/stores/prompts --method grpo --rl.group-size 4 " + RL,
    "media-store": VISION + " --data {root}/stores/media",
    "replay": PROMPTS + GRPO + " --rl.replay {root}/finished/grpo",
    "adapter": "--model {root}/finished/lora/model --data {root}/data/chats.jsonl",
    "megatron-resume": "--model {root}/converted/resume --data {root}/data/chats.jsonl",
}
EVALS = {
    "mmlu": "--task mmlu --data {root}/data/kites_test.csv --shots 0",
    "gsm8k": "--task gsm8k --data {root}/data/sums.jsonl --shots 0 --max-new-tokens 4",
    "perplexity": "--task perplexity --data {root}/data/documents.jsonl --max-length 24",
}


def skylift(command, status=0):
    from skylift.cli.main import run

    assert run(command.format(root=ROOT).split()) == status, command


def stop_after_step_2(command):
    """A signal that arrives after step 1 makes the run save and stop after step 2."""
    from unittest.mock import patch

    from skylift.runs.metrics import Metrics

    def write_then_signal(self, line, write=Metrics.write):
        write(self, line)
        if line["step"] == 1:
            signal.raise_signal(signal.SIGTERM)

    with patch.object(Metrics, "write", write_then_signal):
        skylift(command, status=128 + signal.SIGTERM)


def on_two_ranks(checkout, command):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-addr", "127.0.0.1"]
    subprocess.run([*torchrun, __file__, checkout, command], check=True)


def write_models():
    import diffusers
    import torch
    import transformers

    import tiny
    import tiny_diffusion
    import tiny_media

    models = ROOT / "models"
    small = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    tiny.save(models / "text", "llama", **small, num_key_value_heads=1, head_dim=4, tie_word_embeddings=True)

    fields = tiny_media.FAMILIES["idefics3"][0]
    fields["text_config"] |= small
    fields["vision_config"] |= small
    tiny_media.save(models / "vision", "idefics3")

    torch.manual_seed(0)
    pipeline = tiny_diffusion.PIPELINES["sd3"]()
    sizes = {"num_layers": 1, "attention_head_dim": 4, "caption_projection_dim": 8, "pos_embed_max_size": 8}
    pipeline.transformer = diffusers.SD3Transformer2DModel.from_config(pipeline.transformer.config, **sizes)
    pipeline.save_pretrained(models / "diffusion")
    return {module.__name__: module.__version__ for module in (torch, transformers, diffusers)}


def write_data(checkout):
    import rl_tasks
    import tiny
    import tiny_diffusion
    import tiny_media

    (data := ROOT / "data").mkdir()
    chats = tiny.chat_rows(16)
    tiny.write_rows(data / "chats.jsonl", chats)
    tiny.write_rows(data / "pairs.jsonl", tiny.pair_rows(12))
    tiny.write_rows(data / "documents.jsonl", [{"text": " ".join(row.values())} for row in chats[:10]])
    rl_tasks.write_prompts(data / "prompts.jsonl")
    shutil.copy(checkout / "tests" / "rl_tasks.py", data / "rewards.py")
    tiny_diffusion.write_pictures(data, "sd3")
    # A store keeps an image either as the path of its file or as its bytes, so these rows have both.
    inline = "data:image/png;base64," + base64.b64encode(tiny_media.encoded(tiny_media.picture(9))).decode()
    images = ["0.png", "1.png", inline, "0.png", "2.png", inline]
    rows = [row | {"prompt": "<image>" + row["prompt"], "images": [x]} for row, x in zip(chats, images, strict=False)]
    tiny.write_rows(data / "images.jsonl", rows)
    (data / "kites_test.csv").write_text("".join(f"kite {n},red,sky,nine,hills,{'ABCD'[n]}\n" for n in range(4)))
    tiny.write_rows(data / "sums.jsonl", [{"question": f"{n} + 1", "answer": f"#### {n + 1}"} for n in range(3)])
    for file in data.iterdir():  # A store notes the time of each file, and tar keeps only whole seconds exactly.
        os.utime(file, (0, 0))


def write_prompt_store(scratch):
    """`skylift preprocess` takes these rows for chats, so this store comes from the cache of an RL run."""
    skylift(f"train {COMMON} {PROMPTS} --method grpo --data.cache {scratch}/prompts --output {scratch}/prompts-run")
    (manifest,) = scratch.glob("prompts/data/*/store.json")
    shutil.copytree(manifest.parent, ROOT / "stores" / "prompts")


def write_megatron_resume(scratch):
    from test_convert import save_as_megatron_would

    def convert(model, output, *flags):
        skylift(f"convert --model {model} --output {output} {' '.join(flags)}")

    skylift(f"train {COMMON} {CHATS} --steps 2 --output {scratch}/half")
    convert(save_as_megatron_would(convert, scratch, scratch / "half", ["--to", "megatron"]), ROOT / "converted")


def logged(output):
    return [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]


def write_stopped_run(checkout, name, scratch):
    """Stop the run, let the release resume it to learn what follows, and then put the stopped folder back."""
    command, output = f"train {COMMON} {STOPPED[name]} --output {{root}}/runs/{name}", ROOT / "runs" / name
    if name == "two-ranks":
        on_two_ranks(checkout, command)
    else:
        stop_after_step_2(command)
    assert [line["step"] for line in logged(output)] == [1, 2]
    stopped = shutil.copytree(output, scratch / name)
    skylift(command)
    lines = logged(output)
    (ROOT / "exports").mkdir(exist_ok=True)
    (weights,) = output.glob("model/transformer/*.safetensors" if name == "diffusion" else "model/*.safetensors")
    shutil.copy(weights, ROOT / "exports" / f"{name}.safetensors")
    shutil.rmtree(output)
    shutil.move(stopped, output)
    return {"command": command, "weights": str(weights.relative_to(output)), "metrics": lines[2:]}


def without_owner(member):
    """TensorBoard's files are named after the host, and Skylift never reads them."""
    if Path(member.name).name in ("tensorboard", "__pycache__"):
        return None
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def move_into_archive(name):
    with tarfile.open(HERE / name, "w:xz") as archive:
        for path in sorted(ROOT.iterdir()):
            archive.add(path, path.name, filter=without_owner)
    shutil.rmtree(ROOT)


def main(checkout, scratch):
    ROOT.mkdir()
    expected = {"root": str(ROOT), "libraries": write_models(), "stopped": {}, "finished": {}, "new": {}, "evals": {}}
    write_data(checkout)
    for name in STOPPED:
        expected["stopped"][name] = write_stopped_run(checkout, name, scratch)
    for name, options in FINISHED.items():
        skylift(command := f"train {COMMON} {options} --output {{root}}/finished/{name}")
        expected["finished"][name] = command
    for name, options in STORES.items():
        skylift(f"preprocess {options} --output {{root}}/stores/{name}")
    write_prompt_store(scratch)
    write_megatron_resume(scratch)
    for name, options in NEW.items():
        skylift((command := f"train {COMMON} {options}") + f" --output {scratch}/{name}")
        expected["new"][name] = {"command": command, "metrics": logged(scratch / name)}
    for name, options in EVALS.items():
        skylift((command := f"eval {TEXT} --precision fp32 {options}") + f" --output {{root}}/evals/{name}")
        expected["evals"][name] = command
    skylift("convert --model {root}/runs/sft --output {root}/exports/sft-step-2")
    skylift("convert --model {root}/runs/lora --output {root}/exports/lora-step-2")
    skylift("convert --model {root}/runs/two-ranks --output {root}/exports/two-ranks-step-2")
    drawing = "generate --model {root}/finished/diffusion-lora/model --data {root}/data/pictures.jsonl"
    expected["drawing"] = drawing + " --precision fp32 --denoising-steps 2"
    skylift(expected["drawing"] + " --output {root}/drawn")

    (HERE / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
    move_into_archive("fixtures.tar.xz")


if __name__ == "__main__":
    checkout = Path(sys.argv[1]).resolve()
    sys.path[:0] = [str(checkout / "src"), str(checkout / "tests")]
    os.environ |= {"PYTHONPATH": str(checkout / "src"), "PYTHONDONTWRITEBYTECODE": "1", "CUDA_VISIBLE_DEVICES": ""}
    os.environ |= {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    sys.dont_write_bytecode = True
    if "RANK" in os.environ:
        stop_after_step_2(sys.argv[2])
    else:
        with TemporaryDirectory() as scratch:
            os.environ["SKYLIFT_CACHE"] = f"{scratch}/cache"
            main(checkout, Path(scratch))
