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
_MAX_OPEN_IMAGE_BYTES = 4 << 30
Result = TypeVar("Result")


class OfflineCalls:
    def __init__(self, engine: LLMEngine) -> None:
        self._engine = engine
        self._frontend = engine.frontend
        self._counter = itertools.count()
        self.lock = threading.Lock()  # calls from several threads take turns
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
        frontend = self._frontend
        accepted: list[Request] = []
        unfinished: set[Request] = set()
        # With a limit on open requests, they go one at a time.
        batch_tokens = 1 if max_open else frontend.info.capacity.max_step_tokens
        batches = _in_batches(self._prepare(prepare, count), batch_tokens)
        with self.lock, contextlib.closing(Progress(use_tqdm, count, frontend.stats)) as progress:
            try:
                for batch in batches:  # the engine starts while later prompts are still being prepared
                    max_open = min([max_open or count, *(_max_open_like(each) for each in batch if each.pictures)])
                    self._wait(unfinished, max_open - 1, progress)
                    for request in batch:
                        request.decodes_early = True
                    accepted += batch
                    frontend.submit(batch)
                    unfinished.update(batch)
                self._wait(unfinished, 0, progress)
                return [finish(request, index) for index, request in enumerate(accepted)]
            except BaseException as error:
                succeeded = {index: request for index, request in enumerate(accepted) if _has_succeeded(request)}
                frontend.abort(request.id for request in accepted)
                self._keep_partial_results(succeeded, finish, count, error)
                raise

    def _new_request_id(self) -> str:
        while True:
            request_id = str(next(self._counter))
            if request_id not in self._frontend.requests:  # the caller may have passed it to add_request
                return request_id

    def _prepare(self, prepare: Callable[[str, int], Request], count: int) -> Iterator[Request]:
        for index in range(count):
            try:
                yield prepare(self._new_request_id(), index)
            except InvalidRequestError as error:
                where = f"Prompt {index}: " if count > 1 else ""
                raise InvalidRequestError(f"{where}{error}", error.param) from error.__cause__

    def _wait(self, unfinished: set[Request], max_unfinished: int, progress: Progress) -> None:
        """Take in the reports that have come, and then wait for more until few enough requests are unfinished."""
        frontend = self._frontend
        while len(unfinished) > max_unfinished or (unfinished and frontend.has_report):
            changed = frontend.absorb(frontend.receive_or_refuse())
            for request in changed:
                if request not in unfinished:
                    self._engine.undelivered[request.id] = request
            finished = unfinished.intersection(changed)
            unfinished.difference_update(finished)
            for request in finished:
                request.decode_scores()  # now, while the engine is busy with the others
            progress.update(len(finished), frontend.stats)

    def _keep_partial_results(
        self, succeeded: dict[int, Request], finish: Callable[[Request, int], Any], count: int, error: BaseException
    ) -> None:
        self.partial_results = [None] * count
        for index, request in succeeded.items():
            with contextlib.suppress(RequestFailedError):
                self.partial_results[index] = finish(request, index)
        num_kept = count - self.partial_results.count(None)
        if num_kept:
            note = f"{num_kept} of {count} prompts had finished. llm.get_partial_results() returns them."
            error.add_note(note)
            logger.warning("%s", note)  # the caller may catch the error without showing it


def _max_open_like(request: Request) -> int:
    """A long list of prompts must not have all its processed images in memory at once."""
    return max(_MAX_OPEN_IMAGE_BYTES // sum(picture.num_bytes for picture in request.pictures), 1)


def _has_succeeded(request: Request) -> bool:
    return bool(request.metrics.finished_time) and not request.error


def _in_batches(requests: Iterator[Request], batch_tokens: int) -> Iterator[list[Request]]:
    """Group requests by full steps. If they are slow to prepare, a batch goes sooner, or the device would wait."""
    batch = []
    num_tokens = 0
    deadline = time.monotonic() + _MAX_HOLD_S
    for request in requests:
        batch.append(request)
        num_tokens += len(request.prompt_token_ids)
        if num_tokens >= batch_tokens or time.monotonic() > deadline:
            yield batch
            batch = []
            num_tokens = 0
            deadline = time.monotonic() + _MAX_HOLD_S
    if batch:
        yield batch
