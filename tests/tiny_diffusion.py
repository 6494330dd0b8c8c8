"""Tiny random diffusers pipelines, and pictures for them."""

import copy
from fractions import Fraction
from functools import partial

import diffusers
import numpy as np
import pytest
import torch
import transformers

import tiny
import tiny_media

_CLIP = {"vocab_size": tiny.VOCABULARY, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2}
_CLIP |= {"num_attention_heads": 2, "projection_dim": 8, "bos_token_id": 0, "eos_token_id": 2}
_T5 = {"vocab_size": tiny.VOCABULARY, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
_HEADS = {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 2, "in_channels": 4, "out_channels": 4}


def _tokenizer():
    tokenizer = tiny.tokenizer()
    tokenizer.model_max_length = 12
    return tokenizer


def _vae():
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    return diffusers.AutoencoderKL(
        **blocks, block_out_channels=[8, 8], norm_num_groups=2, shift_factor=0.1, scaling_factor=1.5
    )


def _sd3():
    clips = [transformers.CLIPTextModelWithProjection(transformers.CLIPTextConfig(**_CLIP)) for _ in range(2)]
    sizes = {
        "joint_attention_dim": 16,
        "caption_projection_dim": 16,
        "pooled_projection_dim": 16,
        "pos_embed_max_size": 16,
    }
    model = diffusers.SD3Transformer2DModel(sample_size=8, **_HEADS, **sizes)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    return diffusers.StableDiffusion3Pipeline(
        model, scheduler, _vae(), clips[0], _tokenizer(), clips[1], _tokenizer(), None, None
    )


def _flux(kind="FluxPipeline"):
    sizes = {
        "joint_attention_dim": 16,
        "pooled_projection_dim": 8,
        "axes_dims_rope": [2, 2, 4],
        "guidance_embeds": True,
    }
    model = diffusers.FluxTransformer2DModel(
        **_HEADS | {"in_channels": 16, "out_channels": 16}, num_single_layers=1, **sizes
    )
    clip, t5 = (
        transformers.CLIPTextModel(transformers.CLIPTextConfig(**_CLIP)),
        transformers.T5EncoderModel(transformers.T5Config(**_T5)),
    )
    return getattr(diffusers, kind)(
        diffusers.FlowMatchEulerDiscreteScheduler(), _vae(), clip, _tokenizer(), t5, _tokenizer(), model
    )


_SCALES = {"latents_mean": [0.1, -0.2, 0.3, 0.0], "latents_std": [2.0, 1.0, 0.5, 1.5]}
_WAN_VAE = {"base_dim": 4, "z_dim": 4, "dim_mult": [1, 1, 1, 1], "num_res_blocks": 1, **_SCALES}
_TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
_TOWER |= {"image_size": 8, "patch_size": 4}


def _image_processor(name):
    return tiny_media._class(name)(size={"height": 8, "width": 8}, do_center_crop=False)


def _wan(kind="WanPipeline", boundary=None, five=False, **sizes):
    """With `five` it is Wan 2.2 5B, whose VAE takes patches."""
    if kind != "WanPipeline":
        pytest.importorskip("ftfy")
    patches = {"is_residual": True, "in_channels": 12, "out_channels": 12, "patch_size": 2, "scale_factor_spatial": 16}
    vae = diffusers.AutoencoderKLWan(**_WAN_VAE, **patches if five else {})
    sizes = _HEADS | {"text_dim": 16, "freq_dim": 16, "ffn_dim": 16, "rope_max_seq_len": 32} | sizes
    model = partial(diffusers.WanVACETransformer3DModel if "VACE" in kind else diffusers.WanTransformer3DModel, **sizes)
    parts = {"transformer": model()} | ({"transformer_2": model(), "boundary_ratio": boundary} if boundary else {})
    if "image_dim" in sizes:
        parts["image_encoder"] = transformers.CLIPVisionModel(transformers.CLIPVisionConfig(**_TOWER))
        parts["image_processor"] = _image_processor("CLIPImageProcessor")
    scheduler = diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True)
    encoder = transformers.UMT5EncoderModel(transformers.UMT5Config(**_T5))
    parts |= {"expand_timesteps": True} if five else {}
    return getattr(diffusers, kind)(_tokenizer(), encoder, vae, scheduler, **parts)


