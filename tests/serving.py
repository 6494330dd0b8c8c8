"""`skylift serve` as a process of its own, and an engine that says what it is told to."""

import re
import subprocess
import sys
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import openai

import harness
import tiny
from skylift.engine.resolve import open_model
from skylift.sampling.server import listener
from skylift.sampling.server.app import Api
from skylift.sampling.server.callers import Caller


@contextmanager
def served(model, *flags, key=""):
    """It must end cleanly on SIGTERM, having printed no traceback."""
    command = [sys.executable, "-m", "skylift", "serve", "--model", str(model), "--port", "0", *map(str, flags)]
    with subprocess.Popen([*command, "--api-key", key], stderr=subprocess.PIPE, text=True) as process:
        try:
            lines = []
            while not (lines and (found := re.search(r"at (http://\S+/v1)", lines[-1]))):
                lines.append(process.stderr.readline())
                assert lines[-1], "".join(lines)
            reader = threading.Thread(target=lambda: lines.extend(process.stderr))
            reader.start()
            client = openai.OpenAI(base_url=found[1], api_key=key or "none", max_retries=0, timeout=120)
            yield SimpleNamespace(url=found[1], client=client, pid=process.pid, name=str(model))
            process.terminate()
            reader.join()
            assert process.wait() == 0 and "Traceback" not in "".join(lines), "".join(lines)
        finally:
            process.kill()


class Scripted:
    """An engine that gives each job the next of `answers`, a token in each step."""

    def __init__(self, tokenizer):
        self.tokenizer, self.answers, self.jobs, self._running = tokenizer, [], [], []

    @property
    def busy(self):
        return bool(self._running)

    def add(self, job):
        answer = self.answers.pop(0)
        self.jobs.append(job)
        self._running.append(
            (job, [*(self.tokenizer.encode(answer) if isinstance(answer, str) else answer), tiny.TURN_END])
        )

    def may_close(self, is_done):
        return is_done

    def step(self):
        for job, tokens in list(self._running):
            (completion,) = job.completions
            completion.add(tokens.pop(0), -1.0, job.sampling, self.tokenizer)
            job.on_token(completion)
            threading.Event().wait(0.001)
            if completion.stopped:
                self._running = [x for x in self._running if x[0] is not job]
                job.on_done()


@contextmanager
def scripted(model, template, caller=None):
    """The server in this process, on a `Scripted` engine."""
    _, reading = open_model(harness.settings(model, "unused", max_length=4000), "prompts")
    reading.tokenizer.chat_template, done = template, threading.Event()
    api = Api("m", reading, [tiny.TURN_END], False, lambda _: caller or Caller())
    engine = Scripted(reading.tokenizer)
    threading.Thread(target=api.jobs.run, args=(engine, done.is_set), daemon=True).start()
    with listener.bind("127.0.0.1", 0) as socket, listener.listening(api.app, socket) as url:
        try:
            yield openai.OpenAI(base_url=url, api_key="none", max_retries=0, timeout=60), engine
        finally:
            done.set()
