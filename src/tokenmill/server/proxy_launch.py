"""Runs the proxy: takes the port, watches the servers, and stops on a signal."""

import asyncio
import signal
import socket

import aiohttp
import uvicorn
import uvloop

from tokenmill.core.log import configure_logging, logger
from tokenmill.server.guard import Guard
from tokenmill.server.launch import KEEP_ALIVE_S, LAST_WORDS_S, QuietServer, bound_socket, url_of
from tokenmill.server.proxy import Proxy
from tokenmill.server.settings import ServerArgs

_UPSTREAM_KEEP_ALIVE_S = 4  # uvicorn closes an idle connection after 5 by default, perhaps just as we reuse it


def serve_proxy(proxy: Proxy, args: ServerArgs) -> None:
    configure_logging()
    with bound_socket(args) as listener:
        uvloop.run(_run(proxy, listener, args))


async def _run(proxy: Proxy, listener: socket.socket, args: ServerArgs) -> None:
    loop, pools = asyncio.get_running_loop(), (proxy.prefill, proxy.decode)
    config = uvicorn.Config(
        Guard(proxy, args), lifespan="off", ws="none", timeout_keep_alive=KEEP_ALIVE_S,
        access_log=not args.disable_uvicorn_access_log,
    )  # fmt: skip
    server = QuietServer(config)

    def on_signal(drain_s: float) -> None:
        server.should_exit = True
        for pool in pools:
            loop.call_later(drain_s, pool.close)
        loop.call_later(drain_s + LAST_WORDS_S, serving.cancel)

    loop.add_signal_handler(signal.SIGTERM, on_signal, args.shutdown_timeout)
    loop.add_signal_handler(signal.SIGINT, on_signal, 0)
    listener.listen(config.backlog)
    # A cookie jar would hand one client's cookies to the next.
    proxy.session = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_UPSTREAM_KEEP_ALIVE_S),
        timeout=aiohttp.ClientTimeout(), cookie_jar=aiohttp.DummyCookieJar(), trust_env=False,
        skip_auto_headers=["Accept-Encoding"],
    )  # fmt: skip
    async with proxy.session, asyncio.TaskGroup() as tasks:
        watches = [tasks.create_task(pool.watch(each, proxy.session)) for pool in pools for each in pool.servers]
        serving = tasks.create_task(server.serve([listener]))
        counts = [len(pool.servers) for pool in pools]
        logger.info("Serving a proxy for %d prefill and %d decode servers on %s", *counts, url_of(listener, args))
        await asyncio.wait([serving])
        for watch in watches:
            watch.cancel()
