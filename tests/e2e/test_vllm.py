"""The client of a vLLM server: against a double, and against the request models in vLLM's own wheel."""

import ast
import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

import harness
import skylift
from doubles import vllm_double
from rl_tasks import SMALL
from skylift import SkyliftError
from skylift.sampling import vllm_client, vllm_server
from skylift.sampling.base import Request, SamplingParams

WHEEL = Path(sys.prefix, "vllm-wheel")  # `make test-slow` installs it
VOWELS = tuple("aeiouAEIOU")


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(vllm_server, "_RESET_PAUSE_SECONDS", 0)
    with vllm_double.serving() as server:
        yield server


@pytest.fixture
def client(server, llama):
    client = vllm_client.VllmSampler([server.address], 60, transformers.AutoTokenizer.from_pretrained(llama))
    client.load(llama)
    return client


def options(server, **more):
    return SMALL | {"rl__engine": "vllm", "rl__server": server.address, "rl__temperature": 0.7} | more


def trainer_on(server, model):
    return skylift.Trainer.from_pretrained(model, precision="fp32", rl={"engine": "vllm", "server": server.address})


def test_a_server_samples_from_each_steps_weights_though_a_reset_fails_at_first(server, llama, prompts, tmp_path):
    server.busy_resets = 2
    lines = harness.train(llama, prompts, tmp_path / "out", **options(server, steps=3))
    assert len(lines) == 3 and all(line["logprob_gap"] < 1e-4 and line["grad_norm"] > 0.01 for line in lines)
    assert sum(path == "/collective_rpc" for path, *_ in server.exchanges) == 3  # The probe costs no reload.


@pytest.mark.parametrize(
    ("fault", "advice"),
    [
        ({"developing": False}, "VLLM_SERVER_DEV_MODE=1"),
        ({"busy_resets": 10**6}, "cannot reset its prefix cache"),
        ({"worker": object()}, "--worker-extension-cls vllm_reload.ReloadWeights"),
        ({"logprobs_mode": "raw_logprobs"}, "before the temperature.*--logprobs-mode processed_logprobs"),
        ({"logprobs_mode": "raw_logits"}, "a token from the trainer's.*--logprobs-mode processed_logprobs"),
        ({"sharpness": 10}, "a token from the trainer's. Start it on the same model"),
    ],
)
def test_a_faulty_server_is_refused_before_the_first_step(server, llama, prompts, tmp_path, fault, advice):
    vars(server).update(fault)
    with pytest.raises(SkyliftError, match=advice):
        harness.train(llama, prompts, tmp_path / "out", **options(server))
    assert harness.metrics(tmp_path / "out") == []


def test_the_default_logprobs_mode_serves_at_temperatures_that_it_does_not_skew(server, llama):
    server.logprobs_mode, trainer = "raw_logprobs", trainer_on(server, llama)
    try:
        for temperature in (1.0, 0.0):
            ((answer,),) = trainer.sample_async(["a kite"], max_new_tokens=4, temperature=temperature).result()
            assert answer.logprobs == pytest.approx(trainer.logprobs([answer.sample])[0].tolist(), abs=1e-4)
        for temperature, advice in ((0.9, "processed_logprobs"), (0.001, "between"), (2.5, "between")):
            with pytest.raises(SkyliftError, match=advice):
                trainer.sample(["a kite"], temperature=temperature)
    finally:
        trainer.close()


def test_the_example_extension_gives_an_old_server_new_weights(server, client, llama):
    extension = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "vllm_reload.py"))["ReloadWeights"]
    server.worker, server.reports_reset, before = extension(), False, server.cached
    server.worker.model_runner = server
    client.load(llama)
    assert server.cached is not before


