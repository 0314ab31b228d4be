import pytest
from actor import RECITER, serving_actor


@pytest.fixture(scope="session")
def actor_folder(tmp_path_factory):
    return RECITER.save(tmp_path_factory.mktemp("actor"))


@pytest.fixture(scope="session")
def actor(actor_folder):
    with serving_actor(actor_folder) as running:
        yield running
        assert "unexpected error" not in running.log.read_text()


@pytest.fixture(scope="session")
def forgetful(actor_folder):
    with serving_actor(actor_folder, "--responses-store-bytes", "32K", "--enable-prompt-tokens-details") as running:
        yield running
