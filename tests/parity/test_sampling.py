"""The built-in generator against transformers, and its sampler against the distribution that it should follow."""

import io
import json
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import harness
import plain
import tiny
from skylift import devices
from skylift.devices.cpu import Cpu
from skylift.engine.model_loader import load_sampler
from skylift.engine.resolve import open_model
from skylift.models.options import ModelOptions
from skylift.sampling import gumbel, local
from skylift.sampling.base import Request, SamplingParams
from skylift.sampling.compiled import compiled_body

PROMPTS = [list(range(5, 24)), [*range(5, 17), 90, 91], [200, 3, 77]]
GREEDY = SamplingParams(temperature=0.0)


def generator(model):
    source, reading = open_model(harness.settings(model, "unused", max_length=400), "all")
    return load_sampler(ModelOptions(), source, reading, devices.select(harness.DEVICE))


def greedy(reference, prompt, count, stop=None):
    ids, options = torch.tensor([prompt]), {"do_sample": False, "eos_token_id": stop, "pad_token_id": 0}
    reference.generation_config = transformers.GenerationConfig()
    output = reference.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, **options)
    return output[0, len(prompt) :].tolist()


@torch.no_grad()
def logprobs(reference, prompt, tokens, temperature=1.0):
    logits = reference(input_ids=torch.tensor([prompt + tokens]), use_cache=False).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(-1)[range(len(tokens)), tokens].tolist()


@pytest.mark.parametrize(
    "name", [*tiny.FAMILIES, "mistral", "cohere", "granite", "phi", "gemma4", "glm5_shared", "bloom"]
)
def test_greedy_tokens_and_sampled_logprobs_are_those_of_transformers(family, name):
    ours, reference = generator(family(name)), plain.load(family(name))
    answers = ours.generate([Request(prompt, [0, 1], 12) for prompt in PROMPTS], GREEDY)
    for prompt, group in zip(PROMPTS, answers, strict=True):
        assert [x.tokens for x in group] == [greedy(reference, prompt, 12)] * 2
    answers = ours.generate([Request(prompt, [2, 3], 9) for prompt in PROMPTS], SamplingParams(0.6, top_p=0.9))
    for prompt, group in zip(PROMPTS, answers, strict=True):
        for x in group:
            assert x.logprobs == pytest.approx(logprobs(reference, prompt, x.tokens, 0.6), abs=1e-4)


@pytest.mark.slow
def test_smollm_generates_as_in_transformers(smollm):
    ours, reference = generator(smollm), plain.load(smollm)
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm)
    chats = [[{"role": "user", "content": text}] for text in ("What is the capital of France?", "Name a colour.")]
    prompts = [tokenizer.apply_chat_template(x, add_generation_prompt=True, return_dict=False) for x in chats]
    stop = tokenizer.eos_token_id
    answers = ours.generate([Request(x, [0], 16) for x in prompts], SamplingParams(0.0, stop_ids=(stop,)))
    assert [group[0].tokens for group in answers] == [greedy(reference, x, 16, stop) for x in prompts]
    ((sampled,),) = ours.generate([Request(prompts[0], [1], 12)], SamplingParams(0.8))
    assert sampled.logprobs == pytest.approx(logprobs(reference, prompts[0], sampled.tokens, 0.8), abs=1e-4)


@pytest.mark.parametrize(("heat", "k", "p"), [(1.0, 0, 1.0), (0.6, 0, 0.9), (1.5, 5, 1.0), (1.0, 12, 0.7)])
def test_the_sampler_follows_the_distribution_of_transformers(heat, k, p):
    logits, draws = torch.randn(1, 23, generator=torch.Generator().manual_seed(0)), 20_000
    warped = logits / heat
    for warper in [transformers.TopKLogitsWarper(k or 23), transformers.TopPLogitsWarper(p)]:
        warped = warper(None, warped)
    expected = draws * warped.softmax(-1)[0].double().numpy()
    streams = [np.random.default_rng(seed) for seed in range(draws)]
    tokens = [token for token, _ in gumbel.draw(logits.expand(draws, -1), SamplingParams(heat, k, p), streams)]
    counts, possible = np.bincount(tokens, minlength=23), expected > 0
    assert not counts[~possible].any()
    chi_square, freedom = (np.square(counts - expected)[possible] / expected[possible]).sum(), possible.sum() - 1
    assert torch.special.gammaincc(torch.tensor(freedom / 2), torch.tensor(chi_square / 2)) > 0.001


