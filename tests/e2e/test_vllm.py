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
import tiny
import tiny_media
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


def test_an_adapter_is_sent_in_place_of_the_weights_to_each_of_two_servers(server, llama, prompts, tmp_path):
    with vllm_double.serving() as second:
        given = options(server, lora__rank=2, rl__server=f"{server.address},{second.address}")
        lines = harness.train(llama, prompts, tmp_path / "out", **given)
    assert all(line["logprob_gap"] < 1e-4 and line["grad_norm"] > 0.001 for line in lines)
    for each in (server, second):
        paths = [path for path, *_ in each.exchanges]
        assert paths.count("/v1/load_lora_adapter") == 2 and paths.count("/v1/completions") == 8 + 12
        assert "/collective_rpc" not in paths and not each.adapters


def test_a_later_turn_goes_to_the_server_that_has_its_chat(llama):
    with vllm_double.serving() as first, vllm_double.serving() as second:
        client = vllm_client.VllmSampler([first.address, second.address], 60, tiny.tokenizer())
        client.load(llama)
        for prompts in ([[1, 2], [1, 3]], [[1, 3, 7], [1, 2, 7]]):
            client.generate([Request(x, [0], 1) for x in prompts], SamplingParams())
    chats = [{body["prompt"][1] for path, body, _ in x.exchanges if "prompt" in body} for x in (first, second)]
    assert chats in ([{2}, {3}], [{3}, {2}])


def test_top_k_and_top_p_leave_raw_logprobs_those_of_the_whole_vocabulary(server, llama, prompts, tmp_path):
    server.logprobs_mode = "raw_logprobs"
    lines = harness.train(llama, prompts, tmp_path, **options(server, rl__temperature=1, rl__top_k=9, rl__top_p=0.8))
    assert lines[-1]["logprob_gap"] < 1e-4 and server.exchanges[-1][1].items() >= {("top_k", 9), ("top_p", 0.8)}


def with_images(server, saved_once, folder):
    model = saved_once(tiny_media.save, "idefics3")
    server.processor, server.model_class = tiny_media.processor("idefics3"), tiny_media.model_class("idefics3")
    for seed in range(3):
        tiny_media.picture(seed).save(folder / f"{seed}.png")
    return model, tiny.write_rows(folder / "rows.jsonl", [{"prompt": "?", "images": [f"{n}.png"]} for n in range(3)])


@pytest.mark.slow
def test_images_reach_the_server_and_must_give_the_trainers_tokens(server, saved_once, tmp_path):
    model, data = with_images(server, saved_once, tmp_path)
    lines = harness.train(model, data, tmp_path / "out", **options(server, rl__max_new_tokens=3))
    assert all(line["logprob_gap"] < 1e-4 for line in lines)
    server.processor.image_processor.do_image_splitting = False
    with pytest.raises(SkyliftError, match="tokens of a prompt with images"):
        harness.train(model, data, tmp_path / "other", **options(server, rl__max_new_tokens=3))


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 2])
def test_the_transfer_api_is_given_what_an_export_holds(server, ranks, family, prompts, tmp_path, size):
    """NCCL needs GPUs, so a stand-in writes down what would be sent. vllm_models.py has vLLM's side of the call."""
    model, given = family("qwen3_moe"), options(server)
    arguments = model, prompts, tmp_path / "out"
    lines = (
        ranks.run(2, vllm_double.train_over_nccl, *arguments, **given)[0]
        if size > 1
        else vllm_double.train_over_nccl(*arguments, **given)
    )
    assert all(line["logprob_gap"] < 1e-4 and line["grad_norm"] > 0.01 for line in lines)
    assert all(
        body["kwargs"]["weights_path"].endswith("sent") for path, body, _ in server.exchanges if "kwargs" in body
    )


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
def test_vllms_own_models_read_our_requests_as_we_mean_them(server, client, saved_once, tmp_path):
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
    given = options(server, steps=1, lora__rank=2, rl__max_new_tokens=2, rl__group_size=2)
    harness.train(*with_images(server, saved_once, tmp_path), tmp_path / "out", **given)
    pairs += [
        next(x[1:] for x in server.exchanges if x[0].endswith(end)) for end in ("/load_lora_adapter", "/generate")
    ]
    quiet = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "HOME": str(tmp_path)}
    subprocess.run(
        [*harness.only_loopback(), sys.executable, Path(__file__).with_name("vllm_models.py"), tmp_path / "read.json"],
        input=json.dumps(pairs).encode(),
        env=os.environ | quiet | {"PYTHONPATH": os.pathsep.join([str(WHEEL), str(Path(skylift.__file__).parents[1])])},
        check=True,
    )
    transfer, *read, five_stops, too_hot, misspelt, adapter, images = json.loads((tmp_path / "read.json").read_text())
    assert adapter["unknown"] == images["unknown"] == [] and images["seed"] == pairs[-1][0]["sampling_params"]["seed"]
    assert images["logprobs"] == [x["logprob"] for x in pairs[-1][1]["choices"][0]["logprobs"]["content"]]
    posts = {path: body for path, *body in transfer["posts"]}
    assert posts["init_weight_transfer_engine"][0]["init_info"]["world_size"] == 3 and transfer["sent"] == [6, 4]
    assert posts["update_weights"][0]["update_info"]["names"] == ["a.weight", "b.weight"]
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
