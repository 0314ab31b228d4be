"""Data parallelism: several whole engines, each a child process, that look like one."""

import queue
import threading
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from msgspec.structs import astuple, replace

from tokenmill.core.calls import Action, Outcome, Status, join_outcomes
from tokenmill.core.config import EngineInfo
from tokenmill.core.images import ForgetImage, Image
from tokenmill.core.messages import (
    Abort,
    Command,
    Died,
    EditedLogits,
    Event,
    NewRequest,
    Ready,
    Report,
    Start,
    Stats,
)
from tokenmill.core.placement import Placement
from tokenmill.link.client import STOPPED
from tokenmill.link.supervisor import Supervisor


class Replicas:
    """An EngineClient. A replica that is lost restarts alone. If one is given up, they all are."""

    def __init__(self, num_replicas: int) -> None:
        self._clients = [Supervisor() for _ in range(num_replicas)]
        self.events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._lock = threading.RLock()
        self._infos: dict[int, EngineInfo] = {}
        self._stats: dict[int, Stats] = {}
        self._placement = Placement()
        self._open: list[set[int]] = [set() for _ in self._clients]
        # A replica gets an image with the first request that needs it there.
        self._images: dict[bytes, Image] = {}
        self._sent_images: list[set[bytes]] = [set() for _ in self._clients]

        for replica in range(num_replicas):
            threading.Thread(target=self._listen, args=(replica,), name="tokenmill-replica", daemon=True).start()

    def send(self, commands: list[Command]) -> None:
        by_replica: defaultdict[int, list[Command]] = defaultdict(list)
        with self._lock:
            for command in commands:
                for replica, routed in self._route(command):
                    by_replica[replica].append(routed)
            for replica, batch in by_replica.items():
                self._clients[replica].send(batch)

    def call(self, action: Action) -> Outcome:
        """All at once, since they may all take part in one broadcast."""
        with ThreadPoolExecutor(len(self._clients)) as threads:
            return join_outcomes(list(threads.map(lambda client: client.call(action), self._clients)))

    @property
    def status(self) -> Status:
        """That of a replica that is held, if there is one."""
        statuses = [client.status for client in self._clients]
        return next((each for each in statuses if each.why_held), statuses[0])

    def close(self) -> None:
        for client in self._clients:
            client.close()

    def _route(self, command: Command) -> Iterator[tuple[int, Command]]:
        """Yield each replica that a command concerns, with its part of the command."""
        if isinstance(command, NewRequest):
            replica = self._place(command)
            for digest in {span.digest for span in command.spans} - self._sent_images[replica]:
                self._sent_images[replica].add(digest)
                yield replica, self._images[digest]
            yield replica, command
            return
        if isinstance(command, Image):
            self._images[command.digest] = command
            return
        for replica, open_ids in enumerate(self._open):
            match command:
                case Start(config):
                    parallelism = replace(config.parallelism, replica=replica)
                    yield replica, Start(replace(config, parallelism=parallelism))
                case Abort():
                    ids = [sequence_id for sequence_id in command.ids if sequence_id in open_ids]
                    if ids:
                        open_ids.difference_update(ids)
                        yield replica, replace(command, ids=ids)
                case EditedLogits():
                    if command.id in open_ids:
                        yield replica, command
                case ForgetImage(digest):
                    self._images.pop(digest, None)
                    if digest in self._sent_images[replica]:
                        self._sent_images[replica].remove(digest)
                        yield replica, command
                case _:
                    yield replica, command

    def _place(self, sequence: NewRequest) -> int:
        loads = {replica: len(open_ids) for replica, open_ids in enumerate(self._open)}
        ready_loads = {replica: load for replica, load in loads.items() if self._is_ready(replica)}
        replica = self._placement.choose(sequence, self._infos[0].capacity.block_size, ready_loads or loads)
        self._open[replica].add(sequence.id)
        return replica

    def _is_ready(self, replica: int) -> bool:
        return not self._stats[replica].num_restarting and not self._clients[replica].status.why_held

    def _listen(self, replica: int) -> None:
        while True:
            event = self._clients[replica].events.get()
            if isinstance(event, Died):
                break
            with self._lock:  # held while queueing too, so that the totals in the queue never fall
                if isinstance(event, Report):
                    self._on_report(replica, event)
                else:
                    self._on_ready(replica, event.info)
        if event is not STOPPED:
            event = replace(event, message=f"Replica {replica}: {event.message}")
        self.events.put(event)

    def _on_ready(self, replica: int, info: EngineInfo) -> None:
        self._infos[replica] = info
        self._stats[replica] = Stats.at_start(info.capacity)
        if len(self._infos) == len(self._clients):
            self.events.put(Ready(self._total_info()))

    def _on_report(self, replica: int, report: Report) -> None:
        self._open[replica].difference_update(update.id for update in report.updates if update.finish_reason)
        self._stats[replica] = report.stats
        self.events.put(replace(report, stats=self._total_stats()))

    def _total_info(self) -> EngineInfo:
        infos = self._infos.values()
        capacity = replace(
            self._infos[0].capacity,
            num_rows=sum(info.capacity.num_rows for info in infos),
            num_blocks=sum(info.capacity.num_blocks for info in infos),
        )
        return replace(self._infos[0], max_model_len=min(info.max_model_len for info in infos), capacity=capacity)

    def _total_stats(self) -> Stats:
        rows = [astuple(stats) for stats in self._stats.values()]
        total = Stats(*(_add_up(column) for column in zip(*rows, strict=True)))
        num_blocks = {replica: info.capacity.num_blocks for replica, info in self._infos.items()}
        num_used = sum(self._stats[replica].cache_usage * count for replica, count in num_blocks.items())
        total.cache_usage = num_used / sum(num_blocks.values())
        return total


def _add_up(values: tuple[Any, ...]) -> Any:
    """Add numbers, or tuples element by element."""
    if isinstance(values[0], tuple):
        return tuple(sum(column) for column in zip(*values, strict=True))
    return sum(values)
