"""Reads our requests with the models in vLLM's own wheel. No engine or server is started.

Standard input has a JSON list of [request, reply]. The file named by the argument gets what vLLM makes of each.
"""

import json
import sys
from pathlib import Path
from unittest import mock

import torch
from vllm.distributed.weight_transfer import nccl_engine
from vllm.distributed.weight_transfer.clients import HTTPVLLMWeightSyncClient
from vllm.entrypoints.openai.completion.protocol import CompletionRequest, CompletionResponse
from vllm.entrypoints.scale_out.token_in_token_out.protocol import GenerateRequest, GenerateTokensResponse
from vllm.entrypoints.serve.lora.protocol import LoadLoRAAdapterRequest

from skylift.sampling import vllm_transfer

# What a server's options or a model's generation_config.json might set.
SERVER_DEFAULTS = dict.fromkeys(CompletionRequest._DEFAULT_SAMPLING_PARAMS, 0.5) | {"top_k": 5}
SETTINGS = [*SERVER_DEFAULTS, "seed", "stop", "stop_token_ids", "max_tokens", "logprobs", "watermarking"]


def read_generate(body, reply):
    request, (choice,) = GenerateRequest.model_validate(body), GenerateTokensResponse.model_validate(reply).choices
    unknown = [
        *body.keys() - GenerateRequest.model_fields.keys(),
        *(x for x in body["sampling_params"] if not hasattr(request.sampling_params, x)),
    ]
    return {
        "unknown": unknown,
        "seed": request.sampling_params.seed,
        "logprobs": [x.logprob for x in choice.logprobs.content],
    }


def transfer():
    """vLLM's own engine for the trainer's side, with no NCCL under it: what it asks of the server and broadcasts."""
    server, sent = mock.Mock(address="http://127.0.0.1:9", call=lambda *_: 2), []
    group = mock.Mock(rank=0, broadcast=lambda tensor, *_, **__: sent.append(tensor.sum().item()))
    weights = [("a.weight", torch.ones(2, 3)), ("b.weight", torch.ones(4))]
    with (
        mock.patch.object(vllm_transfer, "_rendezvous", lambda _: ("127.0.0.1", 9)),
        mock.patch.object(nccl_engine, "open_trainer_endpoint", lambda *_: group),
        mock.patch.object(
            nccl_engine,
            "packed_nccl_broadcast_producer",
            lambda iterator, **_: [group.broadcast(x) for _, x in iterator],
        ),
        mock.patch.object(HTTPVLLMWeightSyncClient, "_post") as post,
        mock.patch.object(torch.cuda, "current_stream"),
    ):
        engine = vllm_transfer.connect(server, lambda: weights, lambda: weights, torch.device("cpu"), 5)
        engine.send_weights()
    return {"posts": [call.args for call in post.call_args_list], "sent": sent}


def read(body, reply):
    if "lora_name" in body:
        return {"unknown": list(body.keys() - LoadLoRAAdapterRequest.model_fields.keys())}
    if "token_ids" in body:
        return read_generate(body, reply)
    try:
        request = CompletionRequest.model_validate(body)
        params = request.to_sampling_params(request.max_tokens, SERVER_DEFAULTS)
    except Exception as error:
        return {"refused": str(error)}
    response = CompletionResponse.model_validate(reply)
    (choice,) = response.choices
    return {
        # vLLM ignores a field that it does not know.
        "unknown": [name for model in (request, response, choice, choice.logprobs) for name in model.model_extra],
        "settings": {name: getattr(params, name) for name in SETTINGS},
        "reply": response.model_dump(mode="json"),
    }


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps([transfer(), *(read(*pair) for pair in json.load(sys.stdin))]))
