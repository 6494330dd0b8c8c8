"""The model as it was trained: its prompts' tokens, its end tokens and its log-probs."""

import copy
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from skylift import devices
from skylift.config import Config
from skylift.data.row_encoder import RowEncoder
from skylift.engine.model_loader import load_sampler
from skylift.engine.resolve import open_model
from skylift.errors import SkyliftError
from skylift.evals.forward import Forward
from skylift.models.hf_compat import bytes_to_unicode
from skylift.models.options import ModelOptions
from skylift.models.source import open_source
from skylift.sampling.server.prompts import PromptEncoder
from skylift.sampling.server.protocol import ApiError, ChatRequest, read_request
from skylift.tools.verify.client import Token
from skylift.tools.verify.probes import Probe

_LONGEST = 2**17  # tokens


class Reference:
    """Making one reads no weights. Those are loaded for the first log-prob."""

    def __init__(self, config: Config) -> None:
        source = open_source(config.model, config.model_config)
        if source.is_scorer:
            raise SkyliftError(f"{config.model} is a reward model, which generates nothing. Give a language model.")
        self.positions = min(source.positions or _LONGEST, _LONGEST)
        self._config = config.updated({"max_length": self.positions})
        self._source, self._reading = open_model(self._config, "prompts", source)
        self.tokenizer, self.vocabulary = source.tokenizer, self._reading.vocabulary
        eos = [] if self.tokenizer.eos_token_id is None else [self.tokenizer.eos_token_id]
        self.turn_ends = RowEncoder(self._reading).stop_ids or eos  # with which training ends an answer
        self.stop_ids = {*self.turn_ends, *source.stop_ids(), *eos}  # at which a server may stop
        self.encoder = PromptEncoder(self._reading, sorted(self.stop_ids), with_media=False)
        self.longest = 2  # The most tokens that `logprobs` will be given. It must be set before the first call.

    def prompt(self, probe: Probe) -> list[int]:
        """Raises SkyliftError if the model's own template refuses it."""
        try:
            if not probe.messages:
                return self.encoder.completion(probe.text).tokens
            request, _ = read_request(ChatRequest, json.dumps(probe.body()).encode())
            return self.encoder.chat(request, probe.tools).tokens
        except ApiError as error:
            raise SkyliftError(str(error)) from None

    def decode(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)

    def spell(self, token: int) -> str:
        return f"{self.decode([token])!r} (id {token})"

    def id_of(self, token: Token) -> int | None:
        found = token if isinstance(token, int) else self._ids_by_bytes.get(token)
        return found if found is not None and 0 <= found < self.vocabulary else None

    @cached_property
    def _ids_by_bytes(self) -> dict[bytes, int]:
        vocabulary, alphabet = self.tokenizer.get_vocab(), {char: byte for byte, char in bytes_to_unicode().items()}
        if "\u0120" in vocabulary:  # byte-level BPE, in which this letter stands for a space
            ids = {bytes(map(alphabet.__getitem__, x)): n for x, n in vocabulary.items() if set(x) <= alphabet.keys()}
        else:  # SentencePiece, whose ordinary pieces come before its tokens for single bytes
            ids = {bytes([n]): vocabulary[name] for n in range(256) if (name := f"<0x{n:02X}>") in vocabulary}
            ids |= {piece.replace("\u2581", " ").encode(): number for piece, number in vocabulary.items()}
        return ids | {token.encode(): number for token, number in self.tokenizer.get_added_vocab().items()}

    @cached_property
    def _forward(self) -> Forward:
        device = devices.select(self._config.device)
        # This model is the standard, so on a CPU it runs in fp32 even where bf16 is faster.
        precision = "fp32" if device.is_host and self._config.precision == "auto" else self._config.precision
        options = ModelOptions.of(self._config.updated({"precision": device.precision(precision)}))
        decoder = load_sampler(options, self._source, replace(self._reading, max_length=self.longest), device).decoder
        decoder.model.eval()
        return Forward(decoder, device, options.dtype, None, share_prefixes=False)

    def logprobs(self, prompt: list[int], answer: list[int]) -> np.ndarray:
        """[answer + 1, vocabulary] for each token of the answer, and for what would follow it."""
        with self._forward.device.explaining_out_of_memory("Lower --long-prompt, or give --precision bf16."):
            return self._forward.distributions(prompt + answer, len(answer) + 1)

    @property
    def rope(self) -> dict[str, Any]:
        """The RoPE parameters of the layers with full attention. Empty for a model without RoPE."""
        parameters = getattr(self._source.text_config, "rope_parameters", None) or {}
        return parameters.get("full_attention", parameters) or {}

    @contextmanager
    def with_rope(self, parameters: dict[str, Any]) -> Iterator[None]:
        """Within this block, the model has other RoPE parameters."""
        model, config = self._forward.decoder.model, copy.deepcopy(self._forward.decoder.config)
        by_layer = "full_attention" in config.rope_parameters
        config.rope_parameters = config.rope_parameters | {"full_attention": parameters} if by_layer else parameters
        own = {
            name: module
            for name, module in model.named_modules()
            if type(module).__name__.endswith("RotaryEmbedding")
            and type(getattr(module, "config", None)) is type(config)
        }
        try:
            for name, module in own.items():
                model.set_submodule(name, type(module)(config).to(self._forward.device.torch_device))
            yield
        finally:
            for name, module in own.items():
                model.set_submodule(name, module)
