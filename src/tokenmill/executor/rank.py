"""One worker of several, wherever it was started: python -m tokenmill.executor.rank FOLDER RANK PARENT_PID."""

import logging
import queue
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import msgspec
import zmq
from msgspec import Struct

from tokenmill.core.calls import Call, Outcome
from tokenmill.core.children import die_with_parent
from tokenmill.core.config import EngineConfig
from tokenmill.core.imports import large_imports
from tokenmill.core.log import configure_logging, logger
from tokenmill.core.messages import Died, Ready
from tokenmill.core.parcels import Share
from tokenmill.core.step import Step, StepResult
from tokenmill.core.timeouts import BEAT_S
from tokenmill.executor.parcels import open_shared

SEAT_FILE = "seat"  # in FOLDER


class Seat(Struct):
    """Whoever starts a rank tells it what to load and where to connect. Anyone may answer at a head's address."""

    engine: str  # the address of its socket
    meeting: str  # see join_ranks
    secret: str  # by which the engine knows its ranks
    config: EngineConfig


class Launch(Struct, tag=True):
    step: Step


class Masks(Struct, tag=True):
    by_draw: dict[int, bytes]


class Stage(Struct, tag=True):
    path: str  # of the staging memory
    share: Share


class Beat(Struct, tag=True):
    busy_in: str = ""  # the function that it is in, unless it waits for an order or for other ranks


class Drafts(Struct, tag=True):
    token_ids: list[list[int]]


class Finished(Struct, tag=True):
    result: StepResult


class Done(Struct, tag=True):
    outcome: Outcome


Purpose = Literal["orders", "news"]
RankOrder = Launch | Masks | Stage | Call
News = Beat | Ready | Drafts | Finished | Done | Died


def socket_name(secret: str, rank: int, purpose: Purpose) -> bytes:
    return f"{secret} {rank} {purpose}".encode()


class Rank:
    def __init__(self, seat: Seat, rank: int) -> None:
        self._seat = seat
        self._rank = rank
        self._context = zmq.Context()
        self._orders = self._connect("orders")
        self._news = self._connect("news")
        self._news_lock = threading.Lock()
        self._in_flight: queue.SimpleQueue[Callable[[], StepResult]] = queue.SimpleQueue()

    def run(self) -> None:
        """Serve until the engine ends this process."""
        configure_logging()
        self._main_thread = threading.get_ident()
        for work in (self._beat, self._report):
            threading.Thread(target=self._reporting_death, args=(work,), daemon=True).start()
        self._reporting_death(self._serve)
        threading.Event().wait()

    def _connect(self, purpose: Purpose) -> zmq.Socket[bytes]:
        socket = self._context.socket(zmq.DEALER)
        socket.hwm = 0  # no limit on queued messages
        socket.identity = socket_name(self._seat.secret, self._rank, purpose)
        socket.ipv6 = self._seat.engine.startswith("tcp://[")
        socket.connect(self._seat.engine)
        return socket

    def _serve(self) -> None:
        with large_imports(owns_process=True):  # they take seconds, in which the beats have begun
            from tokenmill.worker.start import start_worker

        self._orders.send(b"")  # the engine can only reach a socket that it has heard from
        self._orders.recv()
        config = self._seat.config
        layout = config.parallelism
        reports = self._rank == layout.reporting_rank(self._rank // layout.lane_size)
        logs = self._rank == layout.reporting_rank()
        if not logs:
            logger.setLevel(max(logger.level, logging.ERROR))
        config = msgspec.structs.replace(config, show_progress=config.show_progress and logs)
        worker = start_worker(config, self._rank, self._seat.meeting)
        runner = worker.runner
        self._tell(Ready(worker.info))
        decoder = msgspec.msgpack.Decoder(RankOrder)
        while True:
            order = decoder.decode(self._orders.recv(copy=False).buffer)
            if isinstance(order, Call):
                self._tell(Done(worker.carry_out(order.action)))
                continue
            if isinstance(order, Stage):
                runner.mover.exchange.stage_in(open_shared(order.path), order.share)
                self._tell(Done(Outcome()))
                continue
            if isinstance(order, Launch):
                worker.profiler.count_step()
                step = order.step
                runner.launch_forward(step)
                if reports and step.awaits_masks and step.drafting:
                    self._tell(Drafts(runner.read_drafts()))
                if step.awaits_masks:
                    continue
            wait = runner.launch_sampling(order.by_draw if isinstance(order, Masks) else {})
            if reports or step.holds_parcels:
                self._in_flight.put(wait)

    def _beat(self) -> None:
        while True:
            code = sys._current_frames()[self._main_thread].f_code
            is_waiting = code.co_name == "_serve" or any(part in code.co_filename for part in ("distributed", "zmq"))
            self._tell(Beat("" if is_waiting else code.co_qualname))
            time.sleep(BEAT_S)

    def _report(self) -> None:
        while True:
            wait = self._in_flight.get()
            self._tell(Finished(wait()))

    def _reporting_death(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            self._tell(Died.of(error))

    def _tell(self, news: News) -> None:
        message = msgspec.msgpack.encode(news)
        with self._news_lock:
            self._news.send(message, copy=False)


if __name__ == "__main__":
    socket_folder, own_rank, parent_pid = sys.argv[1:]
    die_with_parent(int(parent_pid), Path(socket_folder))
    own_seat = msgspec.msgpack.decode(Path(socket_folder, SEAT_FILE).read_bytes(), type=Seat)
    Rank(own_seat, int(own_rank)).run()
