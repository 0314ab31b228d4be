"""Addresses and sockets, for ranks that are on several machines."""

import os
import socket

import psutil
import zmq

from tokenmill.core.config import EngineConfig
from tokenmill.core.errors import ConfigError
from tokenmill.core.imports import large_imports
from tokenmill.executor.rank import Seat


class Meeting:
    """The engine's socket, and the store through which its ranks find each other. Both listen only at `host`."""

    def __init__(self, host: str, engine_socket: zmq.Socket[bytes]) -> None:
        with large_imports(owns_process=True):  # neither a headless node nor an engine with local ranks needs torch
            from torch import distributed

        listener = listen(host, 0)  # left to itself, the store would listen on every interface
        self.store_port: int = listener.getsockname()[1]
        self._store = distributed.TCPStore(  # type: ignore[attr-defined]
            host, self.store_port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        engine_socket.ipv6 = ":" in host
        engine_socket.bind(f"tcp://{endpoint(host, '*')}")
        self.engine_port = int(engine_socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])


def seat_at(host: str, engine_port: int, store_port: int, secret: str, config: EngineConfig) -> Seat:
    return Seat(f"tcp://{endpoint(host, engine_port)}", f"{host}:{store_port}", secret, config)


def listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise ConfigError(
            f"The head cannot listen for nodes at {endpoint(host, port)}: {os.strerror(error.errno or 0)}. Give an "
            "address of this machine as --master-addr on every node, or as VLLM_HOST_IP here, and a free port as "
            "--master-port. With several replicas, the next ports must be free too."
        ) from None


def endpoint(host: str, port: int | str) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def network_variables(own_host: str) -> dict[str, str]:
    """Keep collectives on the network that joins the nodes. gloo would go by the host's name, often a loopback's."""
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address.partition("%")[0] == own_host for each in addresses):
            return {"GLOO_SOCKET_IFNAME": name, "NCCL_SOCKET_IFNAME": f"={name}"}
    return {}
