"""The servers behind the proxy: their health, their load, and whose turn it is."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field

import aiohttp

from tokenmill.core.log import logger
from tokenmill.proxy.prefixes import Prefixes, Prompt

FAILURES = (aiohttp.ClientError, OSError)  # TimeoutError is an OSError


@dataclass
class Upstream:
    url: str
    is_healthy: bool | None = None  # until the first check
    deadlines: set[asyncio.Timeout] = field(default_factory=set)  # one per open request

    @contextlib.asynccontextmanager
    async def in_use(self, timeout_s: float | None = None) -> AsyncIterator[None]:
        """Count a request as load. If it fails, avoid the server until it passes a check."""
        try:
            async with asyncio.timeout(timeout_s) as deadline:
                self.deadlines.add(deadline)
                yield
        except FAILURES as error:
            self.mark_down(type(error).__name__)
            raise
        finally:
            self.deadlines.discard(deadline)

    def mark_up(self) -> None:
        if not self.is_healthy:
            logger.info("%s is up.", self.url)
        self.is_healthy = True

    def mark_down(self, reason: str) -> None:
        if self.is_healthy is not False:
            logger.warning("%s is down: %s.", self.url, reason)
        self.is_healthy = False

    def interrupt(self) -> None:
        """Make its open requests time out at once."""
        for deadline in self.deadlines:
            if not deadline.expired():
                deadline.reschedule(0)


class Pool:
    def __init__(self, urls: list[str], interval_s: float, timeout_s: float) -> None:
        self.servers = [Upstream(url) for url in urls]
        self._interval_s = interval_s
        self._timeout_s = timeout_s
        self._prefixes = Prefixes()

    def candidates(self, prompt: Prompt, *, even_if_down: bool) -> Iterator[Upstream]:
        """Yield each server at most once: the best of those that are left, at the time of asking.

        Asking for another means that the last one did not take the prompt.
        """
        tried: set[int] = set()
        while True:
            untried = {index: len(server.deadlines) for index, server in enumerate(self.servers) if index not in tried}
            loads = {index: load for index, load in untried.items() if self.servers[index].is_healthy is not False}
            if not loads and even_if_down:
                loads = untried
            if not loads:
                return
            chosen = self._prefixes.choose(prompt, loads)
            tried.add(chosen)
            marks = self._prefixes.note(prompt, chosen)  # at once, so that a burst of like prompts stays together
            yield self.servers[chosen]
            self._prefixes.retract(marks, chosen)

    async def watch(self, server: Upstream, session: aiohttp.ClientSession) -> None:
        url = f"{server.url}/health"
        index = self.servers.index(server)
        while True:
            try:
                async with asyncio.timeout(self._timeout_s), session.get(url, allow_redirects=False) as reply:
                    if reply.status == 200:
                        server.mark_up()
                    else:
                        server.mark_down(f"/health gave {reply.status}")
            except FAILURES as error:
                server.mark_down(type(error).__name__)
                # Only silence ends its requests: a server that refuses connections may be finishing them.
                if isinstance(error, TimeoutError):
                    server.interrupt()
                elif isinstance(error, aiohttp.ClientConnectorError):  # whoever listens there next has an empty cache
                    self._prefixes.forget(index)
            await asyncio.sleep(self._interval_s)

    def close(self) -> None:
        for server in self.servers:
            server.interrupt()
        self.servers.clear()  # so that the interrupted requests find no other server to try
