"""Reads the bodies of /v1/completions with the models in vLLM's own wheel. No engine or server is started.

Standard input has a JSON list of [request, reply]. The file named by the argument gets what vLLM makes of each.
"""

import json
import sys
from pathlib import Path

from vllm.entrypoints.openai.completion.protocol import CompletionRequest, CompletionResponse

# What a server's options or a model's generation_config.json might set.
SERVER_DEFAULTS = dict.fromkeys(CompletionRequest._DEFAULT_SAMPLING_PARAMS, 0.5) | {"top_k": 5}
SETTINGS = [*SERVER_DEFAULTS, "seed", "stop", "stop_token_ids", "max_tokens", "logprobs", "watermarking"]


def read(body, reply):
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
    Path(sys.argv[1]).write_text(json.dumps([read(*pair) for pair in json.load(sys.stdin)]))
