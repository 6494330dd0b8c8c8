"""`skylift serve`, through the real openai client, against transformers."""

import http.client
import json
import random
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import openai
import psutil
import pytest
import torch
import transformers
import trl

import harness
import plain
import serving
import tiny
from skylift.sampling.server import app

HELLO = [{"role": "system", "content": "the sky lifts a red kite"}, {"role": "user", "content": "Hello"}]
QWEN3 = (Path(trl.__file__).parent / "chat_templates" / "qwen3.jinja").read_text()
PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": PARAMETERS}}]


@pytest.fixture(scope="module")
def server(llama):
    with serving.served(llama, "--max-length", 400, "--max-batch-size", 16, "--prefix-cache", 1, key="secret") as found:
        yield found


def greedy(model, prompt, count):
    """The tokens and their log-probabilities, and the text."""
    tokenizer, reference = transformers.AutoTokenizer.from_pretrained(model), plain.load(model)
    is_chat = isinstance(prompt, list)
    ids = (
        tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_dict=False)
        if is_chat
        else tokenizer.encode(prompt)
    )
    stops = [tokenizer.eos_token_id, *tokenizer.encode("<|im_end|>")]
    options = {"do_sample": False, "eos_token_id": stops, "output_logits": True, "return_dict_in_generate": True}
    output = reference.generate(torch.tensor([ids]), max_new_tokens=count, **options)
    tokens = output.sequences[0, len(ids) :].tolist()
    return tokens, torch.cat(output.logits).log_softmax(-1), tokenizer.decode(tokens, skip_special_tokens=True)


def chat(server, messages=HELLO, **options):
    return server.client.chat.completions.create(model=server.name, messages=messages, **options)


def joined(chunks, field="content"):
    texts = {}
    for choice in (choice for chunk in chunks for choice in chunk.choices):
        texts[choice.index] = texts.get(choice.index, "") + (getattr(choice.delta, field, None) or "")
    return [texts[index] for index in sorted(texts)]


def post(server, body, path="/chat/completions", key="secret", headers=()):
    connection = http.client.HTTPConnection(urlsplit(server.url).netloc, timeout=60)
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    connection.request("POST", f"/v1{path}", data, {"Authorization": f"Bearer {key}", **dict(headers)})
    with connection.getresponse() as reply:
        return reply.status, json.loads(reply.read())


def leave_early(server, stream, wait):
    body = json.dumps({"messages": HELLO, "stream": stream, "n": 16, "logit_bias": {256: -100, 258: -100}}).encode()
    head = (
        f"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer secret\r\nContent-Length: {len(body)}"
    )
    with socket.create_connection(("127.0.0.1", urlsplit(server.url).port)) as connection:
        connection.sendall(f"{head}\r\n\r\n".encode() + body[: None if wait else 9])
        if stream and wait:
            connection.recv(1)


def test_a_greedy_chat_is_that_of_transformers_whole_and_streamed(server, llama):
    tokens, logprobs, text = greedy(llama, HELLO, 24)
    assert [model.id for model in server.client.models.list()] == [server.name]
    whole = chat(server, temperature=0, max_tokens=24, logprobs=True, top_logprobs=3)
    (choice,) = whole.choices
    assert (choice.message.content, choice.finish_reason, whole.usage.completion_tokens) == (text, "length", 24)
    top = torch.tensor([[x.logprob for x in entry.top_logprobs] for entry in choice.logprobs.content])
    torch.testing.assert_close(top, logprobs.topk(3).values, atol=1e-4, rtol=0)
    spelt = b"".join(bytes(x.bytes) for x, token in zip(choice.logprobs.content, tokens, strict=True) if token < 256)
    assert spelt.decode(errors="replace") == text
    options = {"stream": True, "stream_options": {"include_usage": True}, "logprobs": True}
    *chunks, last = chat(server, temperature=0, max_completion_tokens=24, **options)
    assert joined(chunks) == [text] and [x.choices[0].finish_reason for x in chunks].count("length") == 1
    assert [x.logprob for y in chunks for x in y.choices[0].logprobs.content] == pytest.approx(top[:, 0], abs=1e-4)
    assert last.usage.prompt_tokens_details.cached_tokens > last.usage.prompt_tokens - 9


def test_completions_take_texts_or_tokens_and_stream(server, llama):
    tokens, logprobs, text = greedy(llama, "nine quiet hills", 16)
    create, options = server.client.completions.create, {"model": server.name, "temperature": 0}
    first, _ = create(prompt=["nine quiet hills", "sky"], logprobs=1, **options).choices
    assert first.text == text and first.logprobs.token_logprobs == pytest.approx(logprobs.amax(1), abs=1e-4)
    ids, more = tiny.tokenizer().encode("nine quiet hills"), {"extra_body": {"return_token_ids": True}}
    chunks = [x.choices[0] for x in create(prompt=ids, stream=True, **options, **more)]
    assert "".join(x.text for x in chunks) == text and [x for chunk in chunks for x in chunk.token_ids] == tokens


