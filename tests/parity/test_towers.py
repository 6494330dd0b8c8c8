"""The towers on several ranks, against plain transformers: sharded by block, and with a video's frames divided."""

from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
from torch.distributed.tensor import DTensor

import harness
import plain
import skylift
import tiny
import tiny_media
from plain_media import plain_backward, reference, small, write_chats
from skylift.engine.base import Objective
from tiny_media import FAMILIES


@pytest.fixture(scope="module")
def seeing(saved_once):
    return partial(saved_once, tiny_media.save)


def one_step(model, file, export, **options):
    """On each rank: the loss, its shard of each gradient, and what the blocks of the towers saw.

    That is the rows that each pass brought the first block, and the most blocks whose weights were whole at one time.
    """
    config = harness.settings(model, file, **options)
    data = skylift.load_data(config, view="supervised")
    trainer = skylift.Trainer(config, data)
    engine, rows, whole = trainer._engine, [], [0]
    blocks = [block for tower in engine.decoder.media_encoders.blocks for block in tower]

    def count_whole(*_):
        whole.append(sum(not isinstance(next(block.parameters()), DTensor) for block in blocks))

    def watch(block, _, output):
        hidden = output[0] if isinstance(output, tuple) else output
        if hidden.requires_grad:
            hidden.register_hook(count_whole)
        if block is blocks[0]:
            rows.append(hidden[..., 0].numel())
        count_whole()

    for block in blocks:
        block.register_forward_hook(watch, prepend=True)
    plan = engine.plan(data._order.samples(0, data._order.epoch))
    supervised = sum(sequence.num_supervised for sequence in plan.sequences)
    metrics = engine.accumulate(plan, Objective(skylift.losses.cross_entropy, supervised))
    engine.reduce_gradients(metrics)
    loss = engine.mesh.all_ranks.all_reduce(metrics.get("loss", torch.zeros(())))
    grads = {name: x.grad for name, x in engine.decoder.model.named_parameters() if x.grad is not None}
    grads = {name: (x.to_local().numpy(), x.placements[-1].dim) for name, x in grads.items() if isinstance(x, DTensor)}
    trainer.save_pretrained(export)
    return loss.item(), grads, rows, max(whole)


def assert_plain(results, folder, name, cases, export):
    """The export, which has taken no step, stands in for the ranks' model."""
    (loss, grads, *_), (model, processor) = results[0], reference(folder, name)
    assert loss == pytest.approx(plain_backward(model, processor, cases, **small(name)), rel=1e-5)
    exported = reference(export, name)[0]
    torch.testing.assert_close(exported.state_dict(), model.state_dict(), rtol=0, atol=0)
    for key, (_, dim) in grads.items():
        exported.get_parameter(key).grad = torch.from_numpy(np.concatenate([x[1][key][0] for x in results], dim))
    plain.assert_same_gradients(exported, model)


@pytest.mark.parametrize("name", tiny_media.mostly_vision(FAMILIES, quick=["gemma3"]))
def test_two_ranks_equal_plain_transformers_and_the_export_loads(seeing, ranks, tmp_path, name):
    file, cases = write_chats(tmp_path, name)
    results = ranks.run(2, one_step, seeing(name), file, tmp_path / "out", media__processor=small(name))
    assert_plain(results, seeing(name), name, cases, tmp_path / "out")


@pytest.mark.parametrize("recompute", harness.mostly_slow(["none", "full"], quick=["full"]))
def test_a_rank_holds_two_blocks_of_a_tower_at_most(ranks, tmp_path, recompute):
    """One rank has two passes to make, and the other one."""
    model = tiny_media.save(tmp_path / "model", "qwen2_5_vl", depth=5)
    file, cases = tiny_media.write_chats(tmp_path)
    file.write_text("".join(file.read_text().splitlines(True)[:4]))
    results = ranks.run(2, one_step, model, file, tmp_path / "out", media__chunk=1, memory__recompute=recompute)
    assert_plain(results, model, "qwen2_5_vl", cases[:4], tmp_path / "out")
    assert all(1 <= most <= 2 for *_, most in results)


