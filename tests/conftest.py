import gc
import os
from collections import defaultdict
from functools import cache, partial

# Before transformers is imported: the tests reach no host. `make test` downloads the real models beforehand.
os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
os.environ |= {"TRANSFORMERS_VERBOSITY": "error", "OMP_NUM_THREADS": "1"}

import huggingface_hub
import hypothesis
import pytest
import torch

import harness
import rl_tasks
import tiny
from ranks import Ranks
from skylift.cli.main import run

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    about = "Where a test's own process trains. auto takes a GPU if there is one. Default: cpu."
    parser.addoption("--device", choices=["cpu", "cuda", "auto"], default="cpu", help=about)
    about = "Of each slow test with six or more cases, run every third. Any three numbers in a row cover them all."
    parser.addoption("--third", type=int, metavar="N", help=about)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if (third := config.getoption("third")) is None:
        return
    cases = defaultdict(list)
    for item in items:
        if item.get_closest_marker("slow"):
            cases[item.path, item.originalname].append(item)
    left_out = {x for own in cases.values() if len(own) >= 6 for n, x in enumerate(own) if (n - third) % 3}
    config.hook.pytest_deselected(items=[item for item in items if item in left_out])
    items[:] = [item for item in items if item not in left_out]


def pytest_configure(config):
    """The processes that tests start always use the CPU, since a layout may need eight devices."""
    if config.getoption("device") != "cpu" and torch.cuda.is_available():
        torch.cuda.init()  # From now on this process has its GPU, whatever the environment says.
        os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
        harness.DEVICE = "cuda"
    elif config.getoption("device") == "cuda":
        raise pytest.UsageError("--device cuda: torch finds no GPU here.")
    if harness.DEVICE != "cpu" and config.getoption("numprocesses", None):
        raise pytest.UsageError("The tests on a GPU run in one process. Leave out -n.")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_collection_finish():
    gc.freeze()  # Or each full collection walks all that has been imported.
    gc.set_threshold(20_000)  # as in the command


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """On a torch without pipelines, a test that asks for one is skipped when Skylift refuses it."""
    try:
        return (yield)
    except Exception as error:
        if not harness.HAS_PIPELINES and "pipelines need torch 2.9" in str(error):
            pytest.skip("pipelines need torch 2.9")
        raise


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["SKYLIFT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def saved_once(tmp_path_factory):
    """`saved_once(save, name)` is the folder that `save(folder, name)` fills, once."""
    return cache(lambda save, name: save(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="session")
def family(saved_once):
    """The folder of a tiny random model of the named family."""
    return partial(saved_once, tiny.save)


@pytest.fixture(scope="session")
def llama(family):
    return family("llama")


@pytest.fixture(scope="session")
def smollm():
    try:
        return huggingface_hub.snapshot_download(
            "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.txt", "model.safetensors"]
        )
    except OSError:
        pytest.skip("SmolLM2 has not been downloaded: run `make models`")


@pytest.fixture(scope="session")
def shared():
    if not tiny.SHARED.is_dir():
        pytest.skip("no ../shared/data")
    return tiny.SHARED


@pytest.fixture
def chats(tmp_path):
    return tiny.write_rows(tmp_path / "chats.jsonl", tiny.chat_rows(24))


@pytest.fixture
def prompts(tmp_path):
    return rl_tasks.write_prompts(tmp_path / "prompts.jsonl")


@pytest.fixture
def cli(capsys):
    """Run a command in this process: (status, standard output, standard error)."""

    def call(*arguments):
        capsys.readouterr()
        status = run([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return call


@pytest.fixture(scope="session")
def ranks(tmp_path_factory):
    pool = Ranks(tmp_path_factory.mktemp("meetings"))
    yield pool
    pool.close()