def _hunyuan():
    vae = diffusers.AutoencoderKLHunyuanVideo(
        latent_channels=4, block_out_channels=[4] * 4, layers_per_block=1, norm_num_groups=2
    )
    sizes = {"text_embed_dim": 32, "pooled_projection_dim": 8, "rope_axes_dim": [2, 2, 4]}
    model = diffusers.HunyuanVideoTransformer3DModel(**_HEADS, num_single_layers=1, num_refiner_layers=1, **sizes)
    llama, clip = (
        transformers.LlamaModel(tiny.config("llama")),
        transformers.CLIPTextModel(transformers.CLIPTextConfig(**_CLIP)),
    )
    return diffusers.HunyuanVideoPipeline(
        llama, _tokenizer(), model, vae, diffusers.FlowMatchEulerDiscreteScheduler(), clip, _tokenizer()
    )


def _pixart():
    sizes = {"cross_attention_dim": 16, "caption_channels": 16, "sample_size": 8, "use_additional_conditions": False}
    model = diffusers.PixArtTransformer2DModel(**_HEADS | {"out_channels": 8}, **sizes)
    vae = _vae()
    vae.register_to_config(shift_factor=None)
    return diffusers.PixArtSigmaPipeline(
        _tokenizer(), transformers.T5EncoderModel(transformers.T5Config(**_T5)), vae, model, diffusers.DDIMScheduler()
    )


def _sdxl():
    blocks = {"down_block_types": ["DownBlock2D", "CrossAttnDownBlock2D"]}
    blocks |= {"up_block_types": ["CrossAttnUpBlock2D", "UpBlock2D"], "block_out_channels": [8, 16]}
    added = {"addition_embed_type": "text_time", "addition_time_embed_dim": 4}
    added |= {"projection_class_embeddings_input_dim": 6 * 4 + 8, "use_linear_projection": True}
    sizes = {"layers_per_block": 1, "norm_num_groups": 2, "cross_attention_dim": 16, "attention_head_dim": 2}
    model, vae = diffusers.UNet2DConditionModel(8, **blocks, **added, **sizes), _vae()
    vae.register_to_config(shift_factor=None)
    clips = (transformers.CLIPTextModel, transformers.CLIPTextModelWithProjection)
    encoders = [kind(transformers.CLIPTextConfig(**_CLIP)) for kind in clips]
    scheduler = diffusers.EulerDiscreteScheduler(steps_offset=1, timestep_spacing="leading")
    return diffusers.StableDiffusionXLPipeline(vae, *encoders, _tokenizer(), _tokenizer(), model, scheduler)


def _language(layers):
    sizes = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "head_dim": 8,
    }
    return {"vocab_size": 320, "num_hidden_layers": layers, "initializer_range": 0.3, **sizes}


def _flux2(klein=False):
    """Its pipeline reads the text encoder's 30th layer."""
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    vae = diffusers.AutoencoderKLFlux2(**blocks, block_out_channels=[8, 8], norm_num_groups=2, latent_channels=4)
    vae.bn.running_mean.normal_(), vae.bn.running_var.uniform_(0.5, 2)
    sizes = {"joint_attention_dim": 24, "axes_dims_rope": [2] * 4, "timestep_guidance_channels": 16}
    model = diffusers.Flux2Transformer2DModel(
        **_HEADS | {"in_channels": 16, "out_channels": 16}, num_single_layers=1, guidance_embeds=not klein, **sizes
    )
    if klein:
        encoder = transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**_language(28)))
    else:
        parts = {"text_config": _language(31), "vision_config": {"model_type": "pixtral", **_TOWER}}
        encoder = transformers.Mistral3ForConditionalGeneration(transformers.Mistral3Config(**parts))
    tokenizer = tiny.tokenizer("{{ messages[-1].content }}" if klein else "{{ messages[-1].content[0].text }}.")
    kind = diffusers.Flux2KleinPipeline if klein else diffusers.Flux2Pipeline
    return kind(diffusers.FlowMatchEulerDiscreteScheduler(), vae, encoder, tokenizer, model)


