"""The pipelines that Skylift trains. An entry says how one encodes its conditions and calls its denoiser."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from skylift.diffusion import calls, conditioning
from skylift.diffusion.conditioning import MASK, POOLED, STATES, Conditions, PromptEncoder, SourceEncoder, results
from skylift.diffusion.context import ContextPlan, Cut
from skylift.diffusion.frames import Framing


@dataclass(frozen=True)
class Family:
    prompt: PromptEncoder
    predict: Callable[[Any, Tensor, Tensor, Conditions], Any] = calls.plain
    context: ContextPlan | None = None  # without one, it has no context parallelism
    video: bool = False
    patch: int = 2  # latents along the side of a token
    source: SourceEncoder | None = None
    prompt_sees_source: bool = False
    framing: Callable[[Framing], Conditions] = lambda _: {}
    masks: dict[str, str] = field(default_factory=dict)  # for text that is cached without padding, its mask's name
    guidance: str = "guidance_scale"  # the pipeline's argument
    is_distilled: bool = False  # if so, guidance is an input of the model, and takes no pass without the prompt
    image_to_video: str = ""  # the pipeline that starts the same weights from a first frame
    sampling: dict[str, Any] = field(default_factory=dict)  # so that the pipeline treats its inputs as training did


_JOINT = ("*transformer_blocks.*.attn", "transformer_blocks.*.attn2")
_SD3_CP = ContextPlan((Cut("pos_embed", 1),), _JOINT)
_PIXART_CP = ContextPlan((Cut("pos_embed", 1),), ("transformer_blocks.*.attn1",))
_FLUX_CP = ContextPlan((Cut("", 1, "hidden_states"), Cut("", 0, "img_ids")), _JOINT, text_first=True)
_QWEN_CP = ContextPlan(
    (Cut("", 1, "hidden_states"), Cut("pos_embed", 0, 0), Cut("transformer_blocks.*", 1, "modulate_index")),
    _JOINT,
    text_first=True,
)
_WAN_CP = ContextPlan(
    (Cut("*patch_embedding", 2, flatten=True), Cut("rope", 1, 0), Cut("rope", 1, 1), Cut("", 1, "timestep")),
    ("*blocks.*.attn1",),
)
_HUNYUAN_CP = ContextPlan((Cut("x_embedder", 1), Cut("rope", 0, 0), Cut("rope", 0, 1)), _JOINT)
_LTX2_CP = ContextPlan(
    (Cut("", 1, "hidden_states"), Cut("", 1, "timestep"), Cut("", 2, "video_coords")),
    ("transformer_blocks.*.attn1",),
    cross_attention=("transformer_blocks.*.video_to_audio_attn",),
)

_ONE = {"do_classifier_free_guidance": False}
_FLUX = Family(results({0: STATES, 1: POOLED}, prompt_2=None), calls.flux, _FLUX_CP, is_distilled=True)
_FLUX2 = Family(results({0: STATES}), calls.flux2, _FLUX_CP, source=conditioning.ANY_IMAGES)
_QWEN = Family(
    results({0: STATES}),
    calls.qwen,
    _QWEN_CP,
    masks={STATES: f"{STATES}_mask"},
    guidance="true_cfg_scale",
    sampling={"negative_prompt": ""},
)
_WAN = Family(results({0: STATES}, **_ONE), calls.wan, _WAN_CP, video=True)
_HUNYUAN15 = Family(
    conditioning.hunyuan15_prompt,
    calls.hunyuan15,
    _HUNYUAN_CP,
    video=True,
    patch=1,
    masks={STATES: MASK, f"{STATES}_2": f"{MASK}_2"},
)
_LTX2 = Family(conditioning.ltx2_prompt, calls.ltx2, _LTX2_CP, video=True, patch=1, framing=conditioning.frame_rate)

FAMILIES = {
    "StableDiffusionXLPipeline": Family(conditioning.sdxl_prompt, calls.sdxl, framing=conditioning.sdxl_framing),
    "StableDiffusion3Pipeline": Family(
        results({0: STATES, 2: POOLED}, prompt_2=None, prompt_3=None, **_ONE), context=_SD3_CP
    ),
    "PixArtSigmaPipeline": Family(
        results({0: STATES, 1: MASK}, **_ONE),
        calls.pixart,
        _PIXART_CP,
        sampling={"clean_caption": False, "use_resolution_binning": False},
    ),
    "FluxPipeline": _FLUX,
    "FluxKontextPipeline": replace(_FLUX, source=conditioning.ONE_IMAGE, sampling={"_auto_resize": False}),
    "Flux2Pipeline": replace(_FLUX2, is_distilled=True),
    "Flux2KleinPipeline": _FLUX2,
    "QwenImagePipeline": _QWEN,
    "QwenImageEditPipeline": replace(
        _QWEN, prompt=conditioning.qwen_edit_prompt, source=conditioning.ONE_IMAGE, prompt_sees_source=True
    ),
    "QwenImageEditPlusPipeline": replace(
        _QWEN, prompt=conditioning.qwen_edit_plus_prompt, source=conditioning.IMAGES, prompt_sees_source=True
    ),
    "WanPipeline": replace(_WAN, image_to_video="WanImageToVideoPipeline"),
    "WanImageToVideoPipeline": replace(_WAN, source=conditioning.WAN_FRAME),
    "WanVACEPipeline": replace(_WAN, source=conditioning.VACE_CONTROL),
    "HunyuanVideoPipeline": Family(
        results({0: STATES, 1: POOLED, 2: MASK}), calls.hunyuan, _HUNYUAN_CP, video=True, is_distilled=True
    ),
    "HunyuanVideo15Pipeline": _HUNYUAN15,
    "HunyuanVideo15ImageToVideoPipeline": replace(_HUNYUAN15, source=conditioning.HUNYUAN15_FRAME),
    "LTX2Pipeline": replace(_LTX2, image_to_video="LTX2ImageToVideoPipeline"),
    "LTX2ImageToVideoPipeline": replace(_LTX2, source=conditioning.LTX2_FRAME, sampling={"image_crf": 0}),
}
