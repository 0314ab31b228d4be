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
from tokenmill.settings.values import is_host

_PLAIN_CONNECTORS = ("TcpConnector", "PyNcclConnector", "P2pNcclConnector", "NixlConnector")  # all get the built-in TCP
_ROLES = ("kv_producer", "kv_consumer", "kv_both")
_MOONCAKE_KEYS = ("prefill_url", "decode_url", "metadata_server", "metadata_backend", "protocol", "device_name")
_NO_METADATA_SERVER = "P2PHANDSHAKE"

Address = tuple[str, int]  # as sockets take it: a host and a port


@dataclass
class KVTransferConfig:
    kv_connector: str | None = None
    kv_role: str | None = None
    kv_ip: str = "127.0.0.1"
    kv_port: int = 14579
    kv_buffer_size: float | None = None
    kv_connector_extra_config: dict[str, Any] | None = None
    # Of these, only kv_buffer_device has an effect.
    kv_rank: int | None = None
    kv_parallel_size: int = 1
    kv_buffer_device: str | None = None
    engine_id: str | None = None
    kv_load_failure_policy: str | None = None

    @classmethod
    def from_cli(cls, text: str) -> Self:
        return msgspec.json.decode(text, type=cls)


def read_kv_transfer(given: dict[str, Any]) -> KvTransfer | None:
    config = _to_config(given)
    if config.kv_connector is None and config.kv_role is None:
        return None
    _check(config)

    extra = config.kv_connector_extra_config or {}
    produces = config.kv_role != "kv_consumer"
    port = checks.integer("kv_port", config.kv_port, 1, 65535)
    producer = (config.kv_ip.strip("[]"), port)
    mooncake = None
    if config.kv_connector == "MooncakeConnector":
        producer, mooncake = _read_mooncake(producer, extra, produces, config.kv_buffer_device)
    peers = _peers(config.kv_role, extra, producer)
    timeout_s = checks.number("timeout", extra.get("timeout", 10), 0, 3600, above=True)
    buffer_bytes = None
    if config.kv_buffer_size is not None:
        buffer_bytes = int(checks.number("kv_buffer_size", config.kv_buffer_size, 1, 1 << 40))
    return KvTransfer(
        listens_at=producer if produces else None,
        peers=peers,
        timeout_s=timeout_s,
        buffer_bytes=buffer_bytes,
        mooncake=mooncake,
    )


def _to_config(given: dict[str, Any]) -> KVTransferConfig:
    given = {key: value for key, value in given.items() if value is not None}
    known = {field.name for field in dataclasses.fields(KVTransferConfig)}
    for key in given:
        if key not in known:
            raise ConfigError(f"{key!r} in kv_transfer_config is not supported.")
    try:
        return msgspec.convert(given, KVTransferConfig, strict=False)
    except msgspec.ValidationError as error:
        raise ConfigError(f"kv_transfer_config is not valid: {error}") from None


def _check(config: KVTransferConfig) -> None:
    if config.kv_role not in _ROLES:
        raise checks.refuse("kv_role", f"one of {', '.join(_ROLES)}", config.kv_role)
    connectors = ("MooncakeConnector", *_PLAIN_CONNECTORS)
    if config.kv_connector not in (None, *connectors):
        raise checks.refuse("kv_connector", f"one of {', '.join(connectors)}", config.kv_connector)
    if config.kv_ip and not is_host(config.kv_ip):
        raise checks.refuse("kv_ip", "a host's name or address", config.kv_ip)


def _peers(role: str | None, extra: dict[str, Any], producer: Address) -> tuple[Address, ...]:
    """Return the producers that this engine may ask for blocks."""
    texts = checks.items("peers", extra.get("peers") or [], "host:port texts")
    listed = tuple(_address("peers", text) for text in texts)
    if role == "kv_producer":
        return ()
    if role == "kv_consumer":
        return listed or (producer,)
    if not listed:
        logger.warning(
            "This engine serves blocks but fetches none. To fetch, list `peers` in kv_connector_extra_config."
        )
    return listed


def _read_mooncake(
    producer: Address, extra: dict[str, Any], produces: bool, buffer_device: str | None
) -> tuple[Address, Mooncake]:
    """Return the producer's address, which Mooncake's file may override, and Mooncake's settings."""
    path = os.environ.get("MOONCAKE_CONFIG_PATH", "").strip()
    file = {}
    if path:
        file = _read_mooncake_file(path)
        producer = _address(f"prefill_url in {path}", file.get("prefill_url"))
    if produces:
        local_host, _ = producer
    elif path:
        local_host, _ = _address(f"decode_url in {path}", file.get("decode_url"))
    else:
        local_host = "0.0.0.0"
    metadata = _metadata_server(file, path)
    default_protocol = "tcp" if path else "rdma"
    protocol = str(extra.get("mooncake_protocol") or file.get("protocol") or default_protocol).lower()
    if protocol not in ("tcp", "rdma"):
        raise checks.refuse("Mooncake's protocol", "tcp or rdma", protocol)
    device_name = str(extra.get("device_name") or file.get("device_name") or "")
    if buffer_device and not re.fullmatch(r"cpu|cuda(:\d+)?", buffer_device):
        raise checks.refuse("kv_buffer_device", "cuda or cpu", buffer_device)
    mooncake = Mooncake(
        host=reachable_host(local_host),
        metadata=metadata,
        protocol=protocol,
        device_name=device_name,
        uses_gpu=buffer_device != "cpu" if buffer_device else None,
    )
    return producer, mooncake


def _metadata_server(file: dict[str, str], path: str) -> str:
    server = file.get("metadata_server", _NO_METADATA_SERVER)
    if server.upper() == _NO_METADATA_SERVER:
        return _NO_METADATA_SERVER
    if "://" not in server:
        backend = file.get("metadata_backend", "etcd").lower()
        server = f"{backend}://{server}"
    if not re.fullmatch(r"(etcd|redis|https?)://\S+", server):
        raise checks.refuse(f"The metadata server in {path}", "of the backend etcd, redis or http", server)
    return server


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


def _address(name: str, text: Any) -> Address:
    match = re.fullmatch(r"(.+):(\d{1,5})", str(text).strip())
    if not match or not is_host(match[1]) or not 0 < int(match[2]) < 65536:
        raise checks.refuse(name, "host:port", text)
    return match[1].strip("[]"), int(match[2])


def reachable_host(host: str) -> str:
    """Return the name by which peers reach a socket that is bound to `host`."""
    if host in ("0.0.0.0", "::"):
        return os.environ.get("VLLM_HOST_IP") or socket.gethostname()
    return host
