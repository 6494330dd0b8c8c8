"""The parts of gpu_check.py. Each yields what it finds, as it finds it."""

import copy
import gc
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path

import numpy as np
import peft
import torch
import transformers

import grpo
import synthetic
from skylift import Sample, Sequence, SkyliftError, devices
from skylift.devices import catalogue, installed, measure
from skylift.engine.planner.estimate import Cluster, Estimator
from skylift.tools.doctor import diagnosis, trials

FOLDER, TINY = Path(sys.argv[1]), sys.argv[2] == "1"
DEVICE = devices.select("auto")
LENGTH, BATCH = (128, 2) if TINY else (4096, 4)
# By name: (shape, layers if fewer than the shape has, the tiny shape that stands for it).
MODELS = {"0.6B": ("0.6B", None, "tiny"), "4B": ("4B", None, "tiny"), "8B": ("8B", 4, "tiny")}
MODELS["30B-A3B"] = "30B-A3B", 4, "tiny-moe"
LORA = {"lora": {"rank": 16}}
# By the name of the dry run's case that traces the same step: (model, options).
CASES = {"0.6B": ("0.6B", {}), "4B": ("4B", {}), "lora": ("8B", LORA), "moe": ("30B-A3B", {})}
CASES |= {"moe-lora": ("30B-A3B", LORA), "selective": ("8B", {"memory": {"recompute": "selective"}})}


def peak_flops():
    """Published where the card is known, else measured."""
    return measure.peak_flops(DEVICE, torch.bfloat16)[0]


def model(shape):
    return str(FOLDER / (MODELS[shape][2] if TINY else shape))


