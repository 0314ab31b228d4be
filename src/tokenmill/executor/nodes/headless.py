"""A headless node: it starts, watches and ends its ranks for the head's engines, and needs no torch itself."""

import contextlib
import queue
import socket
import threading
import time

from msgspec.structs import replace

from tokenmill.core.config import EngineConfig
from tokenmill.core.errors import ConfigError, EngineDeadError
from tokenmill.core.log import logger
from tokenmill.core.timeouts import BEAT_S, NODE, SILENCE, seconds
from tokenmill.executor.launchers import RankProcesses
from tokenmill.executor.network import endpoint, network_variables, seat_at
from tokenmill.executor.nodes.line import (
    POLL_S,
    Claim,
    Ended,
    Go,
    Line,
    LineLostError,
    Message,
    Offer,
    Refusal,
    not_tokenmill,
)
from tokenmill.executor.nodes.terms import agree

_CONNECT_S = 5


class HeadlessNode:
    """A thread serves each replica that has ranks here, so that one restarts without the others."""

    def __init__(self, config: EngineConfig) -> None:
        seconds(SILENCE)  # a bad value is refused now, and not once the head answers
        self._is_draining = threading.Event()
        self._is_closed = threading.Event()
        self._outcomes: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()
        self._threads = []
        for replica in range(config.parallelism.data):
            layout = replace(config.parallelism, replica=replica)
            if layout.local_ranks:
                agent = _Agent(replace(config, parallelism=layout), self._is_draining, self._is_closed)
                self._threads.append(threading.Thread(target=self._run, args=(agent,), daemon=True))

    def serve(self) -> None:
        """Return after `drain`. Raise an error if the head does not fit, or stays away."""
        for thread in self._threads:
            thread.start()
        try:
            for _ in self._threads:
                if error := self._outcomes.get():
                    raise error
        finally:
            self._is_closed.set()
            for thread in self._threads:
                thread.join()

    def drain(self, timeout_s: float) -> None:
        """Keep the ranks until the head has finished its open requests, but start no more."""
        self._is_draining.set()
        timer = threading.Timer(timeout_s, self._is_closed.set)
        timer.daemon = True
        timer.start()

    def _run(self, agent: "_Agent") -> None:
        try:
            agent.serve()
        except Exception as error:
            self._outcomes.put(error)
        else:
            self._outcomes.put(None)


class _Agent:
    """Serves one engine of the head, and each engine that replaces it."""

    def __init__(self, config: EngineConfig, is_draining: threading.Event, is_closed: threading.Event) -> None:
        layout = config.parallelism
        assert layout.node
        self._config = config
        self._address = (layout.node.head_host, layout.node.head_port + layout.replica)
        self._where = endpoint(*self._address)
        self._patience_s = seconds(NODE)
        self._is_draining = is_draining
        self._is_closed = is_closed

    def serve(self) -> None:
        while not self._is_leaving():
            logger.info("Waiting for the head at %s, for up to %g s.", self._where, self._patience_s)
            found = self._find_head()
            if found is None:
                return
            line, offer = found
            with contextlib.closing(line):
                try:
                    self._serve_engine(line, offer)
                except LineLostError as error:
                    logger.warning("The head at %s %s, so this node has ended its ranks.", self._where, error)

    def _is_leaving(self) -> bool:
        return self._is_draining.is_set() or self._is_closed.is_set()

    def _find_head(self) -> tuple[Line, Offer] | None:
        deadline = time.monotonic() + self._patience_s
        while not self._is_leaving():
            try:
                return self._connect(deadline)
            except (OSError, LineLostError) as error:
                if time.monotonic() > deadline:
                    reason = f"it {error}" if isinstance(error, LineLostError) else error
                    raise EngineDeadError(
                        f"No head asked for this node at {self._where} in {self._patience_s:g} s ({NODE}): {reason}. "
                        "Start the head, and check that both commands have the same address, port and sizes."
                    ) from None
            self._is_closed.wait(BEAT_S)
        return None

    def _connect(self, deadline: float) -> tuple[Line, Offer] | None:
        with contextlib.ExitStack() as cleanup:
            connection = cleanup.enter_context(socket.create_connection(self._address, _CONNECT_S))
            line = Line(connection, connection.getpeername()[0])
            offer = self._await(line, deadline)
            if offer is None:
                return None
            if not isinstance(offer, Offer):
                raise not_tokenmill()
            cleanup.pop_all()
        return line, offer

    def _await(self, line: Line, deadline: float | None = None) -> Message | None:
        while not self._is_closed.wait(POLL_S) and not self._is_leaving():
            if message := line.poll():
                return message
            if deadline and time.monotonic() > deadline:
                raise LineLostError("took the connection, but said nothing", "frozen")
        return None

    def _serve_engine(self, line: Line, offer: Offer) -> None:
        try:
            config = agree(self._config, offer)
        except ConfigError as error:
            line.send(Refusal(str(error)))
            raise ConfigError(f"This node cannot join the head at {self._where}: {error}") from None
        line.send(Claim(config.parallelism.local_ranks))
        answer = self._await(line)  # the head limits its wait for the other nodes
        if isinstance(answer, Refusal):
            raise ConfigError(f"This node cannot join the head at {self._where}: {answer.reason:.2000}")
        if isinstance(answer, Go):
            self._run_ranks(line, config, answer)
        elif answer:
            raise not_tokenmill()

    def _run_ranks(self, line: Line, config: EngineConfig, go: Go) -> None:
        seat = seat_at(line.peer, go.engine_port, go.store_port, go.secret, config)
        with contextlib.closing(RankProcesses()) as processes:
            processes.spawn(seat, network_variables(line.own_host))
            logger.info("Joined the head at %s, as ranks %s.", self._where, config.parallelism.local_ranks)
            dead = None
            while not self._is_closed.wait(POLL_S):
                if line.poll():
                    raise not_tokenmill()
                if not dead and (dead := processes.find_dead()):  # the head answers by closing the line
                    logger.error("Rank %d %s.", dead.rank, dead.description)
                    line.send(Ended(*dead))