def test_stop_texts_beyond_the_fourth_end_a_completion_too(server, client):
    request = Request([5, 6, 7], list(range(12)), 30)
    (whole,), (cut,) = (client.generate([request], SamplingParams(stop_texts=stops)) for stops in ((), VOWELS))
    endings = set()
    for full, ours in zip(whole, cut, strict=True):
        texts = [server.tokenizer.decode([token]) for token in full.tokens]
        end = next((n for n, text in enumerate(texts, 1) if set(text) & set(VOWELS)), None)
        assert (ours.tokens, ours.logprobs, ours.stopped) == (full.tokens[:end], full.logprobs[:end], bool(end))
        endings |= set(texts[end - 1]) if end else set()
    assert endings & set(VOWELS[:4]) and endings & set(VOWELS[4:])


def test_a_stop_text_may_be_a_special_token(server, client):
    special = "<|im_start|>"
    server.cached.lm_head.register_forward_hook(
        lambda *call: call[2].index_fill(-1, call[2].new_tensor(server.tokenizer.encode(special)).long(), 100)
    )
    ((answer,),) = client.generate([Request([5], [0], 4)], SamplingParams(stop_texts=(special,)))
    assert answer.stopped and server.tokenizer.decode(answer.tokens) == special


@pytest.mark.slow
def test_sharded_ranks_probe_together_and_train_as_one_process(server, ranks, llama, prompts, tmp_path):
    given = options(server, rl__staleness=1)
    harness.train(llama, prompts, tmp_path / "single", **given)
    ranks.run(2, harness.train, llama, prompts, tmp_path / "out", **given)
    harness.assert_same_run(tmp_path / "out", tmp_path / "single", 1e-3)


@pytest.mark.slow
def test_vllms_own_models_read_our_requests_as_we_mean_them(server, client, tmp_path):
    if not (WHEEL / "vllm").is_dir():
        pytest.skip("vLLM's wheel is not installed: run `make test-slow` on Linux")
    if torch.__version__ < (2, 13):
        pytest.skip("vLLM's wheel imports names of a newer torch")
    request, samplings = (
        Request([5, 6], [2**56 - 1], 3),
        [SamplingParams(0.7, 0, 1.0, (1, 2), VOWELS), SamplingParams(0)],
    )
    answers = [client.generate([request], sampling)[0][0] for sampling in samplings]
    (_, reload, _), _, *completions = server.exchanges
    pairs = [(body, reply) for _, body, reply in completions]
    body, reply = pairs[0]
    pairs += [
        (body | {"stop": VOWELS[:5]}, reply),
        (body | {"temperature": 2.01}, reply),
        (body | {"top_pp": 1}, reply),
    ]
    quiet = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "HOME": str(tmp_path)}
    subprocess.run(
        [*harness.only_loopback(), sys.executable, Path(__file__).with_name("vllm_models.py"), tmp_path / "read.json"],
        input=json.dumps(pairs).encode(),
        env=os.environ | quiet | {"PYTHONPATH": str(WHEEL)},
        check=True,
    )
    *read, five_stops, too_hot, misspelt = json.loads((tmp_path / "read.json").read_text())
    assert "stop" in five_stops["refused"] and "temperature" in too_hot["refused"] and misspelt["unknown"] == ["top_pp"]
    neutral = {"top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1, "presence_penalty": 0}
    neutral |= {"frequency_penalty": 0, "watermarking": False, "seed": 2**56 - 1, "max_tokens": 3, "logprobs": 0}
    assert [x["settings"] for x in read] == [
        neutral | {"temperature": 0.7, "stop": list("aeio"), "stop_token_ids": [1, 2]},
        neutral | {"temperature": 0, "stop": [], "stop_token_ids": []},
    ]
    assert [x["unknown"] for x in read] == [[], []]
    assert vllm_client._parse_completion(read[1]["reply"]) == answers[1]

    # /collective_rpc has no model: it passes the keywords to a method of the worker.
    worker = ast.walk(ast.parse((WHEEL / "vllm/v1/worker/gpu_worker.py").read_text()))
    (method,) = (x for x in worker if isinstance(x, ast.FunctionDef) and x.name == reload["method"])
    assert reload["kwargs"].keys() <= {argument.arg for argument in method.args.args}
