"""vLLM's routes, fields and habits, on plain transformers. test_vllm.py holds it to the models in vLLM's own wheel."""

import base64
import io
import json
import shutil
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from unittest import mock

import peft
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file

import harness
import plain
from skylift.sampling import vllm_transfer

# transformers patches its classes while it loads, and two threads at once would leave them so.
_LOADING = threading.Lock()


class Worker:
    def __init__(self, model_runner):
        self.model_runner = model_runner

    def reload_weights(self, weights_path):
        self.model_runner.reload_weights(weights_path=weights_path)


class Server(ThreadingHTTPServer):
    """Like vLLM, it samples from what it has cached until a reset succeeds. Tests change these attributes."""

    request_queue_size = 256
    developing = True  # VLLM_SERVER_DEV_MODE
    logprobs_mode = "processed_logprobs"
    busy_resets = 0  # how many resets fail after each reload
    reports_reset = True  # up to 0.23 the reply has no body
    sharpness = 1.0  # anything else makes it another model than the one that it was sent
    processor = model_class = None  # of a model that takes images

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.address, self.worker = f"http://127.0.0.1:{self.server_port}", Worker(self)
        self.exchanges = []  # (path, request, reply)
        self.adapters = {}

    def reload_weights(self, weights_path):
        self.loaded, self.busy = self.load(weights_path), self.busy_resets

    def load_adapter(self, lora_name, lora_path, is_3d_lora_weight):
        base = peft.PeftConfig.from_pretrained(lora_path).base_model_name_or_path
        self.adapters[lora_name] = peft.PeftModel.from_pretrained(self.load(base), lora_path)

    def load(self, folder):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        with _LOADING:
            return self.model_class.from_pretrained(folder) if self.processor else plain.load(folder)

    def generate(self, body):
        """The model's own processor expands the placeholders."""
        files = [io.BytesIO(base64.b64decode(part["url"].partition(",")[2])) for part in body["content_parts"]]
        text = self.tokenizer.decode(body["token_ids"])
        inputs = self.processor(text=text, images=list(map(Image.open, files)), return_tensors="pt")
        prompt = inputs["input_ids"][0].tolist()
        pixels = {name: x for name, x in inputs.items() if name.startswith("pixel")}
        (choice,) = self.complete(body["sampling_params"] | {"model": body["model"], "prompt": prompt}, pixels)[
            "choices"
        ]
        pairs = zip(choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=True)
        choice["logprobs"] = {"content": [{"token_id": token, "logprob": logprob} for token, logprob in pairs]}
        del choice["text"]
        return {"choices": [choice], "prompt_token_ids": prompt}

    def reset_prefix_cache(self):
        self.busy -= 1
        if self.busy < 0:
            self.cached = self.loaded
        return {"success": self.busy < 0} if self.reports_reset else None

    def next_logits(self, model, prompt, tokens, pixels):
        if not (pixels and tokens):
            return model(input_ids=torch.tensor([prompt + tokens]), **pixels or {}).logits[0, -1]
        cache = model(
            input_ids=torch.tensor([prompt]), **pixels, use_cache=True
        )  # A sampled token may be a placeholder.
        name = "cache" if "cache" in cache else "past_key_values"
        return model(input_ids=torch.tensor([tokens]), **{name: cache[name]}).logits[0, -1]

    @torch.no_grad()
    def complete(self, body, pixels=None):
        model = self.cached if body["model"] == "served" else self.adapters[body["model"]]
        generator, tokens, logprobs = torch.Generator().manual_seed(body["seed"]), [], []
        text, stopped, temperature = "", False, body["temperature"]
        while len(tokens) < body["max_tokens"] and not stopped:
            logits = self.sharpness * self.next_logits(model, body["prompt"], tokens, pixels)
            processed = (logits / (temperature or 1))[None]
            for warper in (
                transformers.TopKLogitsWarper(body["top_k"] or 10**6),
                transformers.TopPLogitsWarper(body["top_p"]),
            ):
                processed = warper(None, processed)
            processed = processed[0].log_softmax(-1)
            token = torch.multinomial(processed.exp(), 1, generator=generator) if temperature else logits.argmax()
            modes = {"processed_logprobs": processed, "raw_logprobs": logits.log_softmax(-1), "raw_logits": logits}
            tokens.append(token.item())
            logprobs.append(modes[self.logprobs_mode][token].item())
            text = self.tokenizer.decode(tokens, skip_special_tokens=body.get("skip_special_tokens", True))
            stopped = tokens[-1] in body["stop_token_ids"] or any(stop in text for stop in body["stop"])
        choice = {"index": 0, "text": text, "token_ids": tokens, "logprobs": {"token_logprobs": logprobs}}
        choice["finish_reason"] = "stop" if stopped else "length"
        return {"object": "text_completion", "model": body["model"], "choices": [choice], "usage": {}}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(200, {"object": "list", "data": [{"id": "served", "object": "model"}]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        status, value = self.route(body)
        self.server.exchanges.append((self.path, body, value))
        self.reply(status, value)

    def route(self, body):
        server = self.server
        if self.path == "/inference/v1/generate":
            return 200, server.generate(body)
        if self.path == "/v1/load_lora_adapter" and server.developing:
            return 200, server.load_adapter(**body)
        if self.path == "/v1/unload_lora_adapter":
            return 200, server.adapters.pop(body["lora_name"]) and None
        if self.path == "/reset_encoder_cache":
            return 200, None
        if self.path == "/v1/completions" and body["model"] in ("served", *server.adapters):
            return (400, {"error": "too many stop strings"}) if len(body["stop"]) > 4 else (200, server.complete(body))
        if server.developing and self.path == "/collective_rpc":
            if not hasattr(server.worker, body["method"]):
                return 500, {"error": {"message": "Internal Server Error"}}
            return 200, {"results": [getattr(server.worker, body["method"])(**body["kwargs"])]}
        if server.developing and self.path == "/reset_prefix_cache":
            return 200, server.reset_prefix_cache()
        return 404, {"detail": "Not Found"}

    def reply(self, status, value):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(b"" if value is None else json.dumps(value).encode())

    def log_message(self, *_):
        pass


def train_over_nccl(model, data, output, **options):
    def connect(server, shapes, tensors, *_):
        def send_weights():
            sent, folder = dict(tensors()), shutil.copytree(model, output.with_name("sent"), dirs_exist_ok=True)
            assert [(name, x.shape, x.dtype) for name, x in sent.items()] == [
                (name, x.shape, x.dtype) for name, x in shapes()
            ]
            save_file(
                {name: x.contiguous().clone() for name, x in sent.items()},
                folder / "model.safetensors",
                {"format": "pt"},
            )
            server.reload(folder)

        return SimpleNamespace(send_weights=send_weights, shutdown=lambda: None)

    with mock.patch.multiple(vllm_transfer, why_not=lambda *_: None, connect=connect):
        return harness.train(model, data, output, **options)


@contextmanager
def serving():
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
