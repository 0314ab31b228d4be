"""A trainer's calls, for asyncio programs. `TrainerCalls` describes them."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any

from tokenmill.api.training import GivenWeights, PauseMode, TrainerCalls, check_mode, sleep_action
from tokenmill.core import checks
from tokenmill.core.calls import Action, Pause, Resume
from tokenmill.core.threads import run_on_thread
from tokenmill.frontend.streams import Streams

_POLL_S = 0.01


class AsyncTrainerCalls:
    def __init__(self, streams: Streams) -> None:
        self.streams = streams
        self.frontend = streams.frontend
        self._calls = TrainerCalls(self.frontend)

    async def pause_generation(
        self, *, mode: PauseMode = "abort", wait_for_inflight_requests: bool = False, clear_cache: bool = True
    ) -> None:
        """End the open requests, let them finish, or keep them. They and new ones then wait for `resume_generation`."""
        await self._stop(Pause(), "wait" if wait_for_inflight_requests else mode)
        if clear_cache:
            await run_on_thread(lambda: self.frontend.reset_prefix_cache(restarts_requests=True))

    async def resume_generation(self) -> None:
        await run_on_thread(lambda: self.frontend.call(Resume()))

    async def is_paused(self) -> bool:
        return self.frontend.status.is_paused

    async def wait_for_requests_to_drain(self, drain_timeout: float = 300) -> None:
        """Wait until no request is open, or raise TimeoutError."""
        async with asyncio.timeout(checks.number("drain_timeout", drain_timeout, 0)):
            while self.frontend.requests:
                self.frontend.check_alive()
                await asyncio.sleep(_POLL_S)

    async def sleep(self, level: int = 1, mode: PauseMode = "abort", reset_connector: bool = True) -> None:
        await self._stop(sleep_action(level), mode)

    async def wake_up(self, tags: Sequence[str] | None = None) -> bool:
        return await run_on_thread(lambda: self._calls.wake_up(tags))

    async def is_sleeping(self) -> bool:
        return self._calls.is_sleeping()

    async def load_weights(self, weights: GivenWeights, weight_version: str | None = None) -> None:
        await run_on_thread(lambda: self._calls.load_weights(weights, weight_version))

    async def init_weight_transfer_engine(self, request: Any) -> None:
        await run_on_thread(lambda: self._calls.init_weight_transfer_engine(request))

    async def shutdown_weight_transfer_engine(self) -> None:
        await run_on_thread(self._calls.shutdown_weight_transfer_engine)

    async def start_weight_update(self, is_checkpoint_format: bool = True) -> None:
        await run_on_thread(lambda: self._calls.start_weight_update(is_checkpoint_format))

    async def update_weights(self, request: Any) -> None:
        await run_on_thread(lambda: self._calls.update_weights(request))

    async def finish_weight_update(self, weight_version: str | None = None) -> None:
        await run_on_thread(lambda: self._calls.finish_weight_update(weight_version))

    async def update_weight_version(self, new_version: str) -> None:
        await run_on_thread(lambda: self._calls.update_weight_version(new_version))

    async def get_weight_version(self) -> str:
        return self._calls.get_weight_version()

    async def collective_rpc(
        self,
        method: str,
        timeout: float | None = None,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> list[Any]:
        return await run_on_thread(lambda: self._calls.collective_rpc(method, timeout, args, kwargs))

    async def _stop(self, action: Action, mode: PauseMode) -> None:
        """Requests that arrive meanwhile are held on this side, and join the queue once the engine has stopped."""
        check_mode(mode)
        frontend = self.frontend
        with self.streams.lock:
            if mode == "abort":
                self.streams.abort(list(frontend.requests))
            frontend.hold_new()
        try:
            while mode == "wait" and frontend.num_draining and not frontend.status.why_held:
                frontend.check_alive()
                await asyncio.sleep(_POLL_S)
            await run_on_thread(lambda: frontend.call(action))
        finally:
            with self.streams.lock:
                frontend.release_held()
