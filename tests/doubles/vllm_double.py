"""vLLM's routes, fields and habits, on plain transformers. test_vllm.py holds it to the models in vLLM's own wheel."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
import transformers

import plain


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

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.address, self.worker = f"http://127.0.0.1:{self.server_port}", Worker(self)
        self.exchanges = []  # (path, request, reply)

    def reload_weights(self, weights_path):
        self.loaded, self.busy = plain.load(weights_path), self.busy_resets
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(weights_path)

    def reset_prefix_cache(self):
        self.busy -= 1
        if self.busy < 0:
            self.cached = self.loaded
        return {"success": self.busy < 0} if self.reports_reset else None

    @torch.no_grad()
    def complete(self, body):
        generator, tokens, logprobs = torch.Generator().manual_seed(body["seed"]), [], []
        text, stopped, temperature = "", False, body["temperature"]
        while len(tokens) < body["max_tokens"] and not stopped:
            logits = self.sharpness * self.cached(input_ids=torch.tensor([body["prompt"] + tokens])).logits[0, -1]
            processed = (logits / (temperature or 1)).log_softmax(-1)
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
        if self.path == "/v1/completions" and body["model"] == "served":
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


@contextmanager
def serving():
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
