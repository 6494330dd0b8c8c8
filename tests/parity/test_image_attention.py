"""Gemma 3, whose image tokens see each other: attention against a dense mask, and the model against transformers."""

import numpy as np
import pytest
import torch
import transformers

import harness
import plain
import skylift
import tiny
import tiny_media
from plain_media import logprobs, plain_backward, plain_inputs, reference
from skylift import SkyliftError, torch_compat
from skylift.models.media_encoders import MediaEncoders
from skylift.ops import attention, attention_cuda, attention_op, attention_reference, blockwise_attention
from skylift.ops.attention_reference import AttentionParams
from skylift.ops.forest import Forest, Segment
from skylift.types import MediaItem
from unit.test_ops import assert_same_function, flash_backward_by_contract, flash_by_contract, random

# In a prefix and across a chunk of the reference; over two segments; of one token; and up to the end of a root.
SPANS = [(3, 9), (240, 280), (305, 330), (335, 336), (345, 360)]
SEGMENTS = [Segment(0, 300), Segment(300, 310, 0, 300), Segment(310, 330, 1, 310), Segment(330, 340, 0, 300)]
FOREST = Forest([*SEGMENTS, Segment(340, 360)], bidirectional=SPANS)


def dense(query, key, value, params):
    seen, positions = torch.zeros(360, 360, dtype=torch.bool), torch.from_numpy(FOREST.positions())
    for leaf in (2, 3, 4):
        path = torch.from_numpy(FOREST.path(leaf))
        seen[path[:, None], path] = path[:, None] >= path
    for start, end in SPANS:
        seen[start:end, start:end] = True
    seen &= positions[:, None] - positions < (params.window or 360)
    scores = torch.einsum("qhd,khd->hqk", query, key.repeat_interleave(2, 1)) * params.scale
    return torch.einsum(
        "hqk,khd->qhd", scores.masked_fill(~seen, -torch.inf).softmax(-1), value.repeat_interleave(2, 1)
    )


@pytest.mark.parametrize("window", [None, 12])
@pytest.mark.parametrize("backend", [attention, attention_reference, attention_op, attention_cuda])
def test_bidirectional_spans_equal_the_dense_mask(monkeypatch, backend, window):
    monkeypatch.setattr(torch_compat, "varlen_flash_attention", flash_by_contract)
    monkeypatch.setattr(torch_compat, "varlen_flash_attention_backward", flash_backward_by_contract)
    qkv, params = random((360, 4, 16), (360, 2, 16), (360, 2, 16)), AttentionParams(0.2, window)
    assert_same_function(lambda: backend.attend(*qkv, FOREST, params), lambda: dense(*qkv, params), qkv)


@pytest.mark.parametrize("window", [None, 12])
@torch.no_grad()
def test_they_hold_round_a_ring_and_after_a_prefix_that_ends_inside_one(window):
    (q, k, v), params = random((360, 4, 16), (360, 2, 16), (360, 2, 16)), AttentionParams(0.2, window)
    expected, kernel = dense(q, k, v, params), attention.select_block_kernel(q, params)
    for rank in range(3):
        softmax = blockwise_attention.OnlineSoftmax.empty(q[rank::3])
        for other in np.roll(range(3), -rank).tolist():
            schedule = blockwise_attention.block_schedule(FOREST, 3, rank, other)
            kernel.merge_into(softmax, q[rank::3], k[other::3], v[other::3], schedule, params)
        torch.testing.assert_close(softmax.output, expected[rank::3])
    cut = FOREST.cut_before([250])
    is_new = tuple(segment.start >= 250 for segment in cut.segments)
    torch.testing.assert_close(attention.attend_from(is_new, q[250:], k, v, cut, params), expected[250:])


@pytest.fixture(scope="module")
def gemma(saved_once):
    return saved_once(tiny_media.save, "gemma3")


