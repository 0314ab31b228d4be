"""A conversation returns to the decode server that has its prefix. Servers that tie take turns, so a miss shows."""

import json
import random
import uuid

import pytest
from proxy.test_proxy import Mock, proxying, wait_for_checks
from servers import wait_until

from tokenmill.proxy.prefixes import Prefixes, Prompt

TOOLS = [{"name": f"tool{index}", "description": "Does a thing. " * 20, "parameters": {}} for index in range(8)]


def turns(texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


def chat(system, texts):
    messages = [{"role": "system", "content": system}, *turns(texts)]
    return "/v1/chat/completions", {"messages": messages, "tools": TOOLS if system else []}


def completions(system, texts):
    return "/v1/completions", {"prompt": system + "".join(texts)}


def completions_of_ids(system, texts):
    return "/v1/completions", {"prompt": list((system[:9000] + "".join(texts)).encode())}


def tokens(system, texts):
    return "/inference/v1/generate", {"token_ids": list((system[:9000] + "".join(texts)).encode())}


def responses(system, texts):
    """A first turn is often a plain string."""
    items = texts[0] if len(texts) == 1 else [turn | {"type": "message"} for turn in turns(texts)]
    return "/v1/responses", {"instructions": system, "input": items, "tools": TOOLS if system else [], "store": False}


def messages(system, texts):
    """As Claude Code sends them: a header that changes, and a cache mark that moves to the last message."""
    *earlier, last = turns(texts)
    last["content"] = [{"type": "text", "text": last["content"], "cache_control": {"type": "ephemeral"}}]
    header = f"x-anthropic-billing-header: cch={uuid.uuid4().hex};"
    blocks = [{"type": "text", "text": text} for text in (header, system)]
    return "/v1/messages", {"system": blocks, "messages": [*earlier, last], "tools": TOOLS if system else []}


def reordered(value):
    if isinstance(value, dict):
        return {name: reordered(value[name]) for name in reversed(value)}
    return [reordered(each) for each in value] if isinstance(value, list) else value


def send(proxy, path, body, is_respelt=False):
    data = json.dumps(reordered(body), indent=1, ensure_ascii=False) if is_respelt else json.dumps(body)
    return proxy.json(path, data.encode())["choices"][0]["text"]


def send_past(proxy, mock, path, body):
    """Send a request while one of the servers is full."""
    mock.script = 429
    url = send(proxy, path, body)
    mock.script = "ok"
    return url


@pytest.fixture(scope="module")
def proxy():
    with Mock() as first, Mock() as second, proxying("--decode", first.url, second.url) as running:
        running.decode = [first, second]
        yield running


@pytest.mark.parametrize("system_bytes", [0, 3000, 400_000])
@pytest.mark.parametrize("protocol", [chat, completions, completions_of_ids, tokens, responses, messages])
def test_growing_conversations_stay_and_new_ones_spread(proxy, protocol, system_bytes):
    system = uuid.uuid4().hex * (system_bytes // 32)
    for mock in proxy.decode:  # both come to hold what the conversations share
        send_past(proxy, mock, *protocol(system, [uuid.uuid4().hex]))
    homes = []
    for _ in range(4):
        texts = [f"{uuid.uuid4().hex[:8]}, é?"]
        homes.append(send(proxy, *protocol(system, texts)))
        for turn in range(4):
            texts += ["An answer. " * (turn * 20 + 1), "And then?"]
            assert send(proxy, *protocol(system, texts), is_respelt=turn % 2 == 0) == homes[-1]
    assert set(homes) == {mock.url for mock in proxy.decode}


def test_a_server_that_refused_a_turn_does_not_count_as_holding_it(proxy):
    texts = [uuid.uuid4().hex * 20]
    url = send(proxy, *chat("", texts))
    [home] = [mock for mock in proxy.decode if mock.url == url]
    texts += ["An answer. " * 100, "And then?"]
    other = send_past(proxy, home, *chat("", texts))
    for ending in range(3):  # branches, which share less than the whole of the last turn
        assert send(proxy, *chat("", [*texts[:-1], f"Or {ending}?"])) == other != url


def test_a_server_that_restarted_holds_nothing():
    texts = ["A question. " * 50, "An answer. " * 50, "And then? " * 50, "More. " * 50, "And?"]
    with Mock() as stays, Mock() as leaves:
        leaves.headers = {"Connection": "close"}  # or its handlers would outlive it
        with proxying("--decode", stays.url, leaves.url) as proxy:
            assert send(proxy, *chat("", texts[:1])) == stays.url
            assert send_past(proxy, stays, *chat("", texts[:3])) == leaves.url
            leaves.__exit__()
            wait_until(lambda: f"{leaves.url} is down" in proxy.log.read_text())
            for _ in range(3):  # the check that was under way may have been cut off. Later ones are refused
                wait_for_checks(stays)
            with Mock(leaves.server_port) as restarted:
                wait_for_checks(restarted)
                assert send(proxy, *chat("", texts)) == stays.url


def test_prompts_of_any_length_are_found_again_in_a_bounded_memory():
    rng = random.Random(0)
    prefixes = Prefixes(max_marks=2000)
    idle = dict.fromkeys(range(3), 0)
    shared = rng.randbytes(5000)
    for server in idle:
        prefixes.note(Prompt("model", shared), server)
    for length in [*range(8, 600), *(rng.randrange(600, 50_000) for _ in range(200))]:
        text = shared + rng.randbytes(length)
        home = rng.choice(list(idle))
        prefixes.note(Prompt("model", text), home)
        longer = Prompt("model", text + rng.randbytes(rng.choice([1, 100, 5000])))
        assert prefixes.choose(longer, idle) == home
        assert prefixes.choose(longer, idle | {home: 2}) == home
        assert prefixes.choose(longer, idle | {home: 3}) != home
    assert len(prefixes._holders) <= 2000
