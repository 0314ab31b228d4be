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
    pools = (proxy.prefill, proxy.decode)
    name = f"a proxy for {len(proxy.prefill.servers)} prefill and {len(proxy.decode.servers)} decode servers"
    # A cookie jar would hand one client's cookies to the next.
    proxy.session = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_UPSTREAM_KEEP_ALIVE_S),
        timeout=aiohttp.ClientTimeout(), cookie_jar=aiohttp.DummyCookieJar(), trust_env=False,
        skip_auto_headers=["Accept-Encoding"],
    )  # fmt: skip
    async with proxy.session, asyncio.TaskGroup() as tasks:
        watches = [tasks.create_task(pool.watch(each, proxy.session)) for pool in pools for each in pool.servers]
        await HttpServer(Guard(proxy, args), args, proxy.close).start(listener, name)
        for watch in watches:
            watch.cancel()
