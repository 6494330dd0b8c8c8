"""The example programs of diffusers that MindSpeed-MM trains with."""

from typing import NamedTuple

_ATTENTION = ("to_q", "to_k", "to_v", "to_out.0")
_JOINT = (*_ATTENTION, "add_q_proj", "add_k_proj", "add_v_proj", "to_add_out")
_FLUX = (*_JOINT, "ff.net.0.proj", "ff.net.2", "ff_context.net.0.proj", "ff_context.net.2")
_FLUX2 = (*_ATTENTION, "to_qkv_mlp_proj", "attn.to_out")


class Program(NamedTuple):
    family: str
    layers: tuple[str, ...] = ()  # that it adapts by default; none if it trains every weight


PROGRAMS = {
    "train_dreambooth_flux.py": Program("flux"),
    "train_dreambooth_lora_flux.py": Program("flux", _FLUX),
    "train_dreambooth_lora_flux_advanced.py": Program("flux", _FLUX),
    "train_dreambooth_lora_flux_kontext.py": Program("flux_kontext", (*_FLUX, "proj_mlp")),
    "train_dreambooth_lora_flux2.py": Program("flux2", _FLUX2),
    "train_dreambooth_lora_flux2_img2img.py": Program("flux2", _FLUX2),
    "train_dreambooth_lora_qwen_image.py": Program("qwen_image", _ATTENTION),
    "train_dreambooth_sd3.py": Program("sd3"),
    "train_dreambooth_lora_sd3.py": Program("sd3", _JOINT),
    "train_text_to_image_sdxl.py": Program("sdxl"),
    "train_text_to_image_sdxl_pretrain.py": Program("sdxl"),
}
