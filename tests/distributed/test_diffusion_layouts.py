"""Context parallelism and the memory options of generators: the same gradients, in less memory."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

pytest.importorskip("diffusers")

import harness
import plain_diffusion as plain
import tiny_diffusion
from plain_diffusion import CASES
from skylift import SkyliftError
from skylift.devices.cpu import Cpu
from skylift.diffusion.denoiser import Root
from skylift.ops import nf4


@pytest.fixture(scope="module")
def drawing(saved_once):
    return partial(saved_once, tiny_diffusion.save)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "words"), [("hunyuan", "cp=4 cp_mode=hybrid"), ("wan", "cp=4"), ("qwen", "cp=2")])
def test_four_ranks_give_one_process_its_gradients(drawing, ranks, tmp_path, name, words):
    """The models have two heads, and the pictures 27 or 9 tokens. With cp=2 one pair of ranks has less to do."""
    file, options = plain.write_rows(tmp_path, CASES[name])[0], CASES[name].settings(batch_size=3, micro_tokens=1)
    loss, gradients = plain.step_of(drawing(name), file, **options)
    ours = ranks.run(4, plain.step_of, drawing(name), file, **options, **harness.parallel(words))[0]
    assert ours[0] == pytest.approx(loss, rel=1e-5)
    plain.assert_same_gradients(ours[1], gradients)


@pytest.mark.slow
def test_a_rank_holds_less_with_more_ranks_or_with_recomputation(ranks, tmp_path):
    case = replace(CASES["wan"], side=128)
    model = tiny_diffusion.save(tmp_path / "model", "wan", num_layers=8, ffn_dim=64)
    file, options = plain.write_rows(tmp_path, case, ["a kite"])[0], case.settings(batch_size=1)
    peaks = {x: plain.peak_bytes(model, file, **options, memory__recompute=x)[0] for x in ("none", "selective", "full")}
    assert 2 * peaks["full"] < peaks["selective"] < 0.8 * peaks["none"]
    for mode in ("ulysses", "ring"):
        more = harness.parallel(f"cp=2 cp_mode={mode}") | {"memory__recompute": "none"}
        assert max(ranks.run(2, plain.peak_bytes, model, file, **options, **more))[0] < 0.65 * peaks["none"]


@pytest.mark.parametrize("name", harness.mostly_slow(["flux", "sdxl"], quick=["flux"]))
def test_recomputation_and_offload_change_no_gradient(drawing, tmp_path, monkeypatch, name):
    file, options = plain.write_rows(tmp_path, CASES[name])[0], CASES[name].settings()
    loss, gradients = plain.step_of(drawing(name), file, **options, memory__recompute="none")
    monkeypatch.setattr(Cpu, "is_host", False)  # so that tensors really are copied out and back
    monkeypatch.setattr("skylift.engine.offload.LEAST_BYTES", 1)
    copies = []
    monkeypatch.setattr(Cpu, "host_like", lambda _, x: copies.append(x) or torch.empty_like(x))
    for mode in (
        {"memory__recompute": "selective"},
        {"memory__recompute": "full", "memory__recompute_layers": 1, "memory__offload_activations": True},
    ):
        ours = plain.step_of(drawing(name), file, **options, **mode)
        assert ours[0] == pytest.approx(loss, rel=1e-6) and bool(copies) == ("memory__offload_activations" in mode)
        plain.assert_same_gradients(ours[1], gradients)


@pytest.mark.slow
def test_an_offloaded_optimizer_takes_the_same_steps(drawing, tmp_path, monkeypatch):
    file, options = plain.write_rows(tmp_path, CASES["flux"])[0], CASES["flux"].settings(steps=3, lr=1e-2)
    harness.train(drawing("flux"), file, tmp_path / "plain", **options)
    monkeypatch.setattr(Cpu, "is_host", False)
    harness.train(drawing("flux"), file, tmp_path / "out", **options, memory__offload_optimizer=True)
    harness.assert_same_run(tmp_path / "out", tmp_path / "plain", 1e-6)


@pytest.mark.slow
def test_a_4_bit_base_trains_as_its_rounded_weights_do(ranks, tmp_path):
    sizes = {"attention_head_dim": 32, "ffn_dim": 64}
    model, rounded = (tiny_diffusion.save(tmp_path / name, "wan", **sizes) for name in ("model", "rounded"))
    weights = load_file(stored := rounded / "transformer" / "diffusion_pytorch_model.safetensors")
    for name, x in weights.items():
        if name.startswith("blocks.") and x.ndim == 2:
            weights[name] = nf4.dequantise(**nf4.quantise(x), dtype=torch.float32)
    save_file(weights, stored)
    file = plain.write_rows(tmp_path, CASES["wan"])[0]
    options = CASES["wan"].settings(lora__rank=2, lora__targets=["to_q", "ffn.net.2"])
    loss, gradients = plain.step_of(rounded, file, **options)
    trainer = plain.started(model, file, **options, quant__base="nf4")[0]
    assert all(x.dtype == torch.uint8 or x.numel() < 64 * 32 for x in trainer.model.blocks.parameters())
    for ours in (
        plain.step_of(model, file, **options, quant__base="nf4"),
        ranks.run(2, plain.step_of, model, file, **options, quant__base="nf4", parallel__cp=2)[0],
    ):
        assert ours[0] == pytest.approx(loss, rel=1e-5)
        plain.assert_same_gradients(ours[1], gradients)


def test_a_step_that_runs_out_of_memory_is_taken_again(drawing, tmp_path, monkeypatch, capsys):
    """It fails in the step's second micro-batch, when the first has left its gradients."""
    file, forward = tiny_diffusion.write_pictures(tmp_path, "flux", 7), Root.forward
    options = CASES["flux"].settings(batch_size=7, diffusion__resolution=16, micro_tokens=1000)
    loss, gradients = plain.step_of(drawing("flux"), file, **options)
    sizes = []

    def short_of_memory(root, noisy, *rest):
        sizes.append(len(noisy[0]))
        if len(sizes) > 1 and sizes[-1] > 1:
            raise MemoryError
        return forward(root, noisy, *rest)

    monkeypatch.setattr(Root, "forward", short_of_memory)
    ours = plain.step_of(drawing("flux"), file, **options)
    assert sizes[0] > 1 and sizes[-7:] == [1] * 7 and "Going on with --micro-tokens" in capsys.readouterr().err
    assert ours[0] == pytest.approx(loss, rel=1e-6)
    plain.assert_same_gradients(ours[1], gradients)


@pytest.mark.slow
def test_a_picture_with_fewer_tokens_than_ranks_is_refused(drawing, ranks, tmp_path):
    file, options = plain.write_rows(tmp_path, CASES["flux"])[0], CASES["flux"].settings(diffusion__resolution=4)
    with pytest.raises(SkyliftError, match=r"1 tokens, fewer than --parallel\.cp"):
        ranks.run(2, plain.step_of, drawing("flux"), file, **options, parallel__cp=2)
