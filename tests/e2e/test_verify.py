"""`skylift verify` on a tiny model, against our own server with one fault planted at a time.

test_walkthrough.py does the same with SmolLM2 and llama.cpp.
"""

import json
import shutil
import socket
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

import harness
import published
import skylift
import tiny
from skylift.cli import serve
from skylift.data.templates.template import Template
from skylift.openai_client import OpenAIClient
from skylift.sampling.server import listener
from skylift.tools.verify import probes

TOOLS_AND_THINKING = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% if enable_thinking is false %}<think></think>{% endif %}"
    "{% endif %}"
)
STRICT = ["--tolerance", 0.01, "--long-prompt", 200]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """It answers anything with a few letters and then ends its turn, and its attention depends on RoPE."""
    folder = tmp_path_factory.mktemp("verify")
    model = tiny.save(folder / "start", "llama", TOOLS_AND_THINKING, initializer_range=0.3)
    rows = [row | {"completion": "a kite"} for row in tiny.chat_rows(8)]
    harness.train(model, tiny.write_rows(folder / "rows.jsonl", rows), folder / "run", steps=25, lr=1e-2)
    return folder / "run" / "model"


@contextmanager
def serving(model, stop_ids=None, key="", **options):
    config = skylift.Config(model=str(model), precision="fp32", device="cpu").updated(options)
    api, sampler = serve._load(config, SimpleNamespace(api_key=key, max_batch_size=2, served_model_name="m"), "m")
    api._stop_ids, done = stop_ids or api._stop_ids, threading.Event()

    def generate():
        with sampler.session() as engine:
            api.jobs.run(engine, done.is_set)

    thread = threading.Thread(target=generate)
    thread.start()
    with listener.bind("127.0.0.1", 0) as port, listener.listening(api.app, port) as url:
        try:
            yield url
        finally:
            done.set()
            thread.join()


@contextmanager
def relayed(url, change):
    """A server that passes each request on to `url`, as `change` leaves it."""
    inner = OpenAIClient(url, "server", 60, key="")

    async def route(request):
        body = change(await request.json()) if request.method == "POST" else None
        if isinstance(body, str):
            return JSONResponse({"error": {"message": body}}, 400)
        return JSONResponse(inner.call(f"/{request.path_params['path']}", body, dict))

    app = Starlette(routes=[Route("/v1/{path:path}", route, methods=["GET", "POST"])])
    with listener.bind("127.0.0.1", 0) as port, listener.listening(app, port) as outer:
        yield outer


def without(*names):
    return lambda body: {name: value for name, value in body.items() if name not in names}


TEXT_ONLY = without("return_token_ids", "logprobs", "top_logprobs", "logit_bias")


@pytest.fixture
def verify(cli, trained):
    def call(url, *flags, model=trained):
        status, output, said = cli("verify", "--model", model, "--server", url, "--json", *STRICT, *flags)
        assert output, said
        found = json.loads(output)
        assert status == bool(found["causes"]) and all(cause in said for cause in found["causes"])
        by_level = {level: {} for level in ("ok", "skipped", "note", "differs")}
        for x in found["findings"]:
            by_level[x["level"]][x["subject"]] = f"{x['text']} {x['fix']}"
        return SimpleNamespace(causes=found["causes"], **by_level)

    return call


def test_our_own_server_passes_with_tools_thinking_and_the_users_rows(trained, verify, cli, tmp_path):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {"x": 1}}}]}
    chat = [
        {"role": "user", "content": "Go"},
        call,
        {"role": "tool", "content": "7"},
        {"role": "assistant", "content": "7"},
    ]
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"messages": chat}])
    with serving(trained, key="secret") as url:
        found = verify(url, "--data", rows, "--api-key", "secret")
        assert "Set --api-key to its key" in cli("verify", "--model", trained, "--server", url)[2]
        status, _, said = cli(
            "verify", "--model", trained, "--server", url, "--api-key=secret", "--served-model-name=x"
        )
        assert status == 1 and "serves m. Name one" in said
    assert not (found.causes or found.skipped or found.note)
    wanted = ["prompt, tools", "prompt, a tool call and its result", "prompt, enable_thinking=false"]
    assert {*wanted, "log-probs, a long question", f"log-probs, {rows}, line 1"} <= found.ok.keys()


