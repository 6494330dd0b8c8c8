"""Models with towers against plain transformers, one sample at a time through the family's own processor."""

import json
from functools import partial

import pytest
import safetensors.torch
import torch
import transformers

import harness
import plain
import rl_tasks
import tiny
import tiny_media
from plain_media import greedy, logprobs, plain_backward, plain_inputs, reference, small, write_chats
from skylift import SkyliftError
from tiny_media import FAMILIES, KINDS

STEPS = {"steps": 3, "batch_size": 5, "lr": 1e-2, "optim__eps": 1e-4, "optim__schedule": "constant"}


@pytest.fixture(scope="module")
def seeing(saved_once):
    return partial(saved_once, tiny_media.save)


WITHOUT_TORCHVISION = ["idefics3", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "internvl", "glm4v", "qwen2_audio", "gemma3"]
# Those that also take video run again with torchvision.
NAMES = WITHOUT_TORCHVISION + [
    pytest.param(name, marks=tiny_media.VISION, id=f"{name}-vision")
    for name in FAMILIES
    if name not in WITHOUT_TORCHVISION or "video" in KINDS[name]
]


@pytest.mark.parametrize("name", NAMES)
def test_packed_and_shared_steps_equal_plain_transformers(seeing, tmp_path, name):
    file, cases = write_chats(tmp_path, name)
    model, processor = reference(seeing(name), name)
    expected = plain_backward(model, processor, cases, **small(name))
    settings = [{}, {"micro_tokens": 90, "media__chunk": 1, "memory__recompute": "full", "share_prefixes": False}]
    for options in settings:
        engine, data = harness.engine_for(seeing(name), file, media__processor=small(name), **options)
        step = engine.plan(data.samples(0, len(cases)))
        assert len(step.media.items) == 4  # of the 8 that the rows name
        assert (step.computed_tokens < step.tokens) == (not options)
        assert engine.accumulate(step)["loss"].item() == pytest.approx(expected, rel=1e-5)
        plain.assert_same_gradients(engine.decoder.model, model)


LAYOUTS = [("qwen3_5", 2, ""), ("qwen3_omni_moe_thinker", 2, "replicas=2")]
LAYOUTS += [
    ("qwen2_5_vl", 2, x) for x in ("tp=2", "cp=2", "cp=2 cp_mode=ring", "pp=2", "pp=2 pp_schedule=1f1b pp_layers=1,2")
]
LAYOUTS += [("qwen2_5_vl", 4, "tp=2 pp=2"), ("qwen2_5_vl", 4, "replicas=2"), ("qwen3_vl", 4, "tp=2 cp=2")]
LAYOUTS += [("kimi_k25", 2, "ep=2"), ("qwen3_5_moe", 2, "ep=2 cp=2")]
LAYOUTS += [("gemma3", 2, "cp=2 cp_mode=ring"), ("gemma3", 4, "tp=2 pp=2")]
QUICK = [("qwen3_5", 2, ""), ("qwen2_5_vl", 4, "tp=2 pp=2"), ("qwen3_vl", 4, "tp=2 cp=2")]


@pytest.mark.parametrize("case", tiny_media.mostly_vision(LAYOUTS, QUICK), ids=str)
@pytest.mark.slow
def test_a_layout_equals_one_process(seeing, ranks, tmp_path, case):
    """With two samples a step, some ranks have no image and some no sample."""
    name, size, words = case
    if "tp=" in words and not transformers.AutoConfig.from_pretrained(seeing(name)).text_config.base_model_tp_plan:
        pytest.skip("this transformers has no tensor-parallel plan for it")
    file, options = write_chats(tmp_path, name)[0], STEPS | {"batch_size": 2, "steps": 4}
    options |= {"optim__weight_decay": 0.1, "data__validation": 1, "media__processor": small(name)}
    harness.train(seeing(name), file, tmp_path / "single", **options)
    ranks.run(size, harness.train, seeing(name), file, tmp_path / "out", **options, **harness.parallel(words))
    harness.assert_same_run(tmp_path / "out", tmp_path / "single")


