"""Scoring drawn pictures, by the user's functions and by CLIP models.

They run in the rank's own process, since a reward for pictures is mostly a model that wants the device.
"""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

from skylift.config import RlConfig
from skylift.config.rl_rules import REWARD_MODEL, label
from skylift.diffusion.samples import Drawing
from skylift.errors import SkyliftError, first_line
from skylift.models import hubs
from skylift.rl.episode import LARGEST_REWARD
from skylift.rl.user_code import as_reward, load_function, naming_the_line

_FRAMES = 4  # of a video, for a CLIP model


class PictureRewards:
    def __init__(self, options: RlConfig, device: torch.device) -> None:
        """Fails if a reward cannot be loaded."""
        self._functions: dict[str, Callable[..., Any]] = {}
        for name in options.reward:
            if name.startswith(REWARD_MODEL):
                self._functions[name] = _ClipScore(name.removeprefix(REWARD_MODEL), device)
            else:
                with naming_the_line(name):
                    self._functions[name] = load_function(name)
        self._weights = options.reward_weights or [1.0] * len(options.reward)

    def score(self, drawings: list[Drawing]) -> list[dict[str, float]]:
        """The metrics of each of these drawings, which are of one prompt and have their pixels."""
        picture, count = drawings[0].prompt.picture, len(drawings)
        pixels: list[Any] = [x.pixels for x in drawings]
        given: dict[str, Any] = {name: [x] * count for name, x in picture.columns.items()}
        given["prompts"] = [picture.prompt] * count
        given |= {"images": list(map(Image.fromarray, pixels))} if pixels[0].ndim == 3 else {"videos": pixels}
        scores = {}
        for name in self._functions:
            try:
                scores[f"reward_{label(name)}"] = self._call(name, given, count)
            except SkyliftError as error:
                raise SkyliftError(f"the reward {label(name)} failed on {picture.prompt[:60]!r}: {error}.") from None
        scores["reward"] = np.dot(self._weights, list(scores.values())).tolist()
        return [dict(zip(scores, own, strict=True)) for own in zip(*scores.values(), strict=True)]

    def _call(self, name: str, given: dict[str, Any], count: int) -> list[float]:
        function = self._functions[name]
        taken = inspect.signature(function).parameters
        if all(parameter.kind != parameter.VAR_KEYWORD for parameter in taken.values()):
            given = {key: value for key, value in given.items() if key in taken}
        with naming_the_line(name), torch.no_grad():
            result = function(**given)
            is_list = isinstance(result, Iterable) and not isinstance(result, str | Mapping)
            scores: list[Any] = list(map(as_reward, result)) if is_list else []
        if len(scores) != count or not all(x is not None and abs(x) <= LARGEST_REWARD for x in scores):
            raise SkyliftError(f"it gave {result!r:.60}, and must give a finite number for each of {count} pictures")
        return scores


class _ClipScore:
    """The cosine between a picture and its prompt, as HPS v2 and PickScore score them. For a video, a mean."""

    def __init__(self, name: str, device: torch.device) -> None:
        folder = hubs.fetch(name, weights=True)
        try:
            self._processor = transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=False)
            model = transformers.AutoModel.from_pretrained(folder, use_safetensors=True, trust_remote_code=False)
        except Exception as error:  # each model has errors of its own
            raise SkyliftError(f"--rl.reward: {name} cannot be loaded: {first_line(error)}") from None
        if not hasattr(model, "logit_scale"):
            raise SkyliftError(f"--rl.reward: {name} is a {type(model).__name__}. For pictures, give a CLIP model.")
        self._model = model.to(device)

    def __call__(self, prompts: list[str], images: Any = None, videos: Any = None) -> list[float]:
        frames = images or [x[n] for x in videos for n in np.linspace(0, len(x) - 1, _FRAMES).round().astype(int)]
        length = self._model.config.text_config.max_position_embeddings
        text = {"text": prompts[:1], "padding": "max_length", "truncation": True, "max_length": length}
        inputs = self._processor(images=frames, return_tensors="pt", **text).to(self._model.device, self._model.dtype)
        output = self._model(**inputs)
        return (output.image_embeds.float() @ output.text_embeds[0].float()).view(len(prompts), -1).mean(dim=1).tolist()
