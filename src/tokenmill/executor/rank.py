"""One worker of several, wherever it was started: python -m tokenmill.executor.rank FOLDER RANK PARENT_PID."""

import logging
import queue
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

import msgspec
import zmq
from msgspec import Struct

from tokenmill.core.children import die_with_parent
from tokenmill.core.config import EngineConfig
from tokenmill.core.log import configure_logging, logger
from tokenmill.core.messages import Died, Ready
from tokenmill.core.step import Step, StepResult
from tokenmill.core.timeouts import BEAT_S


class Join(Struct, tag=True):
    config: EngineConfig
    meeting: str  # see join_ranks


class Launch(Struct, tag=True):
    step: Step


class Masks(Struct, tag=True):
    by_draw: dict[int, bytes]


class Beat(Struct, tag=True):
    busy_in: str = ""  # the function that it is in, unless it waits for an order or for other ranks


class Drafts(Struct, tag=True):
    token_ids: list[list[int]]


class Finished(Struct, tag=True):
    result: StepResult


News = Beat | Ready | Drafts | Finished | Died


def reporter_of(config: EngineConfig) -> int:
    """All ranks of the last stage draw the same tokens. The first of them reports."""
    return config.parallelism.num_ranks - config.parallelism.tensor


class Rank:
    """The engine listens at `address`, and knows its ranks by their `secret`."""

    def __init__(self, address: str, secret: str, rank: int) -> None:
        self._rank, self._lock = rank, threading.Lock()
        self._context = zmq.Context()
        self._orders, self._news = self._context.socket(zmq.DEALER), self._context.socket(zmq.DEALER)
        for socket, kind in ((self._orders, "orders"), (self._news, "news")):
            socket.hwm, socket.identity = 0, f"{secret} {rank} {kind}".encode()
            socket.connect(address)
        self._in_flight: queue.SimpleQueue[Callable[[], StepResult]] = queue.SimpleQueue()

    def run(self) -> None:
        """Serve until the engine ends this process."""
        configure_logging()
        self._main_thread = threading.get_ident()
        for work in (self._beat, self._report):
            threading.Thread(target=self._reporting_death, args=(work,), daemon=True).start()
        self._reporting_death(self._serve)
        threading.Event().wait()

    def _serve(self) -> None:
        from tokenmill.worker.start import start_worker  # it takes seconds, in which the beats have begun

        self._orders.send(msgspec.msgpack.encode(Beat()))  # the engine can only answer a socket that it has heard from
        join = msgspec.msgpack.decode(self._orders.recv(), type=Join)
        reports = self._rank == reporter_of(join.config)
        if not reports:
            logger.setLevel(max(logger.level, logging.ERROR))
        config = msgspec.structs.replace(join.config, show_progress=join.config.show_progress and reports)
        runner, info = start_worker(config, self._rank, join.meeting)
        self._tell(Ready(info))
        decoder = msgspec.msgpack.Decoder(Launch | Masks)
        while True:
            order = decoder.decode(self._orders.recv(copy=False).buffer)
            if isinstance(order, Launch):
                runner.launch_forward(step := order.step)
                if reports and step.awaits_masks and step.drafting:
                    self._tell(Drafts(runner.read_drafts()))
                if step.awaits_masks:
                    continue
            wait = runner.launch_sampling(order.by_draw if isinstance(order, Masks) else {})
            if reports or step.read_blocks:
                self._in_flight.put(wait)

    def _beat(self) -> None:
        while True:
            code = sys._current_frames()[self._main_thread].f_code
            is_waiting = code.co_name == "_serve" or any(part in code.co_filename for part in ("distributed", "zmq"))
            self._tell(Beat("" if is_waiting else code.co_qualname))
            time.sleep(BEAT_S)

    def _report(self) -> None:
        while True:
            self._tell(Finished(self._in_flight.get()()))

    def _reporting_death(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            self._tell(Died.of(error))

    def _tell(self, news: News) -> None:
        message = msgspec.msgpack.encode(news)
        with self._lock:
            self._news.send(message, copy=False)


if __name__ == "__main__":
    die_with_parent(int(sys.argv[3]), Path(sys.argv[1]))
    Rank(f"ipc://{sys.argv[1]}/engine", "", int(sys.argv[2])).run()
