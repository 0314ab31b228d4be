"""The hand-off between a prefill and a decode server, which travels in a request's kv_transfer_params."""

from typing import Any

from tokenmill.core.config import KvTransfer
from tokenmill.settings.kv_transfer import reachable_host

_MAX_ADDRESS_CHARACTERS = 300


def prefilled_by(extra_args: Any) -> str:
    """Return the producer that a request names. It only says which of the operator's peers to ask first."""
    given = _params(extra_args)
    if not given.get("remote_host"):
        return ""
    address = f"{given['remote_host']}:{given.get('remote_port')}"
    escaped = ascii(address)[1:-1]  # it is the caller's text, and must be safe to encode
    return escaped[:_MAX_ADDRESS_CHARACTERS]


def hand_off(extra_args: Any, settings: KvTransfer | None) -> dict[str, Any] | None:
    """Return what a proxy passes on to the decode server, if the request asks for it."""
    if not (settings and settings.listens_at and _params(extra_args).get("do_remote_decode")):
        return None
    bound_host, port = settings.listens_at
    host = reachable_host(bound_host)
    return {
        "do_remote_prefill": True,
        "do_remote_decode": False,
        "remote_host": host,
        "remote_port": port,
        "remote_engine_id": f"{host}:{port}",
        "remote_block_ids": [],
    }


def _params(extra_args: Any) -> dict[str, Any]:
    given = extra_args.get("kv_transfer_params") if isinstance(extra_args, dict) else None
    return given if isinstance(given, dict) else {}
