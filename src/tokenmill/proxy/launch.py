"""Runs the proxy: takes the port, watches the servers, and stops on a signal."""

import asyncio
import socket

import aiohttp
import uvloop

from tokenmill.core.log import configure_logging
from tokenmill.proxy.proxy import Proxy
from tokenmill.settings.server import ServerArgs
from tokenmill.web.guard import Guard
from tokenmill.web.listening import HttpServer, bound_socket

_UPSTREAM_KEEP_ALIVE_S = 4  # uvicorn closes an idle connection after 5 by default, perhaps just as we reuse it


def serve_proxy(proxy: Proxy, args: ServerArgs) -> None:
    configure_logging()
    with bound_socket(args) as listener:
        uvloop.run(_run(proxy, listener, args))


async def _run(proxy: Proxy, listener: socket.socket, args: ServerArgs) -> None:
    name = f"a proxy for {len(proxy.prefill.servers)} prefill and {len(proxy.decode.servers)} decode servers"
    proxy.session = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_UPSTREAM_KEEP_ALIVE_S),
        timeout=aiohttp.ClientTimeout(),
        cookie_jar=aiohttp.DummyCookieJar(),  # a real one would hand one client's cookies to the next
        trust_env=False,
        skip_auto_headers=["Accept-Encoding"],
    )
    async with proxy.session, asyncio.TaskGroup() as tasks:
        health_checks = [
            tasks.create_task(pool.watch(upstream, proxy.session))
            for pool in (proxy.prefill, proxy.decode)
            for upstream in pool.servers
        ]
        server = HttpServer(Guard(proxy, args), args, end_requests=proxy.close)
        await server.start(listener, name)
        for task in health_checks:
            task.cancel()
