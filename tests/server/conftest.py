import pytest
from servers import serving
from support import SMOL, save_tiny

KEY = "open-sesame"


@pytest.fixture(scope="session")
def server():
    flags = ["--served-model-name", "smol", "alias", "--max_model_len=512", "--api-key", KEY, "--async-scheduling"]
    with serving(SMOL, *flags, "--enable-request-id-headers", key=KEY) as running:
        yield running


@pytest.fixture(scope="session")
def client(server):
    import openai

    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0) as made:
        yield made


@pytest.fixture(scope="session")
def wordy(tmp_path_factory, smol_tokenizer):
    """Random weights under a real tokenizer: quick, for tests that need many requests."""
    folder = tmp_path_factory.mktemp("wordy")
    save_tiny(folder, "llama", vocab_size=len(smol_tokenizer), max_position_embeddings=200_000)
    smol_tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def quick_server(wordy):
    flags = ["--max-body-bytes", "12M", "--max-n", "8", "--max-prompts-per-request", "16", "--max-num-seqs", "64"]
    flags += ["--reasoning-parser", "deepseek_r1", "--tool-call-parser", "hermes", "--enable-log-requests"]
    flags += ["--override-generation-config.max_new_tokens", "8", "--max-log-len", "40", "--async-scheduling"]
    with serving("--model", wordy, *flags, launcher=["tokenmill.entrypoints.openai.api_server"]) as running:
        yield running
