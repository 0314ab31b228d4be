"""The parts of vLLM's `output_processor` and `engine_core` by which trainers list and abort requests."""

import enum
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from tokenmill.core.errors import InvalidRequestError


class FinishReason(enum.IntEnum):
    STOP = 0
    LENGTH = 1
    ABORT = 2


@dataclass(frozen=True)
class _Abortion:
    request_id: str


class OpenRequests:
    def __init__(self, list_ids: Callable[[], Iterable[str]], abort: Callable[[Iterable[str]], None]) -> None:
        self._list_ids = list_ids
        self.abort_requests = abort

    @property
    def request_states(self) -> dict[str, "_RequestState"]:
        return {request_id: _RequestState(request_id, queue=self) for request_id in self._list_ids()}

    async def abort_requests_async(self, request_ids: Iterable[str]) -> None:
        self.abort_requests(request_ids)

    def put(self, output: object) -> None:
        """As a request's `queue`. Its reader gets the engine's own last output, with the tokens so far."""
        if not isinstance(output, _Abortion):
            raise InvalidRequestError("A request's queue takes only what its make_request_output returns.")
        self.abort_requests([output.request_id])


@dataclass(frozen=True)
class _RequestState:
    request_id: str
    queue: OpenRequests

    def make_request_output(
        self, new_token_ids: Sequence[int], pooling_output: object, finish_reason: object, stop_reason: object
    ) -> _Abortion:
        if new_token_ids or pooling_output is not None or finish_reason != FinishReason.ABORT or stop_reason:
            raise InvalidRequestError("Only the engine makes outputs. Give no tokens, and FinishReason.ABORT.")
        return _Abortion(self.request_id)
