"""Tiny random multimodal models with their families' real processors, and made-up media."""

import copy
import importlib.util
import io
import wave

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import tiny

HAS_TORCHVISION = bool(importlib.util.find_spec("torchvision"))
# The marks of a test that `make test-vision` runs, with torchvision.
VISION = [pytest.mark.slow, pytest.mark.vision, pytest.mark.skipif(not HAS_TORCHVISION, reason="needs torchvision")]
_QWEN = [
    "<|vision_start|>",
    "<|image_pad|>",
    "<|video_pad|>",
    "<|vision_end|>",
    "<|audio_bos|>",
    "<|AUDIO|>",
    "<|audio_eos|>",
]
START, IMAGE, VIDEO, END, AUDIO_START, AUDIO, AUDIO_END = range(259, 266)
_TEXT = {
    **{"vocab_size": 320, "eos_token_id": tiny.TURN_END, "bos_token_id": None, "pad_token_id": None},
    **{"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "initializer_range": 0.1},
    **{"num_attention_heads": 2, "num_key_value_heads": 2},
}
_IDS = {"image_token_id": IMAGE, "video_token_id": VIDEO, "vision_start_token_id": START, "vision_end_token_id": END}
_TOWER = {"hidden_size": 16, "intermediate_size": 24, "patch_size": 4, "initializer_range": 0.1}
_QWEN_TOWER = {**_TOWER, "depth": 3, "num_heads": 2, "out_hidden_size": 32}
_WINDOWS = {**_QWEN_TOWER, "window_size": 16, "fullatt_block_indexes": [1]}
_PLAIN_TOWER = {**_TOWER, "num_hidden_layers": 3, "num_attention_heads": 2}
_EAR = {"num_mel_bins": 8, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 24, "d_model": 16}
_SPEECH = {**_EAR, "encoder_layers": 2, "output_dim": 32, "downsample_hidden_size": 4, "initializer_range": 0.1}
_DEEPSTACK = {**_QWEN_TOWER, "num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "head_dim": 16}
_EXPERTS |= {"router_aux_loss_coef": 0.0}
_SAM = {"hidden_size": 8, "output_channels": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 6}
_SAM |= {"image_size": 48, "window_size": 4, "global_attn_indexes": [1], "downsample_channels": [8, 32]}
_GLM = ["<|begin_of_image|>", "<|image|>", "<|video|>", "<|end_of_image|>", "<|begin_of_video|>", "<|end_of_video|>"]
_GLM_IDS = {"image_token_id": IMAGE, "video_token_id": VIDEO, "image_start_token_id": START, "image_end_token_id": END}
_GLM_IDS |= {"video_start_token_id": 263, "video_end_token_id": 264}
_PATCHES = {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 1024}}


def needs_vision(test):
    for mark in VISION:
        test = mark(test)
    return test


def mostly_vision(values, quick):
    """Parameters of which the `quick` ones run in `make test`, and the others with torchvision."""
    return [pytest.param(value, marks=() if value in quick else VISION) for value in values]


def _axes(*sections):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": list(sections)}}


# name: (config, the special tokens in the order of the ids above, what the template writes for each kind)
_QWEN_PARTS = {"image": (0, 1, 3), "video": (0, 2, 3), "audio": (4, 5, 6)}
FAMILIES = {
    "idefics3": (
        {"text_config": {**_TEXT, "model_type": "llama"}, "vision_config": {**_PLAIN_TOWER, "image_size": 16}}
        | {"image_token_id": IMAGE, "scale_factor": 2, "pad_token_id": None},
        ["<fake_token_around_image>", "<image>", "<global-img>", "<end_of_utterance>"],
        {"image": (1,)},
    ),
    "qwen2_5_vl": ({"text_config": _TEXT | _axes(2, 3, 3), "vision_config": _WINDOWS, **_IDS}, _QWEN, _QWEN_PARTS),
    "qwen3_vl": (
        {"text_config": {**_TEXT, **_axes(4, 2, 2), "head_dim": 16}, **_IDS} | {"vision_config": _DEEPSTACK},
        _QWEN,
        _QWEN_PARTS,
    ),
    "qwen3_5": (
        {"vision_config": {**_QWEN_TOWER, "num_position_embeddings": 16}, **_IDS}
        | {"text_config": tiny.FAMILIES["qwen3_5"][1] | _axes(2, 1, 1) | {"vocab_size": 320}},
        _QWEN,
        _QWEN_PARTS,
    ),
    "internvl": (
        {"text_config": {**_TEXT, "model_type": "qwen2"}, "vision_config": {**_PLAIN_TOWER, "image_size": 16}}
        | {"image_token_id": IMAGE, "image_seq_length": 4},
        ["<img>", "<IMG_CONTEXT>", "<video>", "</img>"],
        {"image": (1,), "video": (2,)},
    ),
    "glm4v": (
        {"text_config": _TEXT | _axes(2, 3, 3), "vision_config": {**_QWEN_TOWER, "image_size": 16}, **_GLM_IDS},
        _GLM,
        {"image": (0, 1, 3), "video": (4, 2, 5)},
    ),
    "kimi_k25": (
        {"text_config": {**tiny.FAMILIES["deepseek_v3"][1], "model_type": "deepseek_v3", "vocab_size": 320}, **_IDS}
        | {"vision_config": {**_PLAIN_TOWER, "pos_emb_height": 4, "pos_emb_width": 4}, "projection_hidden_size": 16},
        ["<|media_begin|>", "<|media_pad|>", "<|kimi_k25_video_placeholder|>", "<|media_end|>", "<|media_content|>"],
        {"image": (0, 1, 3), "video": (2,)},
    ),
    "qwen2_audio": (
        {"text_config": {**_TEXT, "model_type": "qwen2"}, "audio_token_index": AUDIO} | {"audio_config": {**_EAR}},
        _QWEN,
        _QWEN_PARTS,
    ),
    "qwen2_5_omni_thinker": (
        {"text_config": _TEXT | _axes(2, 3, 3), "vision_config": _WINDOWS, "vision_start_token_id": START}
        | {"audio_config": {**_EAR, "n_window": 10, "output_dim": 32}}
        | {"audio_token_index": AUDIO, "image_token_index": IMAGE, "video_token_index": VIDEO}
        | {"audio_start_token_id": AUDIO_START, "audio_end_token_id": AUDIO_END},
        _QWEN,
        _QWEN_PARTS,
    ),
    "qwen3_vl_moe": (
        {"text_config": _TEXT | _EXPERTS | _axes(4, 2, 2), "vision_config": _DEEPSTACK, **_IDS},
        _QWEN,
        _QWEN_PARTS,
    ),
    "qwen3_5_moe": (
        {"vision_config": {**_QWEN_TOWER, "num_position_embeddings": 16}, **_IDS}
        | {
            "text_config": tiny.FAMILIES["qwen3_5_moe"][1]
            | _axes(2, 1, 1)
            | {"vocab_size": 320, "router_aux_loss_coef": 0.0}
        },
        _QWEN,
        _QWEN_PARTS,
    ),
    "qwen3_omni_moe_thinker": (
        {"text_config": _TEXT | _EXPERTS | _axes(4, 2, 2), "vision_config": _DEEPSTACK, "audio_config": _SPEECH}
        | {**_IDS, "audio_token_id": AUDIO, "audio_start_token_id": AUDIO_START},
        _QWEN,
        _QWEN_PARTS,
    ),
    "glm4v_moe": (
        {"text_config": tiny.FAMILIES["glm4_moe"][1] | _axes(2, 1, 1) | {"vocab_size": 320, "head_dim": 16}}
        | {"vision_config": {**_QWEN_TOWER, "image_size": 16}, **_GLM_IDS},
        _GLM,
        {"image": (0, 1, 3), "video": (4, 2, 5)},
    ),
    "internvl3_5": (
        {"text_config": {**_TEXT, **_EXPERTS, "model_type": "qwen3_moe"}, "image_token_id": IMAGE}
        | {"vision_config": {**_PLAIN_TOWER, "image_size": 16, "norm_type": "rms_norm", "use_qk_norm": True}}
        | {"image_seq_length": 4},
        ["<img>", "<IMG_CONTEXT>", "<video>", "</img>"],
        {"image": (1,), "video": (2,)},
    ),
    "mistral3": (
        {"text_config": {**_TEXT, "model_type": "mistral", "head_dim": 16, "sliding_window": None}}
        | {"vision_config": {**_PLAIN_TOWER, "model_type": "pixtral", "image_size": 32}, "image_token_index": IMAGE}
        | {"vision_feature_layer": -2, "tie_word_embeddings": False},
        ["[IMG_BREAK]", "[IMG]", "[IMG_END]"],
        {"image": (1,)},
    ),
    "gemma3": (  # An image has more tokens than the sliding window.
        {"text_config": tiny.FAMILIES["gemma3"][1] | {"vocab_size": 320, "eos_token_id": tiny.TURN_END}}
        | {"vision_config": {**_PLAIN_TOWER, "image_size": 16, "vision_use_head": False}, "mm_tokens_per_image": 16}
        | {"boi_token_index": START, "image_token_index": IMAGE, "eoi_token_index": VIDEO},
        ["<start_of_image>", "<image_soft_token>", "<end_of_image>"],
        {"image": (0,)},
    ),
    "deepseek_ocr2": (
        {"text_config": {**_TEXT, "n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}}
        | {"vision_config": {"sam_config": _SAM, "encoder_config": {**_TEXT, "num_hidden_layers": 1}}}
        | {"image_token_id": IMAGE},
        ["<unused>", "<image>"],
        {"image": (1,)},
    ),
    "qwen3_asr": (
        {"text_config": {**_TEXT, "model_type": "qwen3", "head_dim": 16}, "audio_config": _SPEECH}
        | {"audio_token_id": AUDIO, "pad_token_id": tiny.END_OF_TEXT, "eos_token_id": tiny.TURN_END},
        _QWEN,
        _QWEN_PARTS,
    ),
}
FAMILIES["deepseek_ocr2"][0]["text_config"]["mlp_layer_types"] = ["dense", "sparse", "sparse"]
MODEL_TYPES = {name: name for name in FAMILIES} | {"internvl3_5": "internvl"}
KINDS = dict.fromkeys(FAMILIES, ("image", "video"))
KINDS |= dict.fromkeys(["idefics3", "mistral3", "gemma3", "deepseek_ocr2"], ("image",))
KINDS |= dict.fromkeys(["qwen2_audio", "qwen3_asr"], ("audio",))
# transformers cannot run both in one of its samples.
KINDS |= dict.fromkeys(["glm4v", "glm4v_moe"], ("video", "video", "image", "video"))
KINDS["qwen2_5_omni_thinker"] = ("image", "video", "audio")
KINDS["qwen3_omni_moe_thinker"] = ("audio", "image", "video")


def _template(specials, parts):
    cases = "".join(f"{{% elif x.type == '{k}' %}}{''.join(specials[n] for n in ns)}" for k, ns in parts.items())
    typed = f"{{% for x in m.content %}}{{% if x.type == 'text' %}}{{{{ x.text }}}}{cases}{{% endif %}}{{% endfor %}}"
    return tiny.CHATML.replace(
        "{{ m.content }}", f"{{% if m.content is string %}}{{{{ m.content }}}}{{% else %}}{typed}{{% endif %}}"
    )


def _class(name):
    """Without torchvision there is no video processor, so these tests leave it out and take Pillow's for images."""
    if "ImageProcessor" in name and not HAS_TORCHVISION:
        kind = getattr(transformers, f"{name}Pil", None)
        return kind if kind and not getattr(kind, "is_dummy", False) else pytest.skip("needs torchvision")
    kind = getattr(transformers, name)
    if HAS_TORCHVISION or not hasattr(kind, "get_attributes"):
        return kind
    names = [x for x in kind.get_attributes() if x != "video_processor"]
    if names != kind.get_attributes()[: len(names)]:
        pytest.skip("needs torchvision")
    return type(name, (kind,), {"get_attributes": classmethod(lambda _: names), "__module__": kind.__module__})


_QWEN_EYES = ("Qwen2VLImageProcessor", "Qwen2VLVideoProcessor", _PATCHES)
_QWEN3_EYES = ("Qwen2VLImageProcessor", "Qwen3VLVideoProcessor", _PATCHES)
_TILES = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
_OCR_SIZES = {"size": {"height": 48, "width": 48}, "tile_size": 48}
_PROCESSORS = {
    "idefics3": ("Idefics3Processor", "Idefics3ImageProcessor", None, _TILES),
    "qwen2_5_vl": ("Qwen2_5_VLProcessor", *_QWEN_EYES),
    "qwen3_vl": ("Qwen3VLProcessor", *_QWEN3_EYES),
    "qwen3_5": ("Qwen3VLProcessor", *_QWEN3_EYES),
    "internvl": (
        "InternVLProcessor",
        "GotOcr2ImageProcessor",
        "InternVLVideoProcessor",
        {"size": {"height": 16, "width": 16}},
    ),
    "glm4v": ("Glm4vProcessor", "Glm4vImageProcessor", "Glm4vVideoProcessor", _PATCHES),
    "kimi_k25": ("Kimi_K25Processor", "Kimi_K25ImageProcessor", "Kimi_K25VideoProcessor", {"patch_size": 4}),
    "qwen2_audio": ("Qwen2AudioProcessor", None, None, {}),
    "qwen2_5_omni_thinker": ("Qwen2_5OmniProcessor", *_QWEN_EYES),
}
_PROCESSORS |= {
    "qwen3_vl_moe": _PROCESSORS["qwen3_vl"],
    "qwen3_5_moe": _PROCESSORS["qwen3_vl"],
    "qwen3_omni_moe_thinker": ("Qwen3OmniMoeProcessor", *_QWEN_EYES),
    "glm4v_moe": _PROCESSORS["glm4v"],
    "internvl3_5": _PROCESSORS["internvl"],
    "mistral3": ("PixtralProcessor", "PixtralImageProcessor", None, {"size": {"longest_edge": 32}, "patch_size": 4}),
    "gemma3": ("Gemma3Processor", "Gemma3ImageProcessor", None, {"size": {"height": 16, "width": 16}}),
    "deepseek_ocr2": ("DeepseekOcr2Processor", "DeepseekOcr2ImageProcessor", None, _OCR_SIZES),
    "qwen3_asr": ("Qwen3ASRProcessor", None, None, {}),
}
_OPTIONS = {
    "idefics3": {"image_seq_len": 4},
    "internvl": {"image_seq_length": 4},
    "mistral3": {"patch_size": 4, "spatial_merge_size": 2},
    "gemma3": {"image_seq_length": 16},
    "deepseek_ocr2": {"patch_size": 1},
}
_NAMED = {
    "internvl": {"start_image_token": 0, "context_image_token": 1, "video_token": 2, "end_image_token": 3},
    "qwen2_5_omni_thinker": dict(
        zip(["vision_bos_token", "image_token", "video_token", "vision_eos_token"], range(4), strict=True)
    )
    | {"audio_bos_token": 4, "audio_token": 5, "audio_eos_token": 6},
    "gemma3": {"boi_token": 0, "image_token": 1, "eoi_token": 2},
    "qwen3_asr": {"audio_bos_token": 4, "audio_token": 5, "audio_eos_token": 6},
}
_NAMED["qwen3_omni_moe_thinker"] = _NAMED["qwen2_5_omni_thinker"]


def processor(name, seconds=1):
    (_, specials, parts), (whole, image, video, sizes) = FAMILIES[name], _PROCESSORS[name]
    named = {key: specials[number] for key, number in _NAMED.get(MODEL_TYPES[name], {}).items()}
    backend = tiny.tokenizer(specials=specials).backend_tokenizer
    if name == "gemma3":  # whose tokenizer has a token for each run of line breaks
        backend.add_tokens(["\n" * count for count in (2, 3, 4)])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        **{"eos_token": "<|endoftext|>", "pad_token": "<|endoftext|>", "extra_special_tokens": named},
    )
    given = {"image_processor": _class(image)(**sizes)} if image else {}
    given |= {"video_processor": _class(video)(**sizes)} if video and HAS_TORCHVISION else {}
    if "audio" in KINDS[name]:
        extractor = getattr(transformers, "Qwen3ASRFeatureExtractor" if "asr" in name else "WhisperFeatureExtractor")
        given["feature_extractor"] = extractor(feature_size=8, chunk_length=seconds)
    given |= _OPTIONS.get(MODEL_TYPES[name], {})
    return _class(whole)(tokenizer=tokenizer, chat_template=_template(specials, parts), **given)


def model_class(name):
    return transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING[transformers.CONFIG_MAPPING[MODEL_TYPES[name]]]


def save(folder, name, seconds=1, **tower):
    """`tower` changes the config of the vision tower."""
    kind, configs = MODEL_TYPES[name], transformers.CONFIG_MAPPING
    if kind not in configs or configs[kind] not in transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING:
        pytest.skip(f"this transformers has no {name}")
    processor(name, seconds).save_pretrained(folder)
    torch.manual_seed(0)
    fields = copy.deepcopy(FAMILIES[name][0])
    fields.get("vision_config", {}).update(tower)
    fields.get("audio_config", {})["max_source_positions"] = 50 * seconds
    model = model_class(name)(transformers.AutoConfig.for_model(kind, **fields))
    with torch.no_grad():
        for tensor in model.parameters():
            tensor += 0.1 * torch.randn_like(tensor) * (tensor.ndim == 1 or not tensor.any())
    model.save_pretrained(folder)
    return folder


def picture(seed, width=24, height=16):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def encoded(image, kind="PNG", **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def write_video(path, frames, fps=2):
    """Without loss."""
    av = pytest.importorskip("av")
    with av.open(str(path), "w") as container:
        stream = container.add_stream("png", fps, width=frames.shape[2], height=frames.shape[1], pix_fmt="rgb24")
        for frame in [*(av.VideoFrame.from_ndarray(x, "rgb24") for x in frames), None]:
            container.mux(stream.encode(frame))


def write_sound(path, samples, rate=16000):
    """`samples` are [length, channels] int16."""
    with wave.open(str(path), "wb") as file:
        file.setparams((samples.shape[1], 2, rate, 0, "NONE", ""))
        file.writeframes(samples.astype("<i2").tobytes())


def write_media(folder, kind, seed):
    """(the file's name, what it should decode to). Their sizes differ with the seed, every third one being alike."""
    generator = np.random.default_rng(seed)
    if kind == "image":
        (image := picture(seed, *[(24, 16), (16, 32), (16, 16)][seed % 3])).save(folder / f"{seed}.png")
        return f"{seed}.png", image
    if kind == "video":
        write_video(
            folder / f"{seed}.mov", frames := generator.integers(0, 256, (4, 16, 16 + seed % 3 * 8, 3), dtype=np.uint8)
        )
        return f"{seed}.mov", frames
    write_sound(folder / f"{seed}.wav", samples := generator.integers(-9000, 9000, (4000 + seed % 3 * 3000, 1)))
    return f"{seed}.wav", (samples[:, 0] / 32768).astype(np.float32)


def write_chats(folder, kinds=("image",), pairs=False, most=2):
    """(the file, for each row its question, its answer and its decoded media).

    Rows share media; two that differ have one size and one question; one has `most` and one has none.
    """
    uses = [(0,), (0,), (3,), (1, 0)[:most], (), (0,), (2,), (1,)]
    questions = ["what is it", "what is there", "what is it", "and these", "no picture", "what is it now", "so", "then"]
    rows, cases = [], []
    for number, (seeds, question) in enumerate(zip(uses, questions, strict=True)):
        own = [kinds[seed % len(kinds)] for seed in seeds]
        files = [(kind, *write_media(folder, kind, seed)) for kind, seed in zip(own, seeds, strict=True)]
        answer = f"a kite {number}"
        row = {"prompt": "look " + " and ".join(f"<{kind}>" for kind in own) + question}
        row |= {"chosen": answer, "rejected": "hills"} if pairs else {"completion": answer}
        rows.append(row | {f"{kind}s": [name for each, name, _ in files if each == kind] for kind in own})
        parts = [x for kind in own for x in ({"type": "text", "text": " and "}, {"type": kind})][1:]
        parts = [{"type": "text", "text": "look "}, *parts, {"type": "text", "text": question}]
        cases.append((parts, answer, [(kind, decoded) for kind, _, decoded in files]))
    return tiny.write_rows(folder / "chats.jsonl", rows), cases
