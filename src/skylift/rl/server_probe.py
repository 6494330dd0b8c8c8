"""Checking a vLLM server before a run relies on it, by comparing its log-probabilities with the trainer's."""

from typing import TYPE_CHECKING

import numpy as np
import torch

from skylift.console import say
from skylift.errors import SkyliftError
from skylift.sampling.base import Completion, Request, SamplingParams
from skylift.sampling.vllm_client import VllmSampler
from skylift.sampling.vllm_server import VllmServer
from skylift.types import Sample, Sequence

if TYPE_CHECKING:
    from skylift.trainer import Trainer

_PROMPT = "Once upon a time, there was"
_SAMPLES, _NEW_TOKENS = 8, 16
# At 1 the server's modes agree. Below 1, a confident model gives log-probabilities near 0 in either mode.
_TEMPERATURE = 1.5
_MAX_GAP = 0.5  # The mean over tokens, in nats. Rounding gives hundredths, and another model gives whole nats.


def probe_servers(backend: VllmSampler, trainer: "Trainer") -> bool:
    modes = {_probe(backend, server, trainer) for server in backend.servers}
    if len(modes) > 1:
        raise SkyliftError("the servers of --rl.server have different --logprobs-mode. Start them all alike.")
    options = trainer.config.rl
    if True in modes and (options.top_k or options.top_p < 1):
        say("vLLM's log-probabilities are from after top-k and top-p, so logprob_gap includes the mass that those cut.")
    return modes.pop()


def _probe(backend: VllmSampler, server: VllmServer, trainer: "Trainer") -> bool:
    """Whether the server's log-probabilities are taken after the temperature. Fails if they are not this model's.

    The server must have loaded the trainer's present weights. Every rank calls this.
    """
    world, room = trainer._world, trainer._loader.longest
    prompt = trainer.tokenizer.encode(_PROMPT)[: max(room // 2, 1)]
    request = Request(prompt, list(range(_SAMPLES)), max(min(_NEW_TOKENS, room - len(prompt)), 1))
    completions: list[Completion] = []
    with world.propagate_errors():
        if world.rank == 0:
            (completions,) = backend.generate([request], SamplingParams(_TEMPERATURE), server)
    answers = world.all_gather_object([(x.tokens, x.logprobs) for x in completions])[0]
    if max(max(tokens) for tokens, _ in answers) >= trainer._reading.vocabulary:
        raise SkyliftError(
            f"vLLM at {server.address} generates tokens that this model does not have. Start it on the same model."
        )
    samples = [_sample(prompt, tokens) for tokens, _ in answers]
    theirs = torch.tensor([value for _, logprobs in answers for value in logprobs])

    def gap(temperature: float) -> float:
        return (torch.cat(trainer.logprobs(samples, temperature=temperature)).cpu() - theirs).abs().mean().item()

    processed, raw = gap(_TEMPERATURE), gap(1.0)
    least = min(processed, raw)
    if not least <= _MAX_GAP:  # NaN fails too
        raise SkyliftError(
            f"vLLM at {server.address} has loaded the trainer's weights, and yet its log-probabilities are "
            f"{least:.2f} a token from the trainer's. Start it on the same model, without quantisation, and with "
            "--logprobs-mode processed_logprobs."
        )
    say(f"vLLM's log-probabilities are {least:.2g} a token from the trainer's.")
    return processed <= raw


def _sample(prompt: list[int], completion: list[int]) -> Sample:
    tokens = np.array(prompt + completion)
    return Sample([Sequence(tokens, np.arange(len(tokens)) >= len(prompt))])
