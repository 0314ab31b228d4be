"""The calls to an engine that have had no reply yet."""

import itertools
import threading
from concurrent.futures import Future

from tokenmill.core.errors import EngineDeadError, RequestFailedError
from tokenmill.core.messages import Action, Call, Died, Reply, ResetPrefixCache


class Calls:
    """Any thread may use it."""

    def __init__(self) -> None:
        self._ids = itertools.count()
        self._open: dict[int, tuple[Action, Future[None]]] = {}
        self._death: Died | None = None
        self._lock = threading.Lock()

    def open(self, action: Action) -> tuple[Call, Future[None]]:
        with self._lock:
            if self._death:
                raise EngineDeadError(self._death.message)
            call = Call(next(self._ids), action)
            future: Future[None] = Future()
            self._open[call.id] = action, future
            return call, future

    def answer(self, reply: Reply) -> None:
        with self._lock:
            _, future = self._open.pop(reply.id)
        if reply.error is None:
            future.set_result(None)
        else:
            future.set_exception(RequestFailedError(reply.error))

    def answer_for_lost_engine(self) -> None:
        """The loss has emptied the prefix cache, and has taken any profile with it."""
        with self._lock:
            for action, future in self._open.values():
                if isinstance(action, ResetPrefixCache):
                    future.set_result(None)
                else:
                    future.set_exception(RequestFailedError("The engine is restarting. Profile it once it is back."))
            self._open.clear()

    def close(self, death: Died) -> None:
        """Fail the open calls, and any later ones."""
        with self._lock:
            self._death = self._death or death
            for _, future in self._open.values():
                future.set_exception(EngineDeadError(self._death.message))
            self._open.clear()
