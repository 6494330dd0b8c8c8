"""The log-probabilities of a prompt's own tokens, for OpenAI's `echo`. It is a forward pass that uses no cache."""

import numpy as np
import torch

from skylift.data.batching.batch import build_batch
from skylift.data.batching.tree import build_tree
from skylift.models.decoder import concat_tokens
from skylift.sampling.base import Job
from skylift.sampling.prefill import PromptPacker
from skylift.types import Sequence


def score_prompt(packer: PromptPacker, job: Job) -> None:
    """Fills `job.scored_prompt`, if there is one, with all tokens but the first. The temperature does not apply."""
    if (scored := job.scored_prompt) is None:
        return
    decoder, tokens = packer.decoder, np.array(job.request.prompt)
    batch = build_batch([Sequence(tokens, np.arange(len(tokens)) > 0)], build_tree([tokens], None)).moved(
        packer.device.put
    )
    hidden = concat_tokens(decoder.forward(decoder.body, batch, False, None, lambda x: x)[0])[:-1]
    scored.tokens, chunks = job.request.prompt[1:], decoder.head.chunks(len(hidden))
    for rows, targets in zip(hidden.chunk(chunks), batch.tokens[1:].chunk(chunks), strict=True):
        logprobs = torch.log_softmax(decoder.head.logits(rows), dim=-1)
        scored.logprobs += logprobs.gather(1, targets[:, None])[:, 0].tolist()
        values, top = (x.tolist() for x in logprobs.topk(job.sampling.top_logprobs))
        scored.top_logprobs += [list(zip(*pair, strict=True)) for pair in zip(top, values, strict=True)]
