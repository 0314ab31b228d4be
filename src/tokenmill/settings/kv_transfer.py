"""Reads kv_transfer_config and Mooncake's JSON file."""

import dataclasses
import os
import re
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import msgspec

from tokenmill.core import checks
from tokenmill.core.config import KvTransfer, Mooncake
from tokenmill.core.errors import ConfigError, suggestion
from tokenmill.core.log import logger
from tokenmill.core.model_files import read_json

_PLAIN_CONNECTORS = ("TcpConnector", "PyNcclConnector", "P2pNcclConnector", "NixlConnector")  # all get the built-in TCP
_ROLES = ("kv_producer", "kv_consumer", "kv_both")
_MOONCAKE_KEYS = ("prefill_url", "decode_url", "metadata_server", "metadata_backend", "protocol", "device_name")


@dataclass
class KVTransferConfig:
    kv_connector: str | None = None
    kv_role: str | None = None
    kv_ip: str = "127.0.0.1"
    kv_port: int = 14579
    kv_buffer_size: float | None = None
    kv_connector_extra_config: dict[str, Any] | None = None
    # These have no effect.
    kv_rank: int | None = None
    kv_parallel_size: int = 1
    kv_buffer_device: str | None = None
    engine_id: str | None = None
    kv_load_failure_policy: str | None = None

    @classmethod
    def from_cli(cls, text: str) -> Self:
        return msgspec.json.decode(text, type=cls)


def read_kv_transfer(given: dict[str, Any]) -> KvTransfer | None:
    given = {key: value for key, value in given.items() if value is not None}
    for key in given.keys() - {field.name for field in dataclasses.fields(KVTransferConfig)}:
        raise ConfigError(f"{key!r} in kv_transfer_config is not supported.")
    try:
        config = msgspec.convert(given, KVTransferConfig, strict=False)
    except msgspec.ValidationError as error:
        raise ConfigError(f"kv_transfer_config is not valid: {error}") from None
    if config.kv_connector is None and config.kv_role is None:
        return None
    if config.kv_role not in _ROLES:
        raise checks.refuse("kv_role", f"one of {', '.join(_ROLES)}", config.kv_role)
    if config.kv_connector not in (None, "MooncakeConnector", *_PLAIN_CONNECTORS):
        raise checks.refuse(
            "kv_connector", f"one of MooncakeConnector, {', '.join(_PLAIN_CONNECTORS)}", config.kv_connector
        )
    if config.kv_ip and not is_host(config.kv_ip):
        raise checks.refuse("kv_ip", "a host's name or address", config.kv_ip)

    extra, produces = config.kv_connector_extra_config or {}, config.kv_role != "kv_consumer"
    address, mooncake = (config.kv_ip.strip("[]"), checks.integer("kv_port", config.kv_port, 1, 65535)), None
    if config.kv_connector == "MooncakeConnector":
        address, mooncake = _read_mooncake(address, extra, produces)
    peers = [_address("peers", each) for each in checks.items("peers", extra.get("peers") or [], "host:port texts")]
    if config.kv_role == "kv_both" and not peers:
        logger.warning(
            "This engine serves blocks but fetches none. To fetch, list `peers` in kv_connector_extra_config."
        )
    size = config.kv_buffer_size
    return KvTransfer(
        listens_at=address if produces else None,
        peers=() if config.kv_role == "kv_producer" else tuple(peers or ([] if produces else [address])),
        timeout_s=checks.number("timeout", extra.get("timeout", 10), 0, 3600, above=True),
        buffer_bytes=None if size is None else int(checks.number("kv_buffer_size", size, 1, 1 << 40)),
        mooncake=mooncake,
    )


def _read_mooncake(address: tuple[str, int], extra: dict[str, Any], produces: bool) -> tuple[tuple[str, int], Mooncake]:
    """Return the producer's address, and Mooncake's settings."""
    file, metadata, host = {}, "P2PHANDSHAKE", reachable_host(address[0] if produces else "0.0.0.0")
    if path := os.environ.get("MOONCAKE_CONFIG_PATH", "").strip():
        file = _read_mooncake_file(path)
        address = _address(f"prefill_url in {path}", file.get("prefill_url"))
        host = reachable_host(address[0] if produces else _address(f"decode_url in {path}", file.get("decode_url"))[0])
        if (server := file.get("metadata_server", metadata)).upper() != metadata:
            metadata = server if "://" in server else f"{file.get('metadata_backend', 'etcd').lower()}://{server}"
            if not re.fullmatch(r"(etcd|redis|https?)://\S+", metadata):
                raise checks.refuse(f"The metadata server in {path}", "of the backend etcd, redis or http", metadata)
    protocol = str(extra.get("mooncake_protocol") or file.get("protocol") or ("tcp" if path else "rdma")).lower()
    if protocol not in ("tcp", "rdma"):
        raise checks.refuse("Mooncake's protocol", "tcp or rdma", protocol)
    device_name = str(extra.get("device_name") or file.get("device_name") or "")
    return address, Mooncake(host=host, metadata=metadata, protocol=protocol, device_name=device_name)


def _read_mooncake_file(path: str) -> dict[str, str]:
    if not os.path.isfile(path):  # noqa: PTH113 (Path's own raises for a name that is too long)
        raise ConfigError(f"MOONCAKE_CONFIG_PATH names {path!r}, which is not a file.")
    file = {key.strip().lower(): value for key, value in read_json(Path(path)).items() if value}
    for key, value in file.items():
        if key not in _MOONCAKE_KEYS:
            logger.warning("%r in %s has no effect here.%s", key[:100], path, suggestion(key, _MOONCAKE_KEYS))
        elif not (isinstance(value, str) and value.strip().isprintable()):
            raise checks.refuse(f"{key} in {path}", "one line of text", value)
    return {key: file[key].strip() for key in _MOONCAKE_KEYS if key in file}


def is_host(text: str) -> bool:
    """Whether it has the form of a name or an address. For any other, sockets raise more than OSError."""
    try:
        return bool(re.fullmatch(rb"[\w.:%-]+", text.strip("[]").encode("idna")))
    except UnicodeError:
        return False


def _address(name: str, text: Any) -> tuple[str, int]:
    match = re.fullmatch(r"(.+):(\d{1,5})", str(text).strip())
    if not match or not is_host(match[1]) or not 0 < int(match[2]) < 65536:
        raise checks.refuse(name, "host:port", text)
    return match[1].strip("[]"), int(match[2])


def reachable_host(host: str) -> str:
    return os.environ.get("VLLM_HOST_IP") or socket.gethostname() if host in ("0.0.0.0", "::") else host
