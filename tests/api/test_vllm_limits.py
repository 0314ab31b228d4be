"""Requests that vLLM refuses or dies of. Each works, or is refused by name, while another request goes on.

Those that have tests elsewhere, such as drafts with every option or beams over embeddings, are not repeated.
"""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from servers import free_port, serving
from support import (
    HIDDEN_SIZE,
    IDLE_GPU,
    SMOL,
    embed,
    greedy,
    random_ids,
    reference_greedy,
    reference_logits,
    save_lora,
    save_tiny,
    start,
    tokens_of,
)
from transformers import AutoTokenizer

from tokenmill import EngineArgs, InvalidRequestError, LoRARequest
from tokenmill.settings.translate import translate
from tokenmill.worker.memory import GIB, MemoryBudget

PROMPT, OTHER = random_ids(40, 0), random_ids(9, 1)
GREEDY = {"temperature": 0, "max_tokens": 6, "ignore_eos": True, "return_token_ids": True}
QUESTION = [{"role": "user", "content": "ab"}]


def peer(role, port):
    return {"kv_connector": "TcpConnector", "kv_role": role, "kv_port": port}


@pytest.fixture(scope="module")
def port():
    return free_port()


@pytest.fixture(scope="module")
def llm(tiny, port):
    """It drafts, takes adapters and is a producer, so that one engine serves for all."""
    drafts = {"method": "ngram", "adaptive": False}
    return start(tiny.folder, speculative_config=drafts, enable_lora=True, kv_transfer_config=peer("kv_producer", port))


@pytest.fixture
def busy_llm(tiny, llm):
    """Another request is under way. With a logits processor, it cannot run ahead while nobody reads outputs."""
    engine = llm.llm_engine
    engine.add_request("other", OTHER, greedy(30, logits_processors=[lambda _, logits: logits]))
    while not (outputs := engine.step()):
        pass
    assert not outputs[-1].finished
    yield llm
    while engine.has_unfinished_requests():
        outputs += engine.step()
    assert tokens_of(outputs[-1:]) == [reference_greedy(tiny.model, OTHER, 30)]


def test_embeddings_have_prompt_logprobs(tiny, busy_llm):
    [result] = busy_llm.generate({"prompt_embeds": embed(tiny.model, PROMPT)}, greedy(1, prompt_logprobs=2))
    expected = reference_logits(tiny.model, PROMPT)[:-1].log_softmax(1).topk(2)
    assert [list(place) for place in result.prompt_logprobs[1:]] == expected.indices.tolist()
    got = [[each.logprob for each in place.values()] for place in result.prompt_logprobs[1:]]
    torch.testing.assert_close(torch.tensor(got), expected.values, atol=1e-3, rtol=0)


def test_embeddings_of_another_width_are_refused(busy_llm):
    with pytest.raises(InvalidRequestError, match=rf"\[num_tokens, {HIDDEN_SIZE}\]"):
        busy_llm.generate({"prompt_embeds": torch.ones(5, HIDDEN_SIZE + 1)})


def test_a_thinking_budget_needs_a_reasoning_parser(busy_llm):
    with pytest.raises(InvalidRequestError, match="thinking_token_budget needs the markers"):
        busy_llm.generate(PROMPT, greedy(5, thinking_token_budget=3))


@pytest.mark.parametrize("max_tokens", [None, 100])
def test_min_tokens_beyond_the_context_is_refused(busy_llm, max_tokens):
    prompt = random_ids(250, 2)
    with pytest.raises(InvalidRequestError, match="min_tokens must be at most the 6 tokens left in the context"):
        busy_llm.generate(prompt, greedy(max_tokens, min_tokens=7))
    assert busy_llm.generate(prompt, greedy(max_tokens, min_tokens=6))[0].outputs[0].finish_reason == "length"


def test_a_producer_that_is_asked_to_fetch_answers_by_itself(tiny, busy_llm):
    asked = greedy(6, extra_args={"kv_transfer_params": {"do_remote_prefill": True}})
    assert tokens_of(busy_llm.generate(PROMPT, asked)) == [reference_greedy(tiny.model, PROMPT, 6)]


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"use_dora": True}, "use_dora"), ({"modules_to_save": ["lm_head"]}, "modules_to_save|replaces .*lm_head")],
)
def test_adapters_that_are_more_than_lora_are_refused(tiny, busy_llm, tmp_path, settings, message):
    save_lora(tmp_path, tiny.model, target_modules=["o_proj"], **settings)
    with pytest.raises(InvalidRequestError, match=message):
        busy_llm.generate(PROMPT, lora_request=LoRARequest("mine", 1, tmp_path))


