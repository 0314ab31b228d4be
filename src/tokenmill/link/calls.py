"""The calls to an engine that have had no reply yet."""

import itertools
import threading
from collections.abc import Collection
from concurrent.futures import Future

from tokenmill.core.calls import Action, Call, Outcome, Reply, ResetPrefixCache, Status
from tokenmill.core.errors import EngineDeadError
from tokenmill.core.messages import Died

_LOST = Outcome(error="The engine was lost during the call, and is restarting. Call again.", is_lost=True)


class Calls:
    """Any thread may use it."""

    def __init__(self) -> None:
        self.status = Status()  # as of the last reply
        self._ids = itertools.count()
        self._open: dict[int, tuple[Action, Future[Outcome]]] = {}
        self._death: Died | None = None
        self._lock = threading.Lock()

    def open(self, action: Action) -> tuple[Call, Future[Outcome]]:
        with self._lock:
            if self._death:
                raise EngineDeadError(self._death.message)
            call = Call(next(self._ids), action)
            future: Future[Outcome] = Future()
            self._open[call.id] = action, future
            return call, future

    def action_of(self, reply: Reply) -> Action:
        return self._open[reply.id][0]

    def answer(self, reply: Reply) -> None:
        with self._lock:
            self.status = reply.status
            _, future = self._open.pop(reply.id)
        future.set_result(reply.outcome)

    def answer_for_lost_engine(self, except_ids: Collection[int]) -> None:
        """The loss has emptied the prefix cache. No other call is known to be done."""
        with self._lock:
            for call_id in self._open.keys() - except_ids:
                action, future = self._open.pop(call_id)
                future.set_result(Outcome() if isinstance(action, ResetPrefixCache) else _LOST)

    def close(self, death: Died) -> None:
        """Fail the open calls, and any later ones."""
        with self._lock:
            self._death = self._death or death
            for _, future in self._open.values():
                future.set_exception(EngineDeadError(self._death.message))
            self._open.clear()