@pytest.mark.parametrize("name", harness.mostly_slow(["llama", "qwen3_5", "mamba2", "glm5"], ["llama", "qwen3_5"]))
def test_a_sample_does_not_depend_on_its_batch_and_its_place_is_reused_at_once(family, name):
    ours, sampling, passes = generator(family(name)), SamplingParams(stop_ids=tuple(range(0, 272, 9))), []
    requests = [Request(prompt, [10 * n + x for x in range(5)], 30) for n, prompt in enumerate(PROMPTS)]
    alone = [[ours.generate([Request(x.prompt, [s], 30)], sampling)[0][0].tokens for s in x.seeds] for x in requests]
    ours.decoder.model.get_input_embeddings().register_forward_pre_hook(lambda _, x: passes.append(x[0].numel()))
    ours.max_batch_size = 4
    assert [[x.tokens for x in group] for group in ours.generate(requests, sampling)] == alone
    lengths = [len(tokens) for group in alone for tokens in group]
    assert sum(passes) <= sum(map(len, PROMPTS)) + sum(lengths) - len(lengths)  # each prompt and each token once
    assert len(passes) < sum(max(lengths[start : start + 4]) for start in range(0, 15, 4))  # no waiting for a batch


def test_the_cache_grows_and_a_stop_text_ends_a_sample(llama):
    ours, tokenizer = generator(llama), tiny.tokenizer()
    ((long,),) = ours.generate([Request(PROMPTS[0], [4], 300)], SamplingParams())
    assert long.logprobs == pytest.approx(logprobs(plain.load(llama), PROMPTS[0], long.tokens), abs=1e-4)
    end, text = next((n, x) for n in range(9, 300) if (x := tokenizer.decode(long.tokens[n - 2 : n])).isalnum())
    ((short,),) = ours.generate([Request(PROMPTS[0], [4], 300)], SamplingParams(stop_texts=(text,)))
    assert short.stopped and not long.stopped and short.tokens == long.tokens[:end]


def test_nothing_cached_outlives_new_weights(llama):
    ours, reference = generator(llama), plain.load(llama)
    before = ours.generate([Request(PROMPTS[0], [0], 8)], GREEDY)[0][0].tokens
    for parameter in reference.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    ours.load(reference.named_parameters())
    assert (
        ours.generate([Request(PROMPTS[0], [0], 8)], GREEDY)[0][0].tokens == greedy(reference, PROMPTS[0], 8) != before
    )


