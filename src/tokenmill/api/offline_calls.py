"""Runs all the requests of one of LLM's calls to their end, and keeps what is finished if the call is cut short."""

import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from tokenmill.api.llm_engine import LLMEngine
from tokenmill.api.progress import Progress
from tokenmill.core.errors import InvalidRequestError, RequestFailedError
from tokenmill.core.log import logger
from tokenmill.frontend.request import Request

_MAX_HOLD_S = 0.01
Result = TypeVar("Result")


class OfflineCalls:
    def __init__(self, engine: LLMEngine) -> None:
        self._engine, self._frontend = engine, engine.frontend
        open_requests = engine.frontend.requests  # a caller may add some of its own, through the engine
        self._request_ids = (n for n in map(str, itertools.count()) if n not in open_requests)
        self._lock = threading.Lock()  # calls from several threads take turns
        self.partial_results: list[Any] = []

    def run(
        self,
        prepare: Callable[[str, int], Request],
        finish: Callable[[Request, int], Result],
        count: int,
        use_tqdm: bool | Callable[..., Any],
        max_open: int | None = None,
    ) -> list[Result]:
        """Prepare `count` requests, each from its id and index, and return the result that `finish` makes of each."""
        frontend, accepted, unfinished = self._frontend, list[Request](), set[Request]()
        batches = _in_batches(self._prepare(prepare, count), 1 if max_open else frontend.info.capacity.max_step_tokens)
        with self._lock, contextlib.closing(Progress(use_tqdm, count, frontend.stats)) as progress:
            try:
                for batch in batches:  # the engine starts while later prompts are still being prepared
                    self._wait(unfinished, (max_open or count) - 1, progress)
                    accepted += batch
                    frontend.submit(batch)
                    unfinished.update(batch)
                self._wait(unfinished, 0, progress)
                return [finish(request, index) for index, request in enumerate(accepted)]
            except BaseException as error:
                done = [(n, each) for n, each in enumerate(accepted) if each.metrics.finished_time and not each.error]
                frontend.abort(request.id for request in accepted)
                self._keep(done, finish, count, error)
                raise

    def _prepare(self, prepare: Callable[[str, int], Request], count: int) -> Iterator[Request]:
        for index in range(count):
            try:
                yield prepare(next(self._request_ids), index)
            except InvalidRequestError as error:
                where = f"Prompt {index}: " if count > 1 else ""
                raise InvalidRequestError(f"{where}{error}", error.param) from error.__cause__

    def _wait(self, unfinished: set[Request], num_left: int, progress: Progress) -> None:
        """Take in the reports that have come, and more until at most `num_left` requests are unfinished."""
        frontend = self._frontend
        while len(unfinished) > num_left or (unfinished and frontend.has_report):
            changed = frontend.absorb(frontend.receive())
            self._engine.unshown.update({each.id: each for each in changed if each not in unfinished})
            finished = unfinished.intersection(changed)
            unfinished.difference_update(finished)
            progress.update(len(finished), frontend.stats)

    def _keep(
        self, done: list[tuple[int, Request]], finish: Callable[[Request, int], Any], count: int, error: BaseException
    ) -> None:
        self.partial_results = [None] * count
        for index, request in done:
            with contextlib.suppress(RequestFailedError):
                self.partial_results[index] = finish(request, index)
        if num_kept := count - self.partial_results.count(None):
            note = f"{num_kept} of {count} prompts had finished. llm.get_partial_results() returns them."
            error.add_note(note)
            logger.warning("%s", note)  # the caller may catch the error without showing it


def _in_batches(requests: Iterator[Request], num_tokens: int) -> Iterator[list[Request]]:
    """Group requests by full steps. Those that are slow to prepare go sooner, or the device would wait."""
    batch, size, due = [], 0, time.monotonic() + _MAX_HOLD_S
    for request in requests:
        batch.append(request)
        size += len(request.prompt_token_ids)
        if size >= num_tokens or time.monotonic() > due:
            yield batch
            batch, size, due = [], 0, time.monotonic() + _MAX_HOLD_S
    if batch:
        yield batch