def test_a_wrong_template_is_named_and_leaves_the_other_checks_standing(trained, verify, tmp_path):
    (tmp_path / "other.jinja").write_text(
        TOOLS_AND_THINKING.replace("<think></think>", "").replace("tools | t", "1 | t")
    )
    options = {"data.chat_template": str(tmp_path / "other.jinja")}
    with serving(trained, **options) as url, relayed(url, without("chat_template_kwargs")) as lenient:
        found = verify(lenient)
    assert found.causes == ["chat template"] and len(found.differs) == 3
    assert "training has '<think></think>' and the server has ''" in found.differs["prompt, enable_thinking=false"]


@pytest.mark.slow
def test_another_date_in_the_template_is_only_noted(trained, verify, tmp_path):
    for name, date in (("then", "26 Jul 2024"), ("now", "3 March 2027")):
        (tmp_path / f"{name}.jinja").write_text(f"Today is {date}. {tiny.CHATML}")
    with serving(trained, **{"data.chat_template": str(tmp_path / "now.jinja")}) as url:
        found = verify(url, "--data.chat-template", tmp_path / "then.jinja")
    assert not found.causes and "only the date differs" in found.note["prompt, one question"]


@pytest.mark.parametrize("change", [dict, TEXT_ONLY], ids=["tokens", "text"])
@pytest.mark.parametrize("early", [False, True])
@pytest.mark.slow
def test_a_wrong_end_token_is_named(trained, verify, change, early):
    stops = (tiny.TURN_END, *tiny.tokenizer().encode("k")) if early else (tiny.END_OF_TEXT,)
    with serving(trained, stops) as url, relayed(url, change) as outer:
        found = verify(outer)
    assert found.causes == ["end token"]
    assert ("'k' (id" if early else "goes on") in found.differs["stop, one question"]


@pytest.mark.parametrize(
    ("rope", "cause", "words"),
    [
        ({"rope_theta": 100.0}, "RoPE base", "a base of about 100,"),
        ({"rope_type": "linear", "factor": 4.0}, "RoPE scaling", "linear scaling by 4"),
    ],
)
def test_a_wrong_rope_is_named_with_its_value(trained, verify, rope, cause, words):
    parameters = {"rope_type": "default", "rope_theta": 10000.0} | rope
    with serving(trained, model_config={"rope_parameters": parameters}) as url:
        found = verify(url)
    assert found.causes == [cause] and words in found.differs["log-probs, a long question"]


@pytest.mark.slow
def test_other_weights_are_not_blamed_on_rope(trained, verify):
    with serving(trained.parent.parent / "start") as url:
        assert verify(url).causes == ["weights"]


@pytest.mark.slow
def test_a_server_that_shows_only_text_is_checked_by_that(trained, verify, tmp_path):
    with serving(trained) as url, relayed(url, TEXT_ONLY) as bare:
        found = verify(bare)
        assert not found.causes and "greedy text, one question" in found.ok and len(found.skipped) == 1
        (tmp_path / "other.jinja").write_text("Hello. " + TOOLS_AND_THINKING)
        assert verify(bare, "--data.chat-template", tmp_path / "other.jinja").causes == ["chat template or tokenizer"]


@pytest.mark.slow
def test_refusals_are_findings(trained, verify):
    def strict(body):
        return "unknown field" if "return_token_ids" in body else "no tools here" if "tools" in body else body

    with serving(trained, max_length=150) as url, relayed(url, strict) as outer:
        assert "no tools here" in verify(outer, "--long-prompt", 20).differs["prompt, tools"]
        assert "context length" in verify(url).causes


@pytest.mark.slow
def test_a_model_without_a_template_is_asked_for_completions(trained, verify, tmp_path):
    base = shutil.copytree(trained, tmp_path / "base")
    (base / "chat_template.jinja").unlink()
    with serving(base) as url:
        found = verify(url, model=base)
    assert not found.causes and {"prompt, a short text", "log-probs, a long text"} <= found.ok.keys()


@pytest.mark.parametrize("name", ["qwen3", "gptoss"])
def test_the_probes_reach_a_published_templates_tools(name):
    template = Template(published.tokenizer(name))
    names = [x.name for x in probes.for_chat("text", template.variables(), template.variables([{}]))]
    assert "a tool call and its result" in names and ("enable_thinking=false" in names) == (name == "qwen3")


def test_a_server_that_is_not_there_is_one_message(trained, cli):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        status, _, said = cli("verify", "--model", trained, "--server", f"http://127.0.0.1:{closed.getsockname()[1]}")
    assert status == 1 and "does not answer" in said and "Traceback" not in said