@pytest.mark.parametrize(
    "options",
    harness.mostly_slow(
        [
            {"media__freeze": ["encoder", "language"]},
            {"media__freeze": ["encoder", "projector"], "memory__batches_per_gather": 2, "micro_tokens": 60},
            {"lora__rank": 2, "lora__full": ["merger"], "method": "dpo"},
            {"lora__rank": 2, "lora__targets": ["qkv"], "memory__recompute": "full"},
            {"method": "reward"},
        ],
        quick=[{"media__freeze": ["encoder", "language"]}],
    ),
    ids=str,
)
def test_frozen_parts_and_other_methods_are_sharded_too(seeing, ranks, tmp_path, options):
    model, file = seeing("qwen2_5_vl"), tiny_media.write_chats(tmp_path, pairs=True)[0]
    harness.train(model, file, tmp_path / "single", **STEPS | options | {"memory__batches_per_gather": 1})
    ranks.run(2, harness.train, model, file, tmp_path / "out", **STEPS | options)
    harness.assert_same_run(tmp_path / "out", tmp_path / "single")


def test_each_part_has_its_own_rate_and_the_export_loads(seeing, tmp_path):
    file, cases = tiny_media.write_chats(tmp_path)
    options = {
        "media__encoder_lr": 1e-3,
        "media__projector_lr": 3e-2,
        "media__processor": {"do_image_splitting": False},
    }
    harness.train(seeing("idefics3"), file, tmp_path / "out", **STEPS | {"batch_size": 8, "optim__clip": 0}, **options)
    model, processor = reference(seeing("idefics3"), "idefics3")
    parts = [
        (model.model.vision_model, 1e-3),
        (model.model.connector, 3e-2),
        (model.model.text_model, 1e-2),
        (model.lm_head, 1e-2),
    ]
    optimizer = torch.optim.AdamW([{"params": x.parameters(), "lr": lr} for x, lr in parts], eps=1e-4, weight_decay=0)
    for _ in range(3):
        plain_backward(model, processor, cases, do_image_splitting=False)
        optimizer.step()
    trained = plain.load(tmp_path / "out" / "model", transformers.AutoModelForImageTextToText)
    torch.testing.assert_close(trained.state_dict(), model.state_dict(), rtol=1e-4, atol=1e-4)
    saved = transformers.AutoProcessor.from_pretrained(tmp_path / "out" / "model")
    assert plain_inputs(saved, *cases[0])[1] == plain_inputs(processor, *cases[0], do_image_splitting=False)[1]


@pytest.mark.parametrize(
    ("frozen", "passes"), [(["encoder"], 1), ([], 1), ([], 2)], ids=["frozen", "kept", "recomputed"]
)
def test_an_image_is_encoded_once_and_a_frozen_encoder_keeps_nothing(seeing, tmp_path, frozen, passes):
    file, cases = tiny_media.write_chats(tmp_path)
    options = {"media__freeze": frozen, "micro_tokens": 80, "memory__recompute": ["none", "full"][passes - 1]}
    engine, data = harness.engine_for(seeing("qwen2_5_vl"), file, **options)
    visual, seen = engine.decoder.model.model.visual, []
    visual.blocks[-1].register_forward_hook(lambda _, __, output: seen.append((len(output), output.requires_grad)))
    step = engine.plan(data.samples(0, len(cases)))
    engine.accumulate(step)
    assert len(step.batches) > 2
    patches = (2 * 24 * 16 + 16 * 32 + 16 * 16) // 4**2
    assert seen == [(patches, False)] * (passes - 1) + [(patches, not frozen)]
    assert all(x.grad is not None for x in visual.merger.parameters())
    assert all((x.grad is None) == bool(frozen) for x in visual.blocks.parameters())


