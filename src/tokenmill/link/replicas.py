"""Data parallelism: several whole engines, each a child process, that look like one."""

import itertools
import queue
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from typing import Any

from msgspec.structs import astuple, replace

from tokenmill.core.config import EngineInfo
from tokenmill.core.messages import Abort, Command, Died, EditedLogits, Event, NewRequest, Ready, Report, Start, Stats
from tokenmill.link.affinity import Affinity
from tokenmill.link.client import STOPPED
from tokenmill.link.supervisor import Supervisor

_MAX_PLACES = 1 << 16


class Replicas:
    """An EngineClient. A replica that is lost restarts alone. If one is given up, they all are."""

    def __init__(self, num_replicas: int) -> None:
        self._clients = [Supervisor() for _ in range(num_replicas)]
        self.events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._lock = threading.RLock()
        self._infos: dict[int, EngineInfo] = {}
        self._stats: dict[int, Stats] = {}
        self._affinity = Affinity()
        self._open: list[set[int]] = [set() for _ in self._clients]
        # Where recent sequences went, ended or not: a beam search names its first one in every later round.
        self._places: OrderedDict[int, int] = OrderedDict()
        for replica in range(num_replicas):
            threading.Thread(target=self._listen, args=(replica,), name="tokenmill-replica", daemon=True).start()

    def send(self, commands: list[Command]) -> None:
        shares: defaultdict[int, list[Command]] = defaultdict(list)
        with self._lock:
            for command in commands:
                for replica, share in self._deal(command):
                    shares[replica].append(share)
            for replica, together in shares.items():
                self._clients[replica].send(together)

    def close(self) -> None:
        for client in self._clients:
            client.close()

    def _deal(self, command: Command) -> Iterator[tuple[int, Command]]:
        if isinstance(command, NewRequest):
            yield self._place(command), command
            return
        for replica, open_ids in enumerate(self._open):
            match command:
                case Start(config):
                    yield replica, Start(replace(config, parallelism=replace(config.parallelism, replica=replica)))
                case Abort():
                    if ids := [each for each in command.ids if each in open_ids]:
                        open_ids.difference_update(ids)
                        yield replica, replace(command, ids=ids)
                case EditedLogits():
                    if command.id in open_ids:
                        yield replica, command
                case _:
                    yield replica, command

    def _place(self, sequence: NewRequest) -> int:
        leader = sequence.queues_as if sequence.embeds_of is None else sequence.embeds_of
        if leader is not None and leader in self._places:
            replica = self._places[leader]
            self._places.move_to_end(leader)
        else:
            size, ids = self._infos[0].capacity.block_size, sequence.token_ids
            blocks = (tuple(ids[end - size : end]) for end in range(size, len(ids) + 1, size))
            chunks = zip(blocks, sequence.embed_digests or itertools.repeat(b""), strict=False)
            loads = dict(enumerate(map(len, self._open)))
            loads = {each: load for each, load in loads.items() if not self._stats[each].num_restarting} or loads
            replica = self._affinity.choose((sequence.cache_salt, sequence.lora_key), chunks, loads)
        self._open[replica].add(sequence.id)
        self._places[sequence.id] = replica
        if len(self._places) > _MAX_PLACES:
            self._places.popitem(last=False)
        return replica

    def _listen(self, replica: int) -> None:
        while not isinstance(event := self._clients[replica].events.get(), Died):
            with self._lock:  # also over the queue, so that the totals in it never fall
                if isinstance(event, Report):
                    self._open[replica].difference_update(each.id for each in event.updates if each.finish_reason)
                    self._stats[replica] = event.stats
                    self.events.put(Report(event.updates, self._total_stats()))
                else:
                    self._infos[replica], self._stats[replica] = event.info, Stats.at_start(event.info.capacity)
                    if len(self._infos) == len(self._clients):
                        self.events.put(Ready(self._total_info()))
        self.events.put(event if event is STOPPED else replace(event, message=f"Replica {replica}: {event.message}"))

    def _total_info(self) -> EngineInfo:
        infos = self._infos.values()
        capacity = replace(
            self._infos[0].capacity,
            num_rows=sum(info.capacity.num_rows for info in infos),
            num_blocks=sum(info.capacity.num_blocks for info in infos),
        )
        return replace(self._infos[0], max_model_len=min(info.max_model_len for info in infos), capacity=capacity)

    def _total_stats(self) -> Stats:
        total = Stats(*map(_add_up, zip(*map(astuple, self._stats.values()), strict=True)))
        sizes = {replica: info.capacity.num_blocks for replica, info in self._infos.items()}
        total.cache_usage = sum(self._stats[each].cache_usage * sizes[each] for each in sizes) / sum(sizes.values())
        return total


def _add_up(values: tuple[Any, ...]) -> Any:
    return tuple(map(sum, zip(*values, strict=True))) if isinstance(values[0], tuple) else sum(values)
