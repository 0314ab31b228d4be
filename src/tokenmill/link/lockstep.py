"""One engine for several copies of a program, as a launcher such as torchrun starts them: one for each GPU.

The copies of a group make the same calls in the same order. Only the first one's reach the engine, whose ranks use all
the group's GPUs. The others are told what came of them.
"""

import itertools
import queue
import shutil
import threading
from collections.abc import Callable
from typing import Any

import msgspec
import zmq
from msgspec import Struct

from tokenmill.core.calls import Action, Outcome, Status
from tokenmill.core.children import make_socket_folder
from tokenmill.core.errors import EngineDeadError
from tokenmill.core.messages import Command, Died, Event, NewRequest, Report
from tokenmill.link.client import STOPPED, EngineClient
from tokenmill.settings.training import Launch

_LINGER_MS = 5000
_POLL_MS = 100
_engine_numbers = itertools.count()  # a program may start several


class _News(Struct):
    status: Status
    event: Event | None = None
    outcome: Outcome | None = None


def join_group(launch: Launch, new_client: Callable[[], EngineClient]) -> EngineClient:
    from torch import distributed  # this import takes seconds

    store: Any = next(distributed.rendezvous("env://"))[0]  # type: ignore[attr-defined]
    key = f"tokenmill/{next(_engine_numbers)}/{launch.group}"
    if launch.place:
        return _Follower(f"ipc://{store.get(key).decode()}/{launch.place}")
    leader = _Leader(new_client(), launch.group_size, store)
    store.set(key, leader.folder)
    return leader


class _Leader:
    def __init__(self, client: EngineClient, group_size: int, store: object) -> None:
        self.events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self.folder = make_socket_folder()
        self._client = client
        self._store = store  # this process may be its host, and the others may not have read it yet
        self._context = zmq.Context()
        self._context.sndhwm = 0  # no limit on queued messages
        self._sockets = [self._context.socket(zmq.PUSH) for _ in range(1, group_size)]
        for place, socket in enumerate(self._sockets, 1):
            socket.connect(f"ipc://{self.folder}/{place}")
        self._lock = threading.Lock()
        self._thread = threading.Thread(target=self._pass_events_on, name="tokenmill-leader", daemon=True)
        self._thread.start()

    def send(self, commands: list[Command]) -> None:
        self._client.send(commands)

    def call(self, action: Action) -> Outcome:
        outcome = self._client.call(action)
        self._tell(_News(self.status, outcome=outcome))
        return outcome

    @property
    def status(self) -> Status:
        return self._client.status

    def close(self) -> None:
        self._client.close()
        self._thread.join()
        self._context.destroy(linger=_LINGER_MS)
        shutil.rmtree(self.folder, ignore_errors=True)

    def _pass_events_on(self) -> None:
        event = None
        while not isinstance(event, Died):
            event = self._client.events.get()
            self._tell(_News(self.status, event=event))
            self.events.put(event)

    def _tell(self, news: _News) -> None:
        message = msgspec.msgpack.encode(news)
        with self._lock:
            for socket in self._sockets:
                socket.send(message)


class _Follower:
    def __init__(self, address: str) -> None:
        self.events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self.status = Status()
        self._outcomes: queue.SimpleQueue[_News] = queue.SimpleQueue()
        self._last_id = -1  # of the sequences that this copy has sent
        self._was_restarting = False
        self._is_closed = False
        self._changed = threading.Condition()
        threading.Thread(target=self._listen, args=(address,), name="tokenmill-follower", daemon=True).start()

    def send(self, commands: list[Command]) -> None:
        with self._changed:
            self._last_id = max([self._last_id, *(each.id for each in commands if isinstance(each, NewRequest))])
            self._changed.notify()

    def call(self, action: Action) -> Outcome:
        news = self._outcomes.get()
        if isinstance(news.event, Died):
            self._outcomes.put(news)
            raise EngineDeadError(news.event.message)
        assert news.outcome
        self.status = news.status
        return news.outcome

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()

    def _listen(self, address: str) -> None:
        event = None
        with zmq.Context() as context, context.socket(zmq.PULL) as socket:
            socket.rcvhwm = 0
            socket.bind(address)
            while not isinstance(event, Died) and not self._is_closed:
                if socket.poll(_POLL_MS):
                    event = self._take(msgspec.msgpack.decode(socket.recv(), type=_News))
        death = event if isinstance(event, Died) else STOPPED
        self._outcomes.put(_News(self.status, event=death))
        self.events.put(death)

    def _take(self, news: _News) -> Event | None:
        """The leader may be ahead. A report is held until this copy has sent the sequences that it is about."""
        if news.event is None:
            self._outcomes.put(news)
            return None
        if isinstance(news.event, Report):
            last_id = max((update.id for update in news.event.updates), default=-1)
            with self._changed:
                self._changed.wait_for(lambda: self._last_id >= last_id or self._is_closed)
            if self._was_restarting:  # otherwise, only calls change the status, each when this copy makes it
                self.status = news.status
            self._was_restarting = news.event.stats.num_restarting > 0
        if not isinstance(news.event, Died):
            self.events.put(news.event)
        return news.event