def test_dpo_tells_pairs_apart_by_their_images(seeing, tmp_path):
    file, cases = tiny_media.write_chats(tmp_path, pairs=True)
    options = STEPS | {"method": "dpo", "batch_size": 8, "dpo__beta": 0.5}
    harness.train(seeing("qwen3_vl"), file, tmp_path / "one", **options | {"steps": 1})
    second = harness.train(seeing("qwen3_vl"), file, tmp_path / "two", **options | {"steps": 2})[1]
    (start, processor), after = (
        reference(seeing("qwen3_vl"), "qwen3_vl"),
        reference(tmp_path / "one" / "model", "qwen3_vl")[0],
    )

    def gain(parts, answer, media):
        inputs = plain_inputs(processor, parts, answer, media)
        return logprobs(after, *inputs).sum() - logprobs(start, *inputs).sum()

    margins = torch.stack([gain(parts, answer, media) - gain(parts, "hills", media) for parts, answer, media in cases])
    assert second["reward_margin"] == pytest.approx(0.5 * margins.mean().item(), rel=1e-4)


def test_captions_are_pretrained_on_whole(seeing, tmp_path):
    name, image = tiny_media.write_media(tmp_path, "image", 0)
    file = tiny.write_rows(tmp_path / "text.jsonl", [{"text": "see <image> a kite", "image": name}])
    (line,) = harness.train(seeing("qwen2_5_vl"), file, tmp_path / "out", method="pretrain", steps=1, batch_size=1)
    model, processor = reference(seeing("qwen2_5_vl"), "qwen2_5_vl")
    text = "see <|vision_start|><|image_pad|><|vision_end|> a kite<|endoftext|>"
    inputs = processor(text=[text], images=[image], return_tensors="pt")
    words = inputs["input_ids"][0, 1:] < tiny_media.START
    assert line["loss"] == pytest.approx(-logprobs(model, inputs, 1)[words].mean().item(), rel=1e-5)


def test_a_model_with_towers_trains_on_text_alone(seeing, chats, tmp_path):
    harness.train(seeing("internvl"), chats, tmp_path / "out", steps=1, lr=1e-2, optim__weight_decay=0.1)
    before, after = (reference(x, "internvl")[0].state_dict() for x in (seeing("internvl"), tmp_path / "out" / "model"))
    assert all(
        torch.equal(x, after[name]) != ("language_model" in name or "lm_head" in name) for name, x in before.items()
    )
    with pytest.raises(SkyliftError, match=r"--media\.freeze has no effect here: it needs data with images"):
        harness.train(seeing("internvl"), chats, tmp_path / "no", media__freeze=["language"])


@pytest.mark.parametrize("name", tiny_media.mostly_vision(FAMILIES, quick=["qwen3_vl", "qwen3_5"]))
def test_generate_takes_media_and_equals_transformers(seeing, cli, tmp_path, name):
    file, cases = write_chats(tmp_path, name)
    status, output, _ = cli(
        "generate",
        "--model",
        seeing(name),
        "--data",
        file,
        "--temperature",
        0,
        "--max-new-tokens",
        5,
        "--media.processor",
        json.dumps(small(name)),
    )
    assert status == 0
    model, processor = reference(seeing(name), name)
    for line, (parts, _, media) in zip(output.splitlines(), cases, strict=True):
        assert json.loads(line)["tokens"] == greedy(model, processor, parts, media, 5, **small(name))


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{}, {"method": "dapo"}, {"method": "ppo"}, {"rl__engine": "process", "rl__kl": 0.1}],
    ids=str,
)
def test_rl_takes_images_and_survives_a_sampled_placeholder(seeing, tmp_path, options):
    model = reference(seeing("qwen3_vl"), "qwen3_vl")[0]
    with torch.no_grad():
        model.get_input_embeddings().weight[:, 0] += 10
        model.lm_head.weight[tiny_media.IMAGE, 0] = 0.8
    model.save_pretrained(tmp_path / "model")
    tiny_media.processor("qwen3_vl").save_pretrained(tmp_path / "model")
    file, options = tiny_media.write_chats(tmp_path)[0], rl_tasks.SMALL | options
    lines = harness.train(tmp_path / "model", file, tmp_path / "out", **options)
    assert any(tiny_media.IMAGE in episode["tokens"] for episode in rl_tasks.episodes(tmp_path / "out", 1))
    assert all(line["logprob_gap"] < 1e-4 and line["grad_norm"] > 0 for line in lines)
    harness.train(tmp_path / "model", file, tmp_path / "again", **options, rl__replay=tmp_path / "out", micro_tokens=70)
    harness.assert_same_run(tmp_path / "again", tmp_path / "out")


