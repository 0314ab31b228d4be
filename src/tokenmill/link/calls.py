"""The calls to an engine that have had no reply yet."""

import itertools
import threading
from concurrent.futures import Future

from tokenmill.core.errors import EngineDeadError
from tokenmill.core.messages import Action, Call, Died


class Calls:
    """Any thread may use it."""

    def __init__(self) -> None:
        self._ids = itertools.count()
        self._open: dict[int, Future[None]] = {}
        self._death: Died | None = None
        self._lock = threading.Lock()

    def open(self, action: Action) -> tuple[Call, Future[None]]:
        with self._lock:
            if self._death:
                raise EngineDeadError(self._death.message)
            call = Call(next(self._ids), action)
            self._open[call.id] = Future()
            return call, self._open[call.id]

    def answer(self, call_id: int) -> None:
        with self._lock:
            self._open.pop(call_id).set_result(None)

    def answer_all(self) -> None:
        with self._lock:
            for future in self._open.values():
                future.set_result(None)
            self._open.clear()

    def close(self, death: Died) -> None:
        """Fail the open calls, and any later ones."""
        with self._lock:
            self._death = self._death or death
            for future in self._open.values():
                future.set_exception(EngineDeadError(self._death.message))
            self._open.clear()