def write_video_chat(folder, frames):
    pixels = np.random.default_rng(0).integers(0, 256, (frames, 16, 16, 3), dtype=np.uint8)
    tiny_media.write_video(folder / "long.mov", pixels)
    row = {"prompt": "<video>what", "completion": "a kite", "video": "long.mov"}
    case = [{"type": "video"}, {"type": "text", "text": "what"}], "a kite", [("video", pixels)]
    return tiny.write_rows(folder / "video.jsonl", [row]), [case]


@pytest.mark.parametrize("name", tiny_media.mostly_vision(["qwen3_vl", "internvl", "kimi_k25"], quick=[]))
def test_one_long_video_is_encoded_half_on_each_rank(seeing, ranks, tmp_path, name):
    file, cases = write_video_chat(tmp_path, 16)
    (whole,) = one_step(seeing(name), file, tmp_path / "one")[2]
    options = {"media__chunk": 2, "parallel__cp": 2}
    results = ranks.run(2, one_step, seeing(name), file, tmp_path / "out", **options)
    assert_plain(results, seeing(name), name, cases, tmp_path / "out")
    assert [sum(rows) for _, _, rows, _ in results] == [whole // 2] * 2
    assert all(max(rows) <= whole // 4 for _, _, rows, _ in results)


@tiny_media.needs_vision
def test_a_video_with_fewer_frames_than_ranks(seeing, ranks, tmp_path):
    file, cases = write_video_chat(tmp_path, 2)
    results = ranks.run(2, one_step, seeing("qwen3_vl"), file, tmp_path / "out", media__chunk=1)
    assert_plain(results, seeing("qwen3_vl"), "qwen3_vl", cases, tmp_path / "out")


@tiny_media.needs_vision
def test_a_tower_that_runs_twice_for_some_images_is_gathered_whole(seeing, ranks, tmp_path):
    """DeepSeek-OCR 2 cuts only a large image into tiles."""
    images, rows = [tiny_media.picture(0), tiny_media.picture(1, 96, 48)], []
    for number, image in enumerate(images):
        image.save(tmp_path / f"{number}.png")
        rows.append({"prompt": "so", "completion": "yes", "image": f"{number}.png"})
    cases = [([{"type": "image"}, {"type": "text", "text": "so"}], "yes", [("image", x)]) for x in images]
    model, file = seeing("deepseek_ocr2"), tiny.write_rows(tmp_path / "rows.jsonl", rows)
    results = ranks.run(2, one_step, model, file, tmp_path / "out")
    assert_plain(results, model, "deepseek_ocr2", cases, tmp_path / "out")
    assert Counter(len(rows) for _, _, rows, _ in results) == {1: 1, 2: 1}


@tiny_media.needs_vision
def test_recomputed_blocks_leave_a_tower_its_hidden_states(seeing, tmp_path):
    """Mistral 3 reads the output of the block before the last, which transformers collects by hooks."""
    file, cases = write_chats(tmp_path, "mistral3")
    model, processor = reference(seeing("mistral3"), "mistral3")
    plain_backward(model, processor, cases)
    engine, data = harness.engine_for(seeing("mistral3"), file, media__chunk=1)
    engine.media._memory._spare = 0
    engine.accumulate(engine.plan(data.samples(0, len(cases))))
    plain.assert_same_gradients(engine.decoder.model, model)


@pytest.mark.slow
def test_a_recomputed_pass_has_the_dropout_of_the_first(tmp_path):
    model = tiny_media.save(tmp_path / "model", "idefics3", attention_dropout=0.5)
    (file, cases), engines = tiny_media.write_chats(tmp_path), []
    for spare in (2**40, 0):
        engine, data = harness.engine_for(model, file, dropout=True, media__chunk=1)
        engine.media._memory._spare = spare
        loss = engine.accumulate(engine.plan(data.samples(0, 4)))["loss"].item()
        engines.append(engine)
    assert loss != pytest.approx(plain_backward(*reference(model, "idefics3"), cases[:4]), rel=1e-5)
    plain.assert_same_gradients(*(engine.decoder.model for engine in engines))
