"""A producer and a consumer meet a mock peer that talks nonsense. The tokens stay right, and transfers go on."""

import contextlib
import socket
import threading
import time
from collections import Counter

import msgspec
import numpy as np
import pytest
from fuzzing import cases, damage_bytes, damage_value, showing
from parallel.test_peers import start_peer
from servers import free_port
from support import greedy, metric, random_ids, reference_greedy

from tokenmill.engine.peers import consumer as consumers

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")

PROMPT = random_ids(40, 0)
ODD = [None, True, 0, 1, 2, 3, -1, 1.5, 2**31, 2**64 - 1, "", "a", b"", b"a" * 32, [], [b""] * 5000, {}, {1: 2}, [[]]]
FRAGMENTS = [
    b"\xc1",
    b"\x91" * 5000,
    b"\xdd\xff\xff\xff\xff",
    b"\xdf\xff\xff\xff\xff",
    b"\xc6\xff\xff\xff\xff",
    b"\xd4",
]


def framed(message):
    return len(message).to_bytes(4) + message


def garble(rng, message):
    changed = msgspec.msgpack.encode(damage_value(rng, msgspec.msgpack.decode(message), ODD))
    forms = [framed(changed), framed(damage_bytes(rng, message, FRAGMENTS)), damage_bytes(rng, framed(message))]
    return rng.choice([*forms, forms[0], rng.choice([b"", b"GET / HTTP/1.1\r\n\r\n", rng.randbytes(40)])])


def exchange(port, data):
    """Send everything, and return the first message and the bytes after it."""
    with socket.create_connection(("127.0.0.1", port), 60) as connection, connection.makefile("rb") as replies:
        with contextlib.suppress(ConnectionError):  # it may hang up on what it has not read
            connection.sendall(data)
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_WR)
            return replies.read(int.from_bytes(replies.read(4))), replies.read()
        return b"", b""


class MockProducer:
    """Lets `answer` reply to the first message of each connection."""

    def __init__(self, listener):
        self.answer, self.ask, self.port = None, None, listener.getsockname()[1]
        threading.Thread(target=self._accept, args=(listener,), daemon=True).start()

    def _accept(self, listener):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=(listener.accept()[0], self.answer), daemon=True).start()

    def _serve(self, connection, answer):
        with contextlib.suppress(OSError), connection, connection.makefile("rb") as asks:
            self.ask = asks.read(int.from_bytes(asks.read(4)))
            answer(connection)


@pytest.fixture(scope="module")
def port(tiny):
    """That of a real producer which holds the prompt."""
    producer = start_peer(tiny.folder, "kv_producer", port := free_port())
    producer.generate(PROMPT, greedy(1), use_tqdm=False)
    yield port
    producer.frontend.shut_down()


@pytest.fixture
def mock(monkeypatch):
    monkeypatch.setattr(consumers, "_REST_S", 0)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield MockProducer(listener)


@pytest.fixture
def fetch(tiny, mock, port):
    """Return how many tokens a real consumer takes from the mock, which by default passes the truth on."""
    consumer = start_peer(tiny.folder, "kv_consumer", mock.port, {"timeout": 1})
    expected = reference_greedy(tiny.model, PROMPT, 2)

    def truth(connection):
        offer, blocks = exchange(port, framed(mock.ask))
        connection.sendall(framed(offer) + blocks)

    def run(answer=truth):
        mock.answer = answer
        consumer.reset_prefix_cache()
        [result] = consumer.generate(PROMPT, greedy(2), use_tqdm=False)
        assert result.outputs[0].token_ids == expected and metric(consumer, "kv_cache_usage_perc") == 0
        return result.num_cached_tokens

    assert any(run() == 32 for _ in range(20))  # a busy machine may miss the timeout
    yield run
    assert any(run() == 32 for _ in range(20))
    consumer.frontend.shut_down()


def test_a_producer_answers_nonsense_with_true_blocks_or_none(tiny, port, mock, fetch):
    blocks, sizes = exchange(port, framed(mock.ask))[1], Counter()
    num_stretches = tiny.model.config.num_key_value_heads * tiny.model.config.num_hidden_layers

    def blocks_in(parcel):
        """Its blocks lie side by side for each head and layer."""
        parts = np.frombuffer(parcel, np.uint8).reshape(num_stretches, -1, len(blocks) // 2 // num_stretches)
        return {block.tobytes() for block in parts.swapaxes(0, 1)}

    for rng in cases(300):  # more than it has connections, so that it must give each back
        with showing(ask := garble(rng, mock.ask)):
            sent = exchange(port, ask)[1]
            assert blocks_in(sent) <= blocks_in(blocks)
            sizes[len(sent)] += 1
    assert sizes[0] and sizes[len(blocks)]


def test_a_consumer_takes_only_true_blocks(port, mock, fetch):
    (offer, blocks), counts = exchange(port, framed(mock.ask)), Counter()
    for rng in cases(100):
        reply = garble(rng, offer) + blocks if rng.random() < 0.8 else framed(offer) + damage_bytes(rng, blocks)
        with showing(reply):
            counts[fetch(lambda connection, reply=reply: connection.sendall(reply))] += 1
    assert counts[0] and counts[32]


def test_a_producer_that_trickles_does_not_keep_the_consumers_stream(fetch):
    was_dropped = threading.Event()

    def trickle(connection):
        with contextlib.suppress(OSError):
            connection.sendall((1 << 20).to_bytes(4))
            while True:
                connection.sendall(b"\0")
                time.sleep(0.05)
        was_dropped.set()

    assert fetch(trickle) == 0
    assert was_dropped.wait(30)
