"""An engine that is lost around an update never serves other weights than those that its caller believes in."""

import contextlib
import os
import signal

import pytest
import torch
from recovery.test_supervisor import restarts, start_child
from servers import wait_until
from support import greedy, random_ids, start
from training.test_updates import DEVICE, retrained

from tokenmill import InvalidRequestError, RequestFailedError

PROMPT = random_ids(70, seed=0)


def answer(llm):
    [output] = llm.generate(PROMPT, greedy(8, logprobs=0), use_tqdm=False)[0].outputs
    return output.token_ids, pytest.approx(output.cumulative_logprob, abs=1e-4)


@pytest.fixture(scope="module")
def new(tiny, tmp_path_factory):
    """The new weights as tensors and as a folder, and what an engine that starts with them answers."""
    model, folder = retrained(tiny.model), tmp_path_factory.mktemp("new")
    model.save_pretrained(folder)
    return model.to(DEVICE).state_dict(), folder, answer(start(folder))


@pytest.fixture
def child(tiny):
    llm, engine = start_child(tiny.folder, worker_extension_cls="training.extension.Trainer")
    answer(llm)  # so that the cache is warm

    def kill():
        process = engine()
        os.kill(process.pid, signal.SIGKILL)
        wait_until(lambda: not process.is_running())

    yield llm, kill
    llm.llm_engine.shutdown()


def test_killed_before_and_after_an_update_from_a_folder(child, new):
    (llm, kill), (_, folder, expected) = child, new
    kill()
    llm.load_weights(folder, "1")
    assert answer(llm) == expected
    kill()
    assert answer(llm) == expected
    assert llm.generate(PROMPT, greedy(2))[0].outputs[0].weight_versions[0].version == "1"
    assert restarts(llm) == {"killed": 2}

    (folder / "model.safetensors").touch()  # it may be another checkpoint now
    kill()
    with pytest.raises(RequestFailedError, match="The engine lacks"):
        answer(llm)


def test_killed_during_and_after_an_update_from_memory(child, new):
    (llm, kill), (tensors, _, expected) = child, new

    def dying():
        yield from tensors.items()
        kill()

    with pytest.raises((RequestFailedError, InvalidRequestError), match="lost"):
        llm.load_weights(dying(), "1")
    with pytest.raises(RequestFailedError, match=r"The engine (lacks|is in the middle)"):
        answer(llm)
    assert llm.get_weight_version() == "default"
    llm.load_weights(tensors, "1")
    assert answer(llm) == expected

    kill()
    with pytest.raises(RequestFailedError, match=f"The engine lacks {len(tensors)} tensors"):
        answer(llm)
    llm.load_weights(tensors)
    assert answer(llm) == expected


@pytest.mark.slow
def test_killed_asleep_and_inside_a_trainers_method(child, new):
    (llm, kill), (tensors, folder, expected) = child, new
    banned = expected[0][0]
    llm.collective_rpc("ban", args=[banned])
    llm.sleep(level=2)
    kill()
    assert llm.is_sleeping()
    llm.wake_up(["weights"])
    assert llm.collective_rpc("load_from", kwargs={"folder": str(folder)}) == [len(tensors)]
    llm.wake_up()
    with_ban = answer(llm)
    assert banned not in with_ban[0]

    with contextlib.suppress(RequestFailedError):
        llm.collective_rpc("die")
    with pytest.raises(RequestFailedError, match="The engine lacks"):
        answer(llm)
    llm.load_weights({name: each.to(torch.float64) for name, each in tensors.items()})
    assert answer(llm) == with_ban