def test_the_tokens_around_an_image_are_the_processors(gemma, tmp_path):
    """It writes blank lines there, which merge with the line breaks beside them. Pan and scan adds crops."""
    (image := tiny_media.picture(0, 64, 16)).save(tmp_path / "a.png")
    texts = ["<image>\nso", "a\n<image><image>b", "a <image>"]
    rows = [{"prompt": x, "completion": "yes", "images": ["a.png"] * x.count("<image>")} for x in texts]
    cases = [(x.replace("<image>", "<start_of_image>"), "yes", [("image", image)] * x.count("<image>")) for x in texts]
    file, (model, processor) = tiny.write_rows(tmp_path / "rows.jsonl", rows), reference(gemma, "gemma3")
    for options in ({}, {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 16}):
        engine, data = harness.engine_for(gemma, file, media__processor=options)
        samples = data.samples(0, 3)
        for (sequence,), case in zip(samples, cases, strict=True):
            assert sequence.tokens[:-1].tolist() == plain_inputs(processor, *case, **options)[0].input_ids[0].tolist()
        assert (samples[0][0].tokens == tiny_media.IMAGE).sum() == 16 * (5 if options else 1)
        plain_backward(model, processor, cases, **options)
        engine.accumulate(engine.plan(samples))
        plain.assert_same_gradients(engine.decoder.model, model)


@pytest.mark.slow
def test_micro_batches_that_share_an_all_gather_keep_their_spans(gemma, ranks, tmp_path):
    file, options = tiny_media.write_chats(tmp_path)[0], {"steps": 2, "batch_size": 8, "lr": 1e-2, "optim__eps": 1e-4}
    harness.train(gemma, file, tmp_path / "one", **options)
    ranks.run(2, harness.train, gemma, file, tmp_path / "two", **options, micro_tokens=70, memory__batches_per_gather=2)
    harness.assert_same_run(tmp_path / "two", tmp_path / "one")


def test_sampled_log_probabilities_are_those_of_transformers(gemma, tmp_path):
    trainer, (model, processor) = skylift.Trainer.from_pretrained(gemma, precision="fp32"), reference(gemma, "gemma3")
    name, image = tiny_media.write_media(tmp_path, "image", 0)
    rows = [{"prompt": f"<image>{text}", "image": str(tmp_path / name)} for text in ("what", "why")]
    for (completion,) in trainer.sample(rows, n=1, max_new_tokens=4, seed=0):
        (sequence,) = completion.sample
        inputs = plain_inputs(processor, [{"type": "image"}], None, [("image", image)])[0]
        ids, start = torch.from_numpy(sequence.tokens).long()[None], len(sequence) - len(completion.tokens)
        is_image = (ids == tiny_media.IMAGE) & (torch.arange(len(sequence)) < start)
        inputs = {"input_ids": ids, "token_type_ids": is_image.long(), "pixel_values": inputs["pixel_values"]}
        assert list(completion.logprobs) == pytest.approx(logprobs(model, inputs, start).tolist(), abs=1e-4)


def test_text_alone_trains_the_language_model(gemma, chats, tmp_path):
    (line,) = harness.train(gemma, chats, tmp_path / "out", steps=1, lr=1e-2, optim__weight_decay=0.1)
    before, after = (plain.load(x, transformers.AutoModelForCausalLM) for x in (gemma, tmp_path / "out" / "model"))
    assert line["loss"] == pytest.approx(plain.backward(before, [x for (x,) in harness.epoch(gemma, chats)[:4]]))
    changed = {name for name, x in after.named_parameters() if not torch.equal(x, before.get_parameter(name))}
    assert changed == {name for name, _ in after.named_parameters() if ".language_model." in name}


def test_images_are_refused_where_its_own_attention_would_run(gemma, tmp_path):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    changes = {"max_position_embeddings": 20, "rope_parameters": {"full_attention": rope, "sliding_attention": rope}}
    with pytest.raises(SkyliftError, match="image tokens see each other"):
        harness.train(
            gemma, tiny_media.write_chats(tmp_path)[0], tmp_path / "out", model_config=changes, max_length=200
        )


def test_a_family_with_another_mask_is_refused():
    """In PaliGemma the whole prompt is bidirectional. Under Skylift's attention, transformers builds no mask at all."""
    fields, ids = tiny_media.FAMILIES["gemma3"][0], torch.tensor([[1, *[tiny_media.IMAGE] * 16, 1]])
    text, tower = tiny.FAMILIES["llama"][1] | {"model_type": "gemma"}, fields["vision_config"] | {"projection_dim": 32}
    config = transformers.PaliGemmaConfig(
        text_config=text, vision_config=tower, image_token_index=tiny_media.IMAGE, projection_dim=32
    )
    encoders = MediaEncoders(transformers.PaliGemmaForConditionalGeneration(config))
    inputs = {"input_ids": ids, "pixel_values": torch.zeros(1, 3, 16, 16)}
    with pytest.raises(SkyliftError, match="a mask of its own"):
        encoders.encode([MediaItem("image", "0", b"", 1, ids[0, 1:-1].numpy())], inputs)
