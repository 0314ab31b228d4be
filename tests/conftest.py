import ctypes
import gc
import importlib.util
import os
import signal

import pytest
import torch

# The tests start some 200 Python processes. Without a cache of bytecode, each would compile all that it imports.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# Servers under test share the cores with this process, and threads that spin while they wait would starve them.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
if "PYTEST_XDIST_WORKER" in os.environ:  # the other workers have the other cores
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported
    if importlib.util.find_spec("triton"):
        import quick_interpreter

        quick_interpreter.install()

import hypothesis
import support
from servers import serving
from transformers import AutoModelForCausalLM, AutoTokenizer

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts background jobs with it ignored
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """Files with slow tests go first, so that no worker is left with one of them while the others have finished."""
    slow_files = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: item.path not in slow_files)


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks through all that the imports have made


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    if item.get_closest_marker("slow") and "TOKENMILL_TEST_EVERYTHING" not in os.environ:
        pytest.skip("is slow; set TOKENMILL_TEST_EVERYTHING=1")


@pytest.fixture(autouse=True)
def _no_fault_is_hidden(request, caplog):
    """The engine recomputes after a failed step, and replaces a failed kernel. Right results would hide either."""
    yield
    records = caplog.get_records("setup") + caplog.get_records("call")
    if not request.node.get_closest_marker("fails_steps"):
        assert [each.exc_text for each in records if each.message.startswith("A step with")] == []
    if not request.node.get_closest_marker("fails_kernels"):
        assert [each.message for each in records if each.message.startswith("The kernel ")] == []


@pytest.fixture(autouse=True, scope="module")
def _memory_goes_back():
    """glibc would keep what each engine's thread has freed, and a worker would grow by gigabytes."""
    gc.collect()
    gc.freeze()  # every engine collects as it stops, and need not walk through what earlier files have imported
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A seeded two-layer Llama without a tokenizer."""
    return support.save_tiny(tmp_path_factory.mktemp("tiny"), "llama")


@pytest.fixture(scope="session")
def tiny_llm(tiny):
    return support.start(tiny.folder, max_num_batched_tokens=48, max_num_seqs=24)


@pytest.fixture(scope="session")
def smol():
    """transformers' own SmolLM2, in float32."""
    return AutoModelForCausalLM.from_pretrained(support.SMOL, dtype=torch.float32).eval()


@pytest.fixture(scope="session")
def smol_tokenizer():
    return AutoTokenizer.from_pretrained(support.SMOL)


@pytest.fixture(scope="session")
def smol_llm():
    return support.start(support.SMOL, skip_tokenizer_init=False, max_model_len=512)


@pytest.fixture(scope="session")
def wordy(tmp_path_factory, smol_tokenizer):
    """Random weights under a real tokenizer: quick, for tests that need many requests."""
    folder = tmp_path_factory.mktemp("wordy")
    support.save_tiny(folder, "llama", vocab_size=len(smol_tokenizer), max_position_embeddings=200_000)
    smol_tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def quick_server(wordy):
    flags = ["--max-body-bytes", "12M", "--max-n", "8", "--max-prompts-per-request", "16", "--max-num-seqs", "64"]
    flags += ["--reasoning-parser", "deepseek_r1", "--tool-call-parser", "hermes", "--enable-log-requests"]
    flags += ["--override-generation-config.max_new_tokens", "8", "--max-log-len", "40", "--async-scheduling"]
    flags += ["--enable-scale-out"]
    with serving("--model", wordy, *flags, launcher=["tokenmill.entrypoints.openai.api_server"]) as running:
        yield running


@pytest.fixture
def poisoned_blocks(monkeypatch):
    """In an engine of this process, a block or a row's state holds NaN whenever it is lent anew."""
    from tokenmill.worker.cache.storage import Storage

    start_rows = Storage.start_rows

    def poison_and_start(storage, step):
        blocks = [block for *_, block in step.new_blocks]
        for start in step.new_rows:
            blocks += [block for table in start.blocks for block in table[start.num_computed // storage._block_size :]]
        model = storage.caches[0]
        model.arena.cells()[:, blocks] = 255  # NaN, in every type of float
        for start in step.new_rows if model.states else ():
            model.states._records[start.row] = 255
            model.states._recent[start.row] = model.states._pending[start.row] = float("nan")
        start_rows(storage, step)

    monkeypatch.setattr(Storage, "start_rows", poison_and_start)