def _qwen(kind="QwenImagePipeline", **sizes):
    config = transformers.AutoConfig.for_model("qwen2_5_vl", **copy.deepcopy(tiny_media.FAMILIES["qwen2_5_vl"][0]))
    parts = {"text_encoder": transformers.Qwen2_5_VLForConditionalGeneration(config), "tokenizer": tiny.tokenizer()}
    if "Edit" in kind:
        if not tiny_media.HAS_TORCHVISION:
            pytest.skip("needs torchvision")
        parts["processor"] = tiny_media.processor("qwen2_5_vl")
    sizes |= {"in_channels": 16, "joint_attention_dim": 32, "axes_dims_rope": [2, 2, 4]}
    model, vae = diffusers.QwenImageTransformer2DModel(**_HEADS | sizes), diffusers.AutoencoderKLQwenImage(**_WAN_VAE)
    return getattr(diffusers, kind)(diffusers.FlowMatchEulerDiscreteScheduler(), vae, transformer=model, **parts)


def _hunyuan15(image=False):
    vae = diffusers.AutoencoderKLHunyuanVideo15(
        latent_channels=4, block_out_channels=[8] * 4, layers_per_block=1, spatial_compression_ratio=8
    )
    sizes = {"text_embed_dim": 8, "text_embed_2_dim": 16, "image_embed_dim": 8, "rope_axes_dim": [2, 2, 4]}
    sizes |= {"in_channels": 9, "num_refiner_layers": 1, "target_size": 32}
    model = diffusers.HunyuanVideo15Transformer3DModel(**_HEADS | sizes)
    text = transformers.Qwen2_5_VLTextConfig(**_language(3), **tiny_media._axes(2, 1, 1))
    # The pipeline drops the first 108 tokens as its system prompt's.
    tokenizer = tiny.tokenizer("{{ messages[0].content[:108] }}{{ messages[1].content }}")
    parts = [transformers.Qwen2_5_VLTextModel(text), tokenizer, model, vae, diffusers.FlowMatchEulerDiscreteScheduler()]
    parts += [transformers.T5EncoderModel(transformers.T5Config(**_T5)), _tokenizer()]
    parts.append(diffusers.ClassifierFreeGuidance(guidance_scale=6.0))
    if not image:
        return diffusers.HunyuanVideo15Pipeline(*parts)
    tower = transformers.SiglipVisionModel(transformers.SiglipVisionConfig(**_TOWER))
    return diffusers.HunyuanVideo15ImageToVideoPipeline(*parts, tower, _image_processor("SiglipImageProcessor"))


def _ltx2():
    levels = {"down_block_types": ["LTX2VideoDownBlock3D"] * 2, "downsample_type": ["spatiotemporal"] * 2}
    levels |= {"block_out_channels": [16, 32], "layers_per_block": [1] * 3, "spatio_temporal_scaling": [True] * 2}
    levels |= {"decoder_block_out_channels": [16, 32], "decoder_layers_per_block": [1] * 3}
    levels |= {"decoder_spatio_temporal_scaling": [True] * 2, "decoder_inject_noise": [False] * 3}
    levels |= {"upsample_type": ["spatiotemporal"] * 2, "upsample_residual": [True] * 2, "upsample_factor": [2] * 2}
    vae = diffusers.AutoencoderKLLTX2Video(latent_channels=4, patch_size=2, **levels)
    audio_vae = diffusers.AutoencoderKLLTX2Audio(4, ch_mult=[1, 1, 1], num_res_blocks=1, latent_channels=2, mel_bins=8)
    for each in (vae, audio_vae):
        each.latents_mean.normal_(), each.latents_std.uniform_(0.5, 2)
    audio = {"in_channels": 4, "out_channels": 4, "num_attention_heads": 2, "attention_head_dim": 4}
    sizes = {f"audio_{name}": x for name, x in (audio | {"cross_attention_dim": 8}).items()}
    sizes |= {"cross_attention_dim": 16, "caption_channels": 8, "vae_scale_factors": [4, 8, 8], "rope_type": "split"}
    each = {"num_attention_heads": 2, "attention_head_dim": 4, "num_layers": 1, "num_learnable_registers": 4}
    connectors = {f"{kind}_connector_{name}": x for kind in ("video", "audio") for name, x in each.items()}
    text = transformers.Gemma3Config(
        text_config=_language(1), vision_config={"model_type": "siglip_vision_model", **_TOWER}, mm_tokens_per_image=1
    )
    upsampling = {"upsample_kernel_sizes": [4], "upsample_factors": [2]}
    upsampling |= {"resnet_kernel_sizes": [3], "resnet_dilations": [[1]]}
    return diffusers.LTX2Pipeline(
        diffusers.FlowMatchEulerDiscreteScheduler(),
        vae,
        audio_vae,
        transformers.Gemma3ForConditionalGeneration(text),
        _tokenizer(),
        diffusers.LTX2TextConnectors(8, 2, **connectors),
        diffusers.LTX2VideoTransformer3DModel(**_HEADS, **sizes),
        diffusers.pipelines.ltx2.LTX2Vocoder(16, 8, **upsampling),
    )