@contextmanager
def trainer_on(shape, length=LENGTH, **options):
    with tempfile.TemporaryDirectory() as name:
        data = synthetic.save_text(Path(name, "text.jsonl"), max(1, 16 * LENGTH // length), length)
        options = {"max_length": length, "batch_size": BATCH, "precision": "bf16", "steps": 200} | options
        yield synthetic.started(model(shape), data, **options)


def tidy():
    gc.collect()
    DEVICE.release_cache()


def next_step(trainer, data, _=None):
    return synthetic.take_step(trainer, data.next_batch())


def timed(step, tokens, flops_per_token):
    """After two steps in which everything compiles."""
    step(0), step(1)
    began = time.perf_counter()
    for number in range(2, 5):
        step(number)
    rate = 3 * tokens / (time.perf_counter() - began)
    memory, flops = None if DEVICE.is_host else DEVICE.api.max_memory_allocated() / 2**30, rate * flops_per_token
    return {"tokens/s": rate, "TFLOP/s": flops / 1e12, "MFU": flops / peak_flops(), "peak GiB": memory}


def flops_per_token(shape, lora=False):
    config = transformers.AutoConfig.from_pretrained(model(shape))
    return synthetic.model_flops(config, 1, 1, (LENGTH + 1) / 2, lora)


def prepare():
    if DEVICE.is_host and not TINY:
        sys.exit("There is no GPU or NPU here. `skylift doctor` can tell why; --tiny tries the script on the CPU.")
    system = installed.read(Path("/"), os.environ, sys.path, sys.version_info[:2])
    yield {"device": DEVICE.name(), "GiB": DEVICE.total_bytes() / 2**30, "system": asdict(system)}
    yield from map(asdict, diagnosis.diagnose(system))
    for name, (shape, layers, tiny) in MODELS.items():
        synthetic.save_model(model(name), tiny if TINY else shape, DEVICE.torch_device, None if TINY else layers)


def ops():
    yield from map(asdict, trials.ops("auto"))


def steps(shape, *words):
    """A packed and a prefix-shared step in bf16, against plain transformers in fp32.

    `words` may have "lora", "compiled", and a mode of recomputation.
    """
    generator, recompute = np.random.default_rng(0), next((x for x in words if x in ("selective", "full")), "none")
    options = {"compile": "compiled" in words and DEVICE.compiles, "memory": {"recompute": recompute}}
    options |= (LORA if "lora" in words else {}) | ({"moe": {"aux_weight": 0}} if shape == "30B-A3B" else {})
    reference = transformers.AutoModelForCausalLM.from_pretrained(model(shape), dtype=torch.float32)
    reference.set_experts_implementation("eager")
    with trainer_on(shape, **options) as (trainer, _):
        if "lora" in words:
            peft.get_peft_model(reference, copy.deepcopy(trainer.model.peft_config["default"]))
            adapter = {name: x.data for name, x in trainer.model.named_parameters() if x.requires_grad}
            reference.load_state_dict({name: x.normal_(std=0.02) for name, x in adapter.items()}, strict=False)
        reference.to(DEVICE.torch_device)
        for name, common in (("packed", 1), ("shared", LENGTH // 2)):
            prefix = generator.integers(1, synthetic.WORDS, common)
            paths = [np.append(prefix, generator.integers(1, synthetic.WORDS, size)) for size in (5, 60, 31, 17)]
            samples = [Sample([Sequence(path, np.arange(len(path)) > 0)]) for path in paths]
            reference.zero_grad()
            loss, expected, size = trainer.forward_backward(samples)["loss"], 0.0, sum(map(len, paths)) - len(paths)
            for ids in (torch.from_numpy(path)[None].to(DEVICE.torch_device) for path in paths):
                (part := reference(input_ids=ids, labels=ids).loss * (ids.shape[1] - 1) / size).backward()
                expected += part.item()
            ours, theirs = (
                {n: x.grad for n, x in m.named_parameters() if x.requires_grad} for m in (trainer.model, reference)
            )
            norm = torch.nn.utils.get_total_norm
            error = (norm([ours[key] - grad for key, grad in theirs.items()]) / norm(theirs.values())).item()
            trainer.optim_step(0.0)
            yield {"step": name, "loss": loss, "plain loss": expected, "gradient error": error}
            assert abs(loss - expected) < 0.01 * expected and error < 0.1


def speed(case):
    """Beside the dry run's roofline estimate for an H100, and the planner's estimate for this device."""
    shape, options = CASES[case]
    traced = json.loads(Path(__file__).with_name("dry_run").joinpath("budgets.json").read_text())[case]
    yield {"estimated tokens/s on an H100": traced["tokens_per_second"], "traced peak GiB": traced["peak_gib"]}
    with trainer_on(shape, **options) as (trainer, data):
        figures = timed(partial(next_step, trainer, data), BATCH * LENGTH, flops_per_token(shape, "lora" in options))
        yield figures | {"recompute": trainer.config.memory.recompute, "micro_tokens": trainer.config.micro_tokens}
        cluster = Cluster(catalogue.published_spec(DEVICE.name()) or measure.local_device_spec(DEVICE, 1), 1, 1.0)
        planned = Estimator(trainer._peak, trainer.config.memory, cluster).estimate(trainer._layout)
        yield {"planned GiB": planned.peak / 2**30, "planned tokens/s": BATCH * LENGTH / planned.seconds}
        with torch.profiler.profile() as profile:
            synthetic.take_step(trainer, data.next_batch())
        costs = {
            x.key[:80]: x.self_device_time_total or x.self_cpu_time_total * DEVICE.is_host
            for x in profile.key_averages()
        }
        yield {"largest costs, microseconds": dict(sorted(costs.items(), key=lambda pair: -pair[1])[:25])}


def peer(shape):
    """Plain transformers with fp32 weights, bf16 autocast, fused AdamW and, on a GPU, compiled blocks."""
    plain = transformers.AutoModelForCausalLM.from_pretrained(model(shape), dtype=torch.float32).to(DEVICE.torch_device)
    if shape == "4B":
        plain.gradient_checkpointing_enable()
    for block in plain.train().model.layers if DEVICE.compiles else ():
        block.compile()
    optimizer = torch.optim.AdamW(plain.parameters(), fused=True)

    def step(_):
        for ids in torch.randint(1, synthetic.WORDS, (BATCH, 1, LENGTH), device=DEVICE.torch_device):
            with torch.autocast(DEVICE.torch_device.type, torch.bfloat16):
                loss = plain(input_ids=ids, labels=ids, use_cache=False).loss
            loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
        optimizer.step(), optimizer.zero_grad(), norm.item()

    yield timed(step, BATCH * LENGTH, flops_per_token(shape))


def trl(shape):
    if not importlib.util.find_spec("trl"):
        yield {"skipped": "TRL is not installed"}
        return
    import datasets
    from trl import SFTConfig, SFTTrainer

    liger = not DEVICE.is_host and bool(importlib.util.find_spec("liger_kernel"))
    options = {"max_length": LENGTH, "per_device_train_batch_size": BATCH, "max_steps": 6, "save_strategy": "no"}
    options |= {"bf16": not TINY, "use_liger_kernel": liger, "gradient_checkpointing": False, "logging_steps": 1}
    rows = datasets.Dataset.from_dict({"input_ids": torch.randint(1, synthetic.WORDS, (6 * BATCH, LENGTH)).tolist()})
    times = []

    class Clock(transformers.TrainerCallback):
        def on_log(self, *_, **__):
            times.append(time.perf_counter())

    arguments = SFTConfig(str(FOLDER / "trl"), report_to="none", **options)
    SFTTrainer(model(shape), arguments, train_dataset=rows, callbacks=[Clock()]).train()
    yield {"tokens/s": 4 * BATCH * LENGTH / (times[5] - times[1]), "liger": liger}


def rl():
    """Decoding beside the time that reading the weights takes, and then whole steps of GRPO."""
    memory = torch.empty(2**20 if TINY else 2**30, dtype=torch.uint8, device=DEVICE.torch_device)
    memory.clone()[0].item()
    began = time.perf_counter()
    [memory.clone() for _ in range(4)][-1][0].item()
    bandwidth, new = 8 * len(memory) / (time.perf_counter() - began), 8 if TINY else 128
    prompts = [" ".join(map(str, row)) for row in np.random.default_rng(0).integers(1, synthetic.WORDS, (8, 100))]
    (FOLDER / "prompts.jsonl").write_text("".join(json.dumps({"prompt": text}) + "\n" for text in prompts))
    job = {"model": model("0.6B"), "data": str(FOLDER / "prompts.jsonl"), "steps": 2, "new": new}
    for trainer in ["skylift", *["trl"] * bool(importlib.util.find_spec("trl"))]:
        step = grpo.TRAINERS[trainer](job | {"micro_batch": 32}, FOLDER / f"grpo-{trainer}")[-1]
        weights = sum(file.stat().st_size for file in Path(job["model"]).glob("*.safetensors"))
        decoding = {"decode tokens/s": 32 * new / step["rollout_seconds"], "its bound": 32 * bandwidth / weights}
        yield {"trainer": trainer, "tokens/s": step["tokens"] / step["seconds"], **decoding}
        tidy()


def memory():
    """What offload costs at an ordinary length, and then the longest sample that trains with it."""
    offload = {} if DEVICE.is_host else {"offload_activations": True}
    with trainer_on(
        "4B", batch_size=1, compile=False, memory={"recompute": "full", "mlp_chunk": 2 * LENGTH, **offload}
    ) as (trainer, _):
        offloading, ids = trainer._engine.offload, np.random.default_rng(0).integers(1, synthetic.WORDS, 32 * LENGTH)
        for times, parked in [(2, False), (2, False), (2, True), (2, True), (8, True), (16, True), (32, True)]:
            trainer._engine.offload, sample = offloading if parked else None, ids[: times * LENGTH]
            began = time.perf_counter()
            try:
                synthetic.take_step(trainer, [Sample([Sequence(sample, np.arange(len(sample)) > 0)])])
            except SkyliftError as error:
                if "out of memory" not in str(error):
                    raise
                yield {"tokens": len(sample), "out of memory": True}
                return
            yield {"tokens": len(sample), "offload": parked, "seconds": time.perf_counter() - began}


def fp8():
    for precision in ("fp8", "bf16"):
        try:
            with trainer_on("0.6B", precision=precision, batch_size=1, lr=1e-4) as (trainer, data):
                figures = timed(partial(next_step, trainer, data), LENGTH, flops_per_token("0.6B"))
                losses = [
                    synthetic.take_step(trainer, data.next_batch())["loss"] for _ in range(5, 15 if TINY else 200)
                ]
        except SkyliftError as error:
            yield {"skipped": str(error)}
            return
        yield {"precision": precision, **figures, "every tenth loss": losses[4::10]}
        del trainer
        tidy()


def tests():
    """Those of the ops, and a step of each family on this device. `make test-gpu` has the rest."""
    if not importlib.util.find_spec("hypothesis"):
        yield {"skipped": "the dev extra is not installed"}
        return
    command = [sys.executable, "-m", "pytest", "-q", "--device", "auto", "tests/unit/test_ops.py"]
    command += ["tests/parity/test_families.py::test_a_packed_step_equals_one_sample_at_a_time"]
    result = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    yield {"pytest": result.stdout.strip().splitlines()[-10:]}
    assert result.returncode == 0


if __name__ == "__main__":
    for finding in globals()[sys.argv[3]](*sys.argv[4:]):
        print("found", json.dumps(finding), flush=True)
