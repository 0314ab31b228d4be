"""The head's side: an engine waits for the nodes that have its ranks, has them started, and watches them."""

import contextlib
import os
import socket
import threading
import time
from collections.abc import Iterable

import zmq

from tokenmill.core.config import EngineConfig, Node, Parallelism
from tokenmill.core.errors import ConfigError
from tokenmill.core.log import logger
from tokenmill.core.timeouts import NODE, seconds
from tokenmill.executor.launchers import DeadRank, RankProcesses
from tokenmill.executor.network import Meeting, endpoint, listen, network_variables, seat_at
from tokenmill.executor.nodes.line import POLL_S, Claim, Ended, Go, Line, LineLostError, Refusal, not_tokenmill
from tokenmill.executor.nodes.terms import make_offer

_MAX_LINES = 256


class Nodes:
    """A Launcher. However the engine's process ends, its lines close, and the nodes then end their ranks."""

    def __init__(self, node: Node) -> None:
        self._deadline = time.monotonic() + seconds(NODE)
        self._first_port = node.head_port
        self._host = _resolve(os.environ.get("VLLM_HOST_IP") or node.head_host, self._deadline)
        self._processes = RankProcesses()
        self._claims: dict[Line, list[int]] = {}  # the ranks of each node; none until it has agreed
        self._last_refusal = ""
        self._dead: DeadRank | None = None
        self._closed = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="tokenmill-nodes", daemon=True)

    def start(self, config: EngineConfig, socket: zmq.Socket[bytes], secret: str) -> None:
        self._meeting = Meeting(self._host, socket)
        ports = self._meeting.engine_port, self._meeting.store_port
        self._processes.spawn(seat_at(self._host, *ports, secret, config), network_variables(self._host))
        self._gather(config)
        for line in self._claims:
            line.send(Go(*ports, secret))
        self._watcher.start()

    def find_dead(self) -> DeadRank | None:
        return self._dead or self._processes.find_dead()

    def close(self) -> None:
        self._closed.set()
        if self._watcher.is_alive():
            self._watcher.join()
        for line in self._claims:
            line.close()
        self._processes.close()

    def _gather(self, config: EngineConfig) -> None:
        layout = config.parallelism
        port = self._first_port + layout.replica
        where = endpoint(self._host, port)
        with listen(self._host, port) as listener:
            listener.setblocking(False)
            logger.info("Waiting at %s for the nodes with %s.", where, _name_workers(layout, self._unclaimed(layout)))
            while missing := self._unclaimed(layout):
                if time.monotonic() > self._deadline:
                    raise ConfigError(
                        f"No node with {_name_workers(layout, missing)} came to {where} in {seconds(NODE):g} s "
                        f"({NODE}). Start `tokenmill serve --headless` there, and check that it can reach that "
                        f"address. {self._last_refusal}".strip()
                    )
                time.sleep(POLL_S)
                self._accept(listener, config)
                for line in list(self._claims):
                    self._hear_claim(line, layout)
        for line in [line for line, ranks in self._claims.items() if not ranks]:
            self._drop(line)

    def _unclaimed(self, layout: Parallelism) -> set[int]:
        return set(range(layout.num_ranks)).difference(layout.local_ranks, *self._claims.values())

    def _accept(self, listener: socket.socket, config: EngineConfig) -> None:
        with contextlib.suppress(OSError):  # nobody else is waiting
            while len(self._claims) < _MAX_LINES:
                connection, (peer, *_) = listener.accept()
                line = Line(connection, peer)
                self._claims[line] = []
                line.send(make_offer(config))

    def _hear_claim(self, line: Line, layout: Parallelism) -> None:
        """A node that does not fit costs only its own start, so that it can be put right while the head waits."""
        try:
            message = line.poll()
        except LineLostError:
            self._drop(line)
            return
        if isinstance(message, Claim):
            taken = set(message.ranks) - self._unclaimed(layout)
            if not taken:
                self._claims[line] += message.ranks
                logger.info("The node at %s has joined, with %s.", line.peer, _name_workers(layout, message.ranks))
                return
            message = Refusal(
                f"Another node has {_name_workers(layout, taken)} already. Give each node its own --node-rank, or "
                "a --data-parallel-start-rank that follows the replicas of the nodes before it."
            )
            line.send(message)
        if isinstance(message, Refusal):
            self._last_refusal = f"The node at {line.peer} could not join: {' '.join(message.reason.split()):.2000}"
            logger.error("%s", self._last_refusal)
        if message:
            self._drop(line)

    def _drop(self, line: Line) -> None:
        del self._claims[line]
        line.close()

    def _watch(self) -> None:
        while not self._closed.wait(POLL_S):
            for line, ranks in self._claims.items():
                dead = _find_dead_on(line, ranks)
                self._dead = self._dead or dead


def _find_dead_on(line: Line, ranks: list[int]) -> DeadRank | None:
    try:
        message = line.poll()
        if message is None:
            return None
        if not isinstance(message, Ended):
            raise not_tokenmill()
    except LineLostError as error:
        return DeadRank(ranks[0], f"was lost with the node at {line.peer}, which {error}", error.cause)
    return DeadRank(message.rank, f"{message.description}, on the node at {line.peer}", message.cause)


def _name_workers(layout: Parallelism, ranks: Iterable[int]) -> str:
    indices = [str(layout.worker_index(rank)) for rank in sorted(ranks)]
    return f"worker{'s' if len(indices) > 1 else ''} {', '.join(indices)}"


def _resolve(name: str, deadline: float) -> str:
    """A new pod's name takes a while to appear."""
    has_warned = False
    while True:
        try:
            found = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            problem = f"The head's address, {name!r}, cannot be resolved: {error}."
            if time.monotonic() > deadline:
                raise ConfigError(f"{problem} Check --master-addr or --data-parallel-address.") from None
            if not has_warned:
                logger.warning("%s Trying again for %g s (%s).", problem, seconds(NODE), NODE)
            has_warned = True
            time.sleep(1)
        else:
            _, _, _, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
            return str(address[0])