def test_seeds_n_stop_strings_and_penalties(server):
    options = {"seed": 5, "n": 3, "max_tokens": 60, "logit_bias": {str(x): 6 for x in range(64, 90)}}
    texts = [x.message.content for x in chat(server, **options).choices]
    assert len(set(texts)) == 3 and joined(chat(server, stream=True, **options)) == texts
    assert chat(server, **options | {"seed": None}).choices[0].message.content != texts[0]
    stop, cut = texts[0][20:23], chat(server, stop=[texts[0][20:23]], **options).choices
    assert [x.message.content for x in cut] == [x.partition(stop)[0] for x in texts] and cut[0].finish_reason == "stop"
    assert joined(chat(server, stop=stop, stream=True, **options)) == [x.message.content for x in cut]
    options = {"temperature": 0, "max_tokens": 30, "extra_body": {"return_token_ids": True}}
    tokens = chat(server, frequency_penalty=2, presence_penalty=2, **options).choices[0].token_ids
    assert len(set(tokens)) == len(tokens) > len(set(chat(server, **options).choices[0].token_ids))


def test_32_clients_at_once_each_get_what_they_would_alone(server):
    def ask(number):
        messages = [HELLO[0], {"role": "user", "content": tiny.words(random.Random(number), 1, 20)}]
        options = {"seed": number, "temperature": number % 3 / 2, "top_p": 1 - number % 4 / 8, "n": 1 + number % 2}
        if number % 5:
            return [x.message.content for x in chat(server, messages, max_tokens=5 + number, **options).choices]
        return joined(chat(server, messages, max_tokens=5 + number, stream=True, **options))

    with ThreadPoolExecutor(32) as threads:
        together = list(threads.map(ask, range(32)))
    assert together == list(map(ask, range(32)))


def image(url):
    return {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]}


BAD = [
    (b"{", 400, "body"),
    (b"[" * 10**5, 400, "body"),
    (b'{"messages": [{"role": "user", "content": "\\ud800"}]}', 400, "body"),
    (b'{"temperature": NaN, "messages": [{"role": "user"}]}', 400, "temperature"),
    (b"\xff\xfe", 400, "body"),
    ({"messages": []}, 400, "messages"),
    ({"messages": [{"role": "bard", "content": "x"}]}, 400, "role"),
    ({"temprature": 0}, 400, "does not support"),
    ({"n": 129}, 400, "128"),
    ({"model": "other"}, 404, "does not exist"),
    ({"max_tokens": 400}, 400, "maximum context length is 400"),
    ({"messages": [{"role": "user", "content": "a" * 10**6}]}, 400, "maximum context length is 400"),
    ({"logit_bias": {"9999": 1}}, 400, "Token ids"),
    ({"response_format": {"type": "json_object"}}, 400, "response_format"),
    ({"tools": TOOLS}, 400, "drops tool calls"),
    ({"chat_template_kwargs": {"messages": []}}, 400, "sets messages"),
    (image("file:///etc/hostname"), 400, "reads no file"),
    (image("http://127.0.0.1:9/kite.png"), 400, "fetches no URL"),
    (image("data:image/png;base64,AAAA"), 400, "takes no images"),
]


@pytest.mark.parametrize(("body", "status", "message"), BAD, ids=range(len(BAD)))
def test_a_bad_request_gets_openais_kind_of_error(server, body, status, message):
    code, reply = post(server, body if isinstance(body, bytes) else {"messages": HELLO} | body)
    assert code == status and reply["error"].keys() == {"message", "type", "param", "code"}
    assert message in reply["error"]["message"]


def test_a_wrong_key_route_or_size_is_refused(server):
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key="secre").models.list()
    assert post(server, {"messages": HELLO}, key="é")[0] == 401
    assert post(server, {}, "/embeddings")[1]["error"]["message"] == "Not Found: POST /v1/embeddings"
    assert post(server, b"", headers={"Content-Length": str(2**25 + 1)})[0] == 413
    assert post(server, {"prompt": [-1]}, "/completions")[0] == post(server, {"prompt": []}, "/completions")[0] == 400


def test_another_address_than_loopback_needs_a_key(cli, llama):
    status, _, errors = cli("serve", "--model", llama, "--host", "0.0.0.0", "--port", 0)  # It never listens.
    assert status == 1 and "needs --api-key" in errors