def test_a_gpu_with_less_free_than_its_share_gives_what_it_has(monkeypatch, caplog):
    for name, answer in {"mem_get_info": (10 * GIB, 80 * GIB), **IDLE_GPU}.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    budget = MemoryBudget(torch.device("cuda"), translate(EngineArgs(".", gpu_memory_utilization=0.92)).engine)
    budget.check_weights(4 * GIB)
    assert 8 * GIB < budget.cache_bytes() < 10 * GIB and "The cache takes what is free" in caplog.text


@pytest.fixture(scope="module")
def served(tmp_path_factory, port):
    """A consumer, started with flags and a launcher that vLLM has removed, and without a tool parser."""
    folder = tmp_path_factory.mktemp("lettered")
    model = save_tiny(folder, "llama").model
    AutoTokenizer.from_pretrained(SMOL).train_new_from_iterator(["ab ba 12 {}"], 300).save_pretrained(folder)
    flags = ["--swap-space", "1", "--speculative-model", "[ngram]", "--num-speculative-tokens", "2", "--enforce-eager"]
    flags += ["--enable-reasoning", "--reasoning-parser", "deepseek_r1"]
    flags += ["--kv-transfer-config", json.dumps(peer("kv_consumer", port))]
    with serving("--model", folder, *flags, launcher=["tokenmill.entrypoints.api_server"]) as server:
        yield SimpleNamespace(server=server, model=model, expected=reference_greedy(model, OTHER, 6))


@pytest.fixture
def busy_server(served):
    """Another client asks again and again, from before the test until after it."""
    is_over = threading.Event()

    def ask():
        reply = served.server.json("/v1/completions", GREEDY | {"prompt": OTHER})
        assert reply["choices"][0]["token_ids"] == served.expected

    def keep_asking():
        while not is_over.is_set():
            ask()
        ask()

    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(keep_asking)
        yield served.server
        is_over.set()
        other.result()


def test_embeddings_with_echo_and_prompt_logprobs(served, busy_server):
    body = GREEDY | {"prompt_embeds": embed(served.model, PROMPT).tolist()}
    [plain] = busy_server.json("/v1/completions", body)["choices"]
    [echoed] = busy_server.json("/v1/completions", body | {"echo": True, "prompt_logprobs": 1})["choices"]
    assert echoed["text"] == plain["text"]  # embeddings have no text to repeat
    likeliest = reference_logits(served.model, PROMPT)[:-1].argmax(1).tolist()
    assert [list(place) for place in echoed["prompt_logprobs"][1:]] == [[str(token)] for token in likeliest]


def test_a_stream_has_prompt_logprobs(busy_server):
    body = GREEDY | {"prompt": PROMPT, "prompt_logprobs": 2}
    [whole] = busy_server.json("/v1/completions", body)["choices"]
    chunks = [event["choices"][0] for event in busy_server.events("/v1/completions", body)]
    [streamed] = [chunk["prompt_logprobs"] for chunk in chunks if chunk.get("prompt_logprobs")]
    assert len(streamed) == len(PROMPT)
    assert [list(place) for place in streamed[1:]] == [list(place) for place in whole["prompt_logprobs"][1:]]


def test_a_consumer_that_is_asked_to_hand_off_answers_by_itself(served, busy_server):
    body = GREEDY | {"prompt": PROMPT, "kv_transfer_params": {"do_remote_decode": True}}
    reply = busy_server.json("/v1/completions", body)
    assert reply["choices"][0]["token_ids"] == reference_greedy(served.model, PROMPT, 6)
    assert not reply.get("kv_transfer_params")


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("/v1/completions", {"prompt": "a", "suffix": "b"}, "suffix is not supported"),
        ("/v1/completions", {"prompt": "a", "thinking_token_budget": -2}, "thinking_token_budget must be"),
        ("/v1/chat/completions", {"messages": QUESTION, "chat_template": "a"}, "--trust-request-chat-template"),
    ],
)
def test_fields_that_are_refused(busy_server, path, body, message):
    assert message in busy_server.json(path, body, status=400)["error"]["message"]
