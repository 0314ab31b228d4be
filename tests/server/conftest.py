import pytest
from servers import serving
from support import SMOL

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
