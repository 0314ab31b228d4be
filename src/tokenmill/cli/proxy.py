"""Spread requests over several servers, and split prefill from decoding."""

import argparse
import dataclasses
import re

from tokenmill.core import checks
from tokenmill.settings.flags import add_flag, read_flags
from tokenmill.settings.server import ServerArgs, check_values

USAGE = "tokenmill proxy [--prefill URL ...] --decode URL ... [options]"

_ORIGIN = re.compile(
    r"https?://"
    r"(?:[\w-]+(?:\.[\w-]+)*\.?|\[[\da-fA-F:.]+\])"  # a name, an IPv4 address, or an IPv6 address in brackets
    r"(?::(?P<port>\d{1,5}))?/?"
)
_SERVER_FLAGS = (
    "host", "port", "max_body_bytes", "max_json_depth", "max_json_values", "max_json_objects",
    "disable_uvicorn_access_log",
)  # fmt: skip
_DURATION_FLAGS = {
    "prefill_timeout": (30, "seconds that one prefill may take"),
    "health_interval": (1, "seconds between checks of a server's /health"),
    "health_timeout": (10, "seconds without an answer to a check, after which a server's requests are given up"),
    "shutdown_timeout": (5, "seconds that open requests get to finish after SIGTERM"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for flag, description in (("--prefill", "servers that compute prompts"), ("--decode", "servers that reply")):
        parser.add_argument(flag, nargs="+", action="extend", type=str, default=[], metavar="URL", help=description)
    for name, (default, description) in _DURATION_FLAGS.items():
        add_flag(parser, name, float, default, description)
    server_fields = {field.name: field for field in dataclasses.fields(ServerArgs)}
    for name in _SERVER_FLAGS:
        field = server_fields[name]
        add_flag(parser, name, field.type, field.default, field.metadata["help"])


def run(args: argparse.Namespace) -> None:
    if not args.decode:
        raise checks.refuse("--decode", "given at least one URL", args.decode)
    prefill_urls = _origins("--prefill", args.prefill)
    decode_urls = _origins("--decode", args.decode)
    for name in _DURATION_FLAGS:
        checks.number(name, getattr(args, name), 0, above=name != "shutdown_timeout")
    server_args = check_values(read_flags(ServerArgs, args))

    from tokenmill.proxy.launch import serve_proxy
    from tokenmill.proxy.proxy import Proxy
    from tokenmill.proxy.upstreams import Pool

    prefill = Pool(prefill_urls, args.health_interval, args.health_timeout)
    decode = Pool(decode_urls, args.health_interval, args.health_timeout)
    serve_proxy(Proxy(prefill, decode, args.prefill_timeout), server_args)


def _origins(flag: str, urls: list[str]) -> list[str]:
    """Return the URLs checked, without a final slash, and each only once."""
    for url in urls:
        match = _ORIGIN.fullmatch(url)
        if not match or int(match["port"] or 0) > 65535:
            raise checks.refuse(flag, "URLs such as http://host:8000, without a path", url)
    return list(dict.fromkeys(url.removesuffix("/") for url in urls))
