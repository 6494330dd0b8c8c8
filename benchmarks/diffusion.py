"""The figures of docs/diffusion.md.

python benchmarks/diffusion.py parity [CASE...]       every pipeline against diffusers, alone and on two ranks
python benchmarks/diffusion.py memory                 a rank's activations on one video, by the number of ranks
python benchmarks/diffusion.py learning TRAIN.parquet GRPO and DPO on a small flow model of easy-VQA's shapes
"""

import itertools
import json
import os
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT / "tests"), str(ROOT / "examples")]

import diffusion_shapes as shapes  # noqa: E402

import harness  # noqa: E402
import plain_diffusion as plain  # noqa: E402
import skylift  # noqa: E402
import tiny_diffusion  # noqa: E402
from ranks import Ranks  # noqa: E402

LAYOUTS = {"FSDP": "", "Ulysses": "cp=2", "ring": "cp=2 cp_mode=ring"}
ARTICLES, NOUNS = ["a", "one", "the"], ["shape", "thing", "figure"]
REWARD = """
import json, pathlib, sys
import numpy as np

TYPICAL = json.loads(pathlib.Path(__file__).with_name("colours.json").read_text())
shape_colour = sys.modules["diffusion_shapes"].shape_colour

def colour(prompts, images):
    seen = [shape_colour(np.asarray(image) / 255) for image in images]
    return [-np.linalg.norm(x - TYPICAL[prompt.split()[1]]) for prompt, x in zip(prompts, seen)]
"""


def errors(loss, gradients, expected, expected_gradients):
    """Of the loss and of all gradients as one vector, each relative to the plain one."""
    ours, theirs = (
        torch.cat([torch.as_tensor(x[name]).flatten() for name in expected_gradients]).double()
        for x in (gradients, expected_gradients)
    )
    return f"{abs(loss / expected - 1):.0e} {float((ours - theirs).norm() / theirs.norm()):.0e}"


def parity(folder, ranks, *names):
    print("| case | one process |", " | ".join(LAYOUTS), "|")
    for name in names or plain.CASES:
        case, own = plain.CASES[name], folder / name
        model = tiny_diffusion.save(own / "model", case.name)
        trainer, loss, *expected = plain.both_steps(model, own, case)
        cells = [errors(loss, plain.gradients(trainer.model), *expected)]
        for words in list(LAYOUTS.values())[: 1 if name == "sdxl" else 3]:
            options = case.settings(**plain.FIRST_STEP, **harness.parallel(words))
            cells.append(errors(*ranks.run(2, plain.step_of, model, own / "rows.jsonl", **options)[0], *expected))
        print(f"| {name} |", " | ".join(cells), "|", flush=True)


def memory(folder, ranks):
    case, sizes = replace(plain.CASES["wan"], side=400), {"num_attention_heads": 4, "attention_head_dim": 16}
    model = tiny_diffusion.save(folder / "model", "wan", **sizes, num_layers=8, ffn_dim=176)
    file, options = plain.write_rows(folder, case, ["a kite"])[0], case.settings(batch_size=1)
    layouts = [(1, "", recompute) for recompute in ("none", "selective", "full")]
    modes = [(2, "ulysses"), (2, "ring"), (4, "ulysses"), (4, "ring"), (4, "hybrid")]
    layouts += [(size, f"cp={size} cp_mode={mode}", "none") for size, mode in modes] + [(4, "cp=4", "full")]
    for size, words, recompute in layouts:
        own = options | harness.parallel(words) | {"memory__recompute": recompute}
        peak, loss = max(ranks.run(size, plain.peak_bytes, model, file, **own))
        print(f"| {words or 'one process'} | {recompute} | {peak / 2**20:.1f} MiB | {loss:.7f} |", flush=True)


def learning(folder, _, file):
    """Each colour has one wording that no training sees. The model starts undertrained, and is not guided."""
    torch.manual_seed(0)
    rows, random = shapes.captioned(file), np.random.default_rng(0)
    images, names = np.stack([shapes.pixels_of(row) for row in rows]), [row["caption"].split()[1] for row in rows]
    seen = np.stack([shapes.shape_colour(image) for image in images])
    typical = {x: np.median(seen[np.array(names) == x], axis=0).tolist() for x in shapes.COLOURS}
    (folder / "colours.json").write_text(json.dumps(typical))
    (folder / "reward.py").write_text(REWARD)
    wordings = {x: [f"{a} {x} {noun}" for a, noun in itertools.product(ARTICLES, NOUNS)] for x in shapes.COLOURS}
    held_out = [own.pop(number) for number, own in enumerate(wordings.values())]
    pixels = torch.from_numpy(images).float().permute(0, 3, 1, 2) * 2 - 1
    shapes.save_pipeline(folder / "start", pixels, [*ARTICLES, *NOUNS, *shapes.COLOURS, "."])
    sizes = {"diffusion.resolution": shapes.SIZE, "diffusion.text_length": shapes.TOKENS, "precision": "fp32"}

    def train(name, model, data, **options):
        config = skylift.Config(model=str(model), output=str(folder / name)).updated(sizes | options)
        return skylift.train(config, data=data)

    def report(name, model):
        """32 pictures of each held-out prompt, by the plain pipeline, from the same noise for every model."""
        prompts, options = held_out * 32, {"guidance_scale": 1.0, "num_inference_steps": 8, "output_type": "np"}
        start = torch.Generator().manual_seed(1)
        drawn = plain.load(model)(prompts, max_sequence_length=shapes.TOKENS, generator=start, **options).images
        colours = np.stack([shapes.shape_colour(x) for x in drawn])
        distances = np.linalg.norm(colours[:, None] - np.array(list(typical.values())), axis=2)
        wanted = np.arange(len(prompts)) % len(held_out)
        rewards = -distances[np.arange(len(prompts)), wanted]
        share, error = np.mean(distances.argmin(axis=1) == wanted), rewards.std() / len(rewards) ** 0.5
        print(f"| {name} | {rewards.mean():.3f} ± {error:.3f} | {share:.0%} |", flush=True)

    pictures = [
        {"image": row["image"], "prompt": str(random.choice(wordings[x]))} for row, x in zip(rows, names, strict=True)
    ]
    base = train("base", folder / "start", pictures, method="diffusion", steps=250, batch_size=32, lr=3e-3)
    report("the starting model", base)
    policy = {"rl.reward": f"{folder}/reward.py:colour", "diffusion.denoising_steps": 8, "diffusion.guidance": 1.0}
    prompts = [{"prompt": x} for own in wordings.values() for x in own]
    report("flow-grpo", train("grpo", base, prompts, method="flow-grpo", steps=60, batch_size=8, lr=3e-4, **policy))
    others = (pictures[index] for index in random.permutation(len(pictures)))
    pairs = [
        {"prompt": own["prompt"], "chosen": own["image"], "rejected": other["image"]}
        for own, other in zip(pictures, others, strict=True)
        if own["prompt"].split()[1] != other["prompt"].split()[1]
    ]
    preference = {"method": "diffusion-dpo", "dpo.beta": 100.0, "diffusion.prompt_dropout": 0.0}
    report("diffusion-dpo", train("dpo", base, pairs, steps=60, batch_size=32, lr=3e-4, **preference))


if __name__ == "__main__":
    if sys.argv[1:2] not in (["parity"], ["memory"], ["learning"]):
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as temporary:
        os.environ["SKYLIFT_CACHE"] = f"{temporary}/cache"
        pool = Ranks(Path(temporary))
        try:
            globals()[sys.argv[1]](Path(temporary), pool, *sys.argv[2:])
        finally:
            pool.close()