@pytest.mark.slow
def test_a_reward_model_sees_the_image(seeing, tmp_path):
    model, file = seeing("idefics3"), tiny_media.write_chats(tmp_path, pairs=True)[0]
    harness.train(model, file, tmp_path / "judge", method="reward", steps=1)
    rows = [{"prompt": "what", "image": name} for name in ("0.png", "3.png", "0.png")]
    options = rl_tasks.SMALL | {
        "rl__reward": [f"model:{tmp_path}/judge/model"],
        "rl__top_k": 1,
        "rl__max_new_tokens": 1,
    }
    harness.train(model, tiny.write_rows(tmp_path / "ask.jsonl", rows), tmp_path / "out", **options | {"steps": 1})
    first, other, again = (episode["reward"] for episode in rl_tasks.episodes(tmp_path / "out", 1)[::4])
    assert first == again != other


@pytest.mark.parametrize("kind", tiny_media.mostly_vision(["qwen2_5_omni", "qwen3_omni_moe"], quick=[]))
def test_the_published_omni_layout_keeps_what_speaks(seeing, tmp_path, kind):
    name = f"{kind}_thinker"
    thinker = reference(seeing(name), name)[0]
    config = transformers.AutoConfig.for_model(kind, thinker_config=thinker.config.to_dict(), enable_audio_output=False)
    whole = transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING[type(config)](config)
    whole.thinker.load_state_dict(thinker.state_dict())
    whole.save_pretrained(tmp_path / "model")
    tiny_media.processor(name).save_pretrained(tmp_path / "model")
    stored = harness.weights(tmp_path) | {"talker.weight": torch.ones(3)}
    safetensors.torch.save_file(stored, tmp_path / "model" / "model.safetensors", {"format": "pt"})
    file = tiny_media.write_chats(tmp_path, ("audio", "image"))[0]
    ours = harness.train(tmp_path / "model", file, tmp_path / "out", **STEPS)
    alone = harness.train(seeing(name), file, tmp_path / "alone", **STEPS)
    assert harness.column(ours, "loss") == pytest.approx(harness.column(alone, "loss"))
    saved = harness.weights(tmp_path / "out")
    assert saved.keys() == stored.keys()
    assert not torch.equal(saved["thinker.lm_head.weight"], stored["thinker.lm_head.weight"])
    trained, expected = (reference(tmp_path / run / "model", name)[0] for run in ("out", "alone"))
    torch.testing.assert_close(trained.state_dict(), expected.state_dict())


@tiny_media.needs_vision
def test_the_balancing_loss_counts_image_tokens(seeing, tmp_path):
    file, cases = tiny_media.write_chats(tmp_path)
    model, processor = reference(seeing("qwen3_vl_moe"), "qwen3_vl_moe")
    plain_backward(model, processor, cases)
    for case in cases:
        inputs = plain_inputs(processor, *case, ending="\n")[0]
        (0.5 * model(**inputs, output_router_logits=True).aux_loss / len(cases)).backward()
    engine, data = harness.engine_for(seeing("qwen3_vl_moe"), file, moe__aux_weight=0.5)
    engine.accumulate(engine.plan(data.samples(0, len(cases))))
    plain.assert_same_gradients(engine.decoder.model, model)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"lora__rank": 2, "lora__full": ["merger"]}], ids=["full", "adapter"])
def test_bf16_stays_near_fp32_and_its_export_generates(seeing, ranks, cli, tmp_path, options):
    model, file, options = seeing("qwen3_vl"), tiny_media.write_chats(tmp_path)[0], STEPS | options | {"lr": 1e-3}
    exact = harness.column(harness.train(model, file, tmp_path / "fp32", **options), "loss")
    alone = harness.train(model, file, tmp_path / "one", **options, precision="bf16")
    sharded = ranks.run(2, harness.train, model, file, tmp_path / "two", **options, precision="bf16")[0]
    assert harness.column(alone + sharded, "loss") == pytest.approx(2 * exact, rel=1e-2)
    words = "--data", file, "--max-new-tokens", 2, "--precision", "bf16"
    assert len(cli("generate", "--model", tmp_path / "two" / "model", *words)[1].splitlines()) == 8