def test_a_client_that_leaves_frees_its_slots(llama):
    with serving.scripted(llama, tiny.CHATML) as (client, engine):
        engine.answers += ["a" * 3000] * 2
        with client.chat.completions.create(model="m", messages=HELLO, stream=True) as stream:
            next(stream)
        with pytest.raises(openai.APITimeoutError):
            client.chat.completions.create(model="m", messages=HELLO, timeout=0.5)
        harness.wait_until(lambda: [job.cancelled for job in engine.jobs] == [True, True])


def test_a_full_queue_answers_429(llama, monkeypatch):
    monkeypatch.setattr(app, "MAX_REQUESTS", 1)
    with serving.scripted(llama, tiny.CHATML) as (client, engine):
        engine.answers.append("a" * 3000)
        with (
            client.chat.completions.create(model="m", messages=HELLO, stream=True),
            pytest.raises(openai.RateLimitError),
        ):
            client.chat.completions.create(model="m", messages=HELLO)


def test_reasoning_and_tool_calls_whole_streamed_and_sent_back(llama):
    said = '<think>\nHm.\n</think>\n\nSo:\n<tool_call>\n{"name": "add", "arguments": {"a": "2"}}\n</tool_call>'
    with serving.scripted(llama, QWEN3) as (client, engine):
        engine.answers += [said, said, "Two.", ' "arguments": {}}</tool_call>', said]
        options = {"model": "m", "messages": HELLO, "tools": TOOLS}
        (whole,) = client.chat.completions.create(**options).choices
        with client.chat.completions.stream(**options) as stream:
            (streamed,) = stream.get_final_completion().choices
        for choice in (whole, streamed):
            message, (call,) = choice.message, choice.message.tool_calls
            assert (message.reasoning_content, message.content, choice.finish_reason) == ("Hm.", "So:", "tool_calls")
            assert (call.function.name, json.loads(call.function.arguments)) == ("add", {"a": 2})
        result = {"role": "tool", "tool_call_id": call.id, "content": "2"}
        client.chat.completions.create(**options | {"messages": [*HELLO, message, result]})
        turn = {"role": "assistant", "content": "So:", "reasoning_content": "Hm."}
        turn["tool_calls"] = [{"function": {"name": "add", "arguments": {"a": 2}}}]
        wanted = engine.tokenizer.apply_chat_template([*HELLO, turn, result], TOOLS, add_generation_prompt=True)
        assert engine.jobs[-1].request.prompt == wanted["input_ids"]
        engine.answers[0] = "," + engine.answers[0]
        forced = client.chat.completions.create(
            **options, tool_choice={"type": "function", "function": {"name": "add"}}
        )
        assert forced.choices[0].message.tool_calls[0].function.arguments == "{}"
        assert not client.chat.completions.create(**options, tool_choice="none").choices[0].message.tool_calls


@pytest.mark.slow
def test_memory_is_flat_over_1000_requests_with_disconnects_and_bad_bodies(server):
    def request(number):
        if number % 5 == 0:
            return leave_early(server, stream=number % 2 == 0, wait=number % 3 > 0)
        if number % 5 == 1:
            return post(server, BAD[number // 5 % 5][0])
        messages = [{"role": "user", "content": tiny.words(random.Random(number), 1, 40)}]
        return (
            list(chat(server, messages, max_tokens=8, stream=True))
            if number % 2
            else chat(server, messages, max_tokens=8)
        )

    process, sizes = psutil.Process(server.pid), []
    with ThreadPoolExecutor(8) as threads:
        for part in (range(500), range(500, 1500)):
            list(threads.map(request, part))
            sizes.append(process.memory_info().rss)
    print(f"RSS: {sizes[0] / 2**20:.1f} MiB, and {sizes[1] / 2**20:.1f} after 1,000 more requests")
    assert sizes[1] - sizes[0] < 8 * 2**20


@pytest.mark.slow
@pytest.mark.parametrize("part", ["", "checkpoints/step-00000002"])
def test_a_lora_run_and_its_checkpoint_serve_as_they_are(cli, llama, chats, tmp_path, part):
    harness.train(llama, chats, tmp_path / "run", steps=2, lr=0.1, lora__rank=2)
    assert cli("convert", "--model", tmp_path / "run/model", "--output", tmp_path / "merged")[0] == 0
    with serving.served(tmp_path / "run" / part) as found:
        text = chat(found, temperature=0, max_tokens=12).choices[0].message.content
    assert text == greedy(tmp_path / "merged", HELLO, 12)[2] != greedy(llama, HELLO, 12)[2]


@pytest.mark.slow
def test_smollm_chats_as_in_transformers(smollm):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    with serving.served(smollm, "--precision", "fp32") as found:
        for question in ("And of Spain?", ""):
            text = joined(chat(found, messages, temperature=0, max_tokens=20, stream=True))[0]
            assert text == greedy(smollm, messages, 20)[2]
            messages += [{"role": "assistant", "content": text}, {"role": "user", "content": question}]
