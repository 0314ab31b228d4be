"""The hand-off between a prefill and a decode server, which travels in a request's kv_transfer_params."""

from typing import Any

from tokenmill.core.config import KvTransfer
from tokenmill.settings.kv_transfer import reachable_host


def prefilled_by(extra_args: Any) -> str:
    """Return the producer that a request names. It only says which of the operator's peers to ask first."""
    given = _params(extra_args)
    return (
        ascii(f"{given.get('remote_host')}:{given.get('remote_port')}")[1:-1][:300] if given.get("remote_host") else ""
    )


def hand_off(extra_args: Any, settings: KvTransfer | None) -> dict[str, Any] | None:
    """Return what a proxy passes on to the decode server, if the request asks for it."""
    if not (settings and settings.listens_at and _params(extra_args).get("do_remote_decode")):
        return None
    host, port = reachable_host(settings.listens_at[0]), settings.listens_at[1]
    where = {"remote_host": host, "remote_port": port, "remote_engine_id": f"{host}:{port}", "remote_block_ids": []}
    return {"do_remote_prefill": True, "do_remote_decode": False, **where}


def _params(extra_args: Any) -> dict[str, Any]:
    given = extra_args.get("kv_transfer_params") if isinstance(extra_args, dict) else None
    return given if isinstance(given, dict) else {}