class Tape(TorchDispatchMode):
    """As a CUDA graph does, it repeats the recorded kernels on the same memory, and runs no Python between them."""

    replays = made = 0

    def __init__(self):
        super().__init__()
        self.calls = []
        Tape.made += 1

    def __torch_dispatch__(self, function, _, args=(), kwargs=None):
        if function is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        self.calls.append((function, args, kwargs or {}, result := function(*args, **(kwargs or {}))))
        return result

    def replay(self):
        Tape.replays += 1
        for function, args, kwargs, result in self.calls:
            for old, new in zip(tree_leaves(result), tree_leaves(function(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


@pytest.mark.parametrize("name", ["gemma3", "qwen3_5", "glm5_shared"])
def test_replayed_graphs_give_the_same_samples(family, monkeypatch, name):
    harness.needs_grouped_mm(name)
    api = SimpleNamespace(CUDAGraph=Tape, graph_pool_handle=object, graph=lambda tape, **_: tape)
    ours, sampling, graphs = (
        generator(family(name)),
        SamplingParams(stop_ids=tuple(range(0, 272, 9))),
        local.GraphCache,
    )
    requests = [Request(prompt, [10 * n + x for x in range(3)], 20) for n, prompt in enumerate(PROMPTS)]
    expected = ours.generate(requests, sampling)
    monkeypatch.setattr(local, "GraphCache", lambda _: graphs(api))
    monkeypatch.setattr(type(ours.device), "api", api, raising=False)
    ours._graphed, ours.max_batch_size = True, 6
    for captures in (True, False):  # The second call finds the graphs of the first.
        Tape.replays = Tape.made = 0
        for group, wanted in zip(ours.generate(requests, sampling), expected, strict=True):
            assert [x.tokens for x in group] == [x.tokens for x in wanted]
        assert ours._graphed and Tape.replays > 10 and bool(Tape.made) == captures


@pytest.mark.parametrize("name", ["qwen3", "gpt_oss", "gemma2", "qwen3_5"])
@pytest.mark.slow
def test_compiled_decoding_is_greedy_decoding(family, name):
    torch.compiler.reset()
    ours, reference = generator(family(name)), plain.load(family(name))
    ours._compiled, counts = compiled_body(ours.decoder), torch._dynamo.utils.counters["stats"]
    before = counts["unique_graphs"]
    with torch.compiler.set_stance(force_backend="aot_eager"):
        results = ours.generate([Request(prompt, [0, 1], 9) for prompt in PROMPTS], GREEDY)
    assert [group[1].tokens for group in results] == [greedy(reference, prompt, 9) for prompt in PROMPTS]
    assert counts["unique_graphs"] > before


def test_generating_leaves_other_compiled_code_compiled(llama, monkeypatch):
    """A trainer may be running compiled blocks on another thread."""
    monkeypatch.setattr(Cpu, "compiles", True)
    probe, seen = torch.compile(lambda x: x + torch.compiler.is_compiling(), backend="eager"), []
    generator(llama).generate([Request(PROMPTS[0], [0], 2)], GREEDY, lambda _: seen.append(int(probe(torch.zeros(1)))))
    assert seen == [1, 1]


def answer(model, turns, count):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=False)
    tokens = greedy(plain.load(model), prompt, count, [tiny.END_OF_TEXT, tiny.TURN_END])
    return tokens, tokenizer.decode([x for x in tokens if x not in (tiny.END_OF_TEXT, tiny.TURN_END)])


def test_generate_writes_a_line_for_each_sample(cli, llama, chats, tmp_path):
    command = "generate", "--model", llama, "--data", chats, "--output", tmp_path / "answers.jsonl", "--samples", 2
    assert cli(*command, "--temperature", 0, "--max-new-tokens", 6)[0] == 0
    lines = [json.loads(line) for line in (tmp_path / "answers.jsonl").read_text().split("\n")[:-1]]
    assert harness.column(lines, "index") == [n // 2 for n in range(48)]
    for line, row in zip(lines[:6:2], tiny.chat_rows(3), strict=True):
        assert (line["tokens"], line["completion"]) == answer(llama, [{"role": "user", "content": row["prompt"]}], 6)
        assert line["ground_truth"] == row["completion"]
    status, _, errors = cli(*command)
    assert status == 1 and "already exists" in errors


def test_chat_remembers_until_it_is_cleared(cli, llama, chats, tmp_path, monkeypatch):
    harness.train(llama, chats, tmp_path / "out", steps=20, lr=1e-2)  # so that it answers in letters
    model, hello, more = tmp_path / "out" / "model", *({"role": "user", "content": x} for x in ("sky", "kite"))
    monkeypatch.setattr(sys, "stdin", io.StringIO("sky\nkite\n/clear\nkite\n"))
    status, output, _ = cli("chat", "--model", model, "--temperature", 0, "--max-new-tokens", 8)
    first = answer(model, [hello], 8)[1]
    second = answer(model, [hello, {"role": "assistant", "content": first}, more], 8)[1]
    assert status == 0 and output == f"{first}\n{second}\n{answer(model, [more], 8)[1]}\n"