_I2V, _VACE = "WanImageToVideoPipeline", {"kind": "WanVACEPipeline", "vace_layers": [0, 1], "vace_in_channels": 72}
_IMAGES = {
    "sd3": _sd3,
    "flux": _flux,
    "pixart": _pixart,
    "sdxl": _sdxl,
    "kontext": partial(_flux, "FluxKontextPipeline"),
    "flux2": _flux2,
    "flux2_klein": partial(_flux2, klein=True),
    "qwen": _qwen,
    "qwen_edit": partial(_qwen, "QwenImageEditPipeline"),
    "qwen_edit_plus": partial(_qwen, "QwenImageEditPlusPipeline", zero_cond_t=True),
}
VIDEO = {
    "wan": _wan,
    "wan_i2v": partial(_wan, _I2V, in_channels=12, image_dim=8, added_kv_proj_dim=16),
    "wan22": partial(_wan, boundary=0.5),
    "wan22_i2v": partial(_wan, _I2V, boundary=0.5, in_channels=12),
    "wan22_5b": partial(_wan, five=True),
    "vace": partial(_wan, **_VACE),
    "vace22": partial(_wan, boundary=0.5, **_VACE),
    "hunyuan": _hunyuan,
    "hunyuan15": _hunyuan15,
    "hunyuan15_i2v": partial(_hunyuan15, image=True),
    "ltx2": _ltx2,
}
PIPELINES = _IMAGES | VIDEO


def save(folder, name, **sizes):
    """Its VAE has no variance, so that a picture's latents are known."""
    torch.manual_seed(0)
    pipeline = PIPELINES[name](**sizes)
    with torch.no_grad():
        if hasattr(pipeline.vae, "quant_conv"):
            pipeline.vae.quant_conv.bias[4:] = -100
        else:
            pipeline.vae.encoder.conv_out.conv.bias[4:] = -100
        if hasattr(pipeline, "audio_vae"):
            pipeline.audio_vae.encoder.conv_out.conv.bias[2:] = -100
    pipeline.save_pretrained(folder)
    return folder


def save_clip(folder):
    """A reward model for pictures: (the model, its processor)."""
    config = transformers.CLIPConfig(text_config=_CLIP | {"max_position_embeddings": 12}, vision_config=_TOWER)
    model = transformers.CLIPModel(config)
    processor = transformers.CLIPProcessor(_image_processor("CLIPImageProcessor"), tiny.tokenizer())
    model.save_pretrained(folder), processor.save_pretrained(folder)
    return model, processor


def write_pictures(folder, name, count=6):
    """Of three shapes; for a video model, every other one is a video."""
    kinds = ["video" if name in VIDEO and seed % 2 else "image" for seed in range(count)]
    rows = [{"caption": f"kite {n % 4}", x: tiny_media.write_media(folder, x, n)[0]} for n, x in enumerate(kinds)]
    return tiny.write_rows(folder / "pictures.jsonl", rows)


def write_clip(path, frames, sound=None, fps=24):
    """Without loss. `sound` is [2, samples] int16, at 16 kHz."""
    av = pytest.importorskip("av")
    with av.open(str(path), "w") as container:
        size = {"width": frames.shape[2], "height": frames.shape[1]}
        video = container.add_stream("png", Fraction(fps), pix_fmt="rgb24", **size)
        tracks = [(video, [av.VideoFrame.from_ndarray(x, "rgb24") for x in frames])]
        if sound is not None:
            waveform = av.AudioFrame.from_ndarray(np.ascontiguousarray(sound.T).reshape(1, -1), "s16", "stereo")
            waveform.sample_rate = 16000
            tracks.append((container.add_stream("pcm_s16le", 16000, layout="stereo"), [waveform]))
        for stream, own in tracks:
            for frame in [*own, None]:
                container.mux(stream.encode(frame))
