"""Requests that come and go, on a prefix cache, against transformers on each one alone."""

import random
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from test_sampling import generator, logprobs

import harness
import plain
import tiny
from skylift.sampling.base import Job, Request, SamplingParams
from skylift.sampling.pages import PAGE_SIZE, PageTable

FAMILIES = [*tiny.FAMILIES, "mistral", "gemma4", "glm5_shared"]
QUICK = ["llama", "gpt_oss", "qwen3_5", "glm5_shared"]


def chat_at_random(engine, seed, jobs=14):
    """Chats after one system prompt, which go on, fork and are rewritten while others are in flight."""
    draw, done, started = random.Random(seed), [], 0
    system = draw.choices(range(256), k=43)

    def start():
        history = system[: draw.choice([43, 43, 43, 20, 0])]
        if done and draw.random() < 0.8:
            earlier = draw.choice(done[-3:])
            history = earlier.request.prompt + earlier.completions[-1].tokens
            history = history[: len(history) - draw.choice([0, 0, 0, 9])]
        prompt = history + draw.choices(range(256), k=draw.randint(not history, 11))
        seeds = [draw.randrange(10**6) for _ in range(draw.choice([1, 1, 3]))]
        job = Job(Request(prompt, seeds, draw.randint(1, 12), routed=3), SamplingParams(draw.choice([0.7, 1.0])))
        job.on_done = lambda: done.append(job)
        engine.add(job)

    while len(done) < jobs:
        while started < jobs and draw.random() < (0.15 if engine.busy else 0.7):
            start()
            started += 1
        engine.step()
    return done


def assert_as_alone(jobs, reference):
    for job in jobs:
        for x in job.completions:
            wanted = logprobs(reference, job.request.prompt, x.tokens, job.sampling.temperature)
            assert len(x.tokens) == job.request.max_new and x.logprobs == pytest.approx(wanted, abs=1e-4)


@pytest.mark.parametrize("name", harness.mostly_slow(FAMILIES, QUICK))
def test_a_request_after_a_cached_prefix_gets_the_logprobs_of_transformers(family, name):
    with generator(family(name)).session() as engine:
        jobs = chat_at_random(engine, 0)
    assert_as_alone(jobs, plain.load(family(name)))
    if name not in tiny.UNPACKED_HERE:
        assert sum(x.cached_tokens for x in jobs) > 0.4 * sum(len(x.request.prompt) for x in jobs)


@pytest.mark.parametrize(("name", "size"), [("llama", 6_000), ("llama", 20_000), ("qwen3_5", 30_000)])
def test_a_cache_that_is_too_small_evicts_and_stays_right(family, name, size):
    ours = generator(family(name))
    ours.max_batch_size = 4
    with ours.session(prefix_cache_bytes=size) as engine:
        jobs = chat_at_random(engine, 1, jobs=25)
    assert_as_alone(jobs, plain.load(family(name)))
    assert any(x.cached_tokens for x in jobs)


@pytest.mark.parametrize(("name", "free"), [("llama", 400_000), ("qwen3_5", 700_000)])
def test_samples_that_outgrow_the_memory_wait_and_go_on_as_if_they_had_not(family, monkeypatch, name, free):
    ours, sampling = generator(family(name)), SamplingParams()
    requests = [Request([n, 2, 3], [10 * n + x for x in range(4)], 40 + 9 * n) for n in range(3)]
    wanted, sizes = ours.generate(requests, sampling), []
    monkeypatch.setattr(ours, "_free_bytes", lambda: free)
    with ours.session() as engine:
        groups = ours.generate(requests, sampling, lambda _: sizes.append(engine.runner.cache.size))
        assert max(map(ours._footprint().of, sizes)) <= 0.4 * free
    assert any(after.sample_slots < before.sample_slots for before, after in pairwise(sizes))
    for group, alone in zip(groups, wanted, strict=True):
        assert [x.tokens for x in group] == [x.tokens for x in alone]


def test_cached_tokens_keep_the_experts_that_they_chose(family):
    ours = generator(family("qwen3_moe"))
    with ours.session(with_routes=True) as engine:
        jobs = chat_at_random(engine, 3)
    for job in jobs:
        for x, alone in zip(job.completions, ours.generate([job.request], job.sampling)[0], strict=True):
            assert x.tokens == alone.tokens and np.array_equal(np.sort(x.routes), np.sort(alone.routes))


def test_a_next_turn_computes_only_what_is_new(llama):
    ours, passes, prompt = generator(llama), [], list(range(100))
    ours.decoder.model.get_input_embeddings().register_forward_pre_hook(lambda _, x: passes.append(x[0].numel()))
    with ours.session():
        ((answer,),) = ours.generate([Request(prompt, [0], 29)], SamplingParams())
        passes.clear()
        ours.generate([Request([*prompt, *answer.tokens, 1, 2, 3], [0], 1)], SamplingParams())
    assert passes == [4]


def test_a_cancelled_job_frees_its_slots(llama):
    ours = generator(llama)
    ours.max_batch_size = 2
    with ours.session() as engine:
        long, short = (Job(Request([1, 2, 3], [0, 1, 2], count), SamplingParams()) for count in (300, 2))
        for job in (long, short):
            engine.add(job)
        engine.step()
        long.cancelled = True
        while engine.busy:
            engine.step()
    assert [len(x.tokens) for x in (*long.completions, *short.completions)] == [1, 1, 0, 2, 2, 2]


@given(st.lists(st.lists(st.integers(0, 1), max_size=7), max_size=30), st.integers(1, 9))
def test_a_page_that_is_found_holds_the_tokens_that_are_asked_for(sequences, capacity):
    table, contents = PageTable(capacity), {}
    for sequence in sequences:
        pages, known = table.insert(np.repeat(np.array(sequence, np.int64), PAGE_SIZE))
        assert len(set(pages)) == min(len(sequence), capacity)
        contents |= {page: sequence[: number + 1] for number, page in enumerate(pages) if number >= known}
        assert [contents[page] for page in pages] == [sequence[: number + 1] for number in range(len(pages))]
