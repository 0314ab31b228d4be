"""The trainer's side of vLLM's weight transfer, under vLLM's names. torch is imported only once it is used."""

import abc
import contextlib
import json
import os
import urllib.error
import urllib.request
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from typing import Any, ClassVar, Self

import msgspec

from tokenmill.core.calls import OnGpu, TensorForm
from tokenmill.core.errors import InvalidRequestError, RequestFailedError

NamedTensors = Iterator[tuple[str, Any]]


@dataclass
class WeightTransferConfig:
    backend: str = "nccl"


@dataclass
class WeightTransferInitRequest:
    init_info: dict[str, Any] = field(default_factory=dict)


@dataclass
class WeightTransferUpdateRequest:
    update_info: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class ParamMeta:
    name: str
    dtype: Any
    shape: tuple[int, ...]


class WeightSource(abc.ABC):
    """A trainer's weights. Every rank iterates over them, since that may gather them from all."""

    @property
    @abc.abstractmethod
    def metadata(self) -> list[ParamMeta]: ...

    @abc.abstractmethod
    def iter_full(self) -> NamedTensors: ...


class ModuleSource(WeightSource):
    def __init__(self, module: Any) -> None:
        self._module = module

    @property
    def metadata(self) -> list[ParamMeta]:
        return [ParamMeta(name, each.dtype, tuple(each.shape)) for name, each in self._module.named_parameters()]

    def iter_full(self) -> NamedTensors:
        for name, each in self._module.named_parameters():
            yield name, (each.full_tensor() if hasattr(each, "full_tensor") else each).detach()


class HTTPVLLMWeightSyncClient:
    """It sends VLLM_API_KEY, if that is set."""

    def __init__(self, base_url: str, timeout: float | None = 300) -> None:
        self.base_url = base_url.rstrip("/")
        self.timeout = timeout

    def init_weight_transfer_engine(self, init_info: dict[str, Any]) -> None:
        self._post("init_weight_transfer_engine", init_info=init_info)

    def shutdown_weight_transfer_engine(self) -> None:
        self._post("shutdown_weight_transfer_engine")

    def start_weight_update(self) -> None:
        self._post("start_weight_update")

    def update_weights(self, update_info: dict[str, Any]) -> None:
        from tokenmill.transfer.gpu_memory import as_plain_handles

        self._post("update_weights", update_info=as_plain_handles(update_info))

    def finish_weight_update(self, weight_version: str | None = None) -> None:
        self._post("finish_weight_update", weight_version=weight_version)

    def _post(self, route: str, **fields: Any) -> None:
        request = urllib.request.Request(f"{self.base_url}/{route}", json.dumps(fields).encode())
        request.add_header("Content-Type", "application/json")
        if key := os.environ.get("VLLM_API_KEY"):
            request.add_unredirected_header("Authorization", f"Bearer {key}")
        try:
            urllib.request.urlopen(request, timeout=self.timeout).close()
        except urllib.error.HTTPError as error:
            raise RequestFailedError(f"/{route} answered {error.code}: {error.read().decode()}") from None


class RayVLLMWeightSyncClient:
    """For actors that are an `LLM` or an `AsyncLLM`."""

    def __init__(self, handle: Any) -> None:
        self.handles = handle if isinstance(handle, list) else [handle]

    def init_weight_transfer_engine(self, init_info: dict[str, Any]) -> None:
        self._call("init_weight_transfer_engine", {"init_info": init_info})

    def shutdown_weight_transfer_engine(self) -> None:
        self._call("shutdown_weight_transfer_engine")

    def start_weight_update(self) -> None:
        self._call("start_weight_update")

    def update_weights(self, update_info: dict[str, Any]) -> None:
        self._call("update_weights", {"update_info": update_info})

    def finish_weight_update(self, weight_version: str | None = None) -> None:
        self._call("finish_weight_update", weight_version)

    def _call(self, method: str, *arguments: Any) -> None:
        import ray

        ray.get([getattr(handle, method).remote(*arguments) for handle in self.handles])


@dataclass(kw_only=True)
class _TrainerInitInfo:
    """The fields about packing have no effect."""

    rank: int  # of this process, in the trainer; the first one sends
    packed: bool = True
    packed_buffer_size_bytes: int = 1 << 30
    packed_num_buffers: int = 2


@dataclass
class NCCLTrainerInitInfo(_TrainerInitInfo):
    backend: ClassVar[str] = "nccl"
    master_address: str
    master_port: int
    world_size: int


@dataclass
class IPCTrainerInitInfo(_TrainerInitInfo):
    backend: ClassVar[str] = "ipc"


class _TrainerEngine(abc.ABC):
    def __init__(self, init_info: _TrainerInitInfo, client: Any, source: WeightSource) -> None:
        self.client = client
        self.source = source
        self.is_sender = init_info.rank == 0
        self.model_update_group: Any = None

    @classmethod
    def trainer_init(cls, init_info: Any, *, client: Any, source: WeightSource) -> Self:
        engine = cls(init_info, client, source)
        if engine.is_sender:
            engine._connect(init_info)
        return engine

    def send_weights(self, weight_version: str | None = None) -> None:
        """Every rank of the trainer calls this."""
        if not self.is_sender:
            for _ in self.source.iter_full():
                pass
            return
        self.client.start_weight_update()
        self._send()
        self.client.finish_weight_update(*[weight_version] if weight_version else [])

    def shutdown(self) -> None:
        if self.model_update_group:
            self.model_update_group.destroy()
        self.model_update_group = None

    @abc.abstractmethod
    def _connect(self, init_info: Any) -> None: ...

    @abc.abstractmethod
    def _send(self) -> None: ...


class NCCLTrainerWeightTransferEngine(_TrainerEngine):
    def _connect(self, init_info: NCCLTrainerInitInfo) -> None:
        meeting = {name: getattr(init_info, name) for name in ("master_address", "master_port", "world_size")}
        with _meanwhile(self.client.init_weight_transfer_engine, meeting | {"rank_offset": 1}):
            self.model_update_group = trainer_init(meeting)

    def _send(self) -> None:
        metadata = self.source.metadata
        forms = [TensorForm(each.name, str(each.dtype).removeprefix("torch."), each.shape) for each in metadata]
        with _meanwhile(self.client.update_weights, _describe(forms)):
            packed_nccl_broadcast_producer(
                self._as_declared(metadata), self.model_update_group, 0, lambda pair: pair[1]
            )

    def _as_declared(self, metadata: list[ParamMeta]) -> NamedTensors:
        for declared, (name, tensor) in zip(metadata, self.source.iter_full(), strict=True):
            if (name, tensor.dtype, tuple(tensor.shape)) != (declared.name, declared.dtype, tuple(declared.shape)):
                raise InvalidRequestError(
                    f"The source yields {name}, {list(tensor.shape)}, where it declared {declared}."
                )
            yield name, tensor


class IPCTrainerWeightTransferEngine(_TrainerEngine):
    def _connect(self, init_info: IPCTrainerInitInfo) -> None:
        self.client.init_weight_transfer_engine({})

    def _send(self) -> None:
        from tokenmill.transfer.buckets import in_buckets

        for bucket in in_buckets(self.source.iter_full(), shares_gpus=True):
            if not isinstance(bucket, OnGpu):
                raise InvalidRequestError("The ipc backend needs tensors that are on a GPU.")
            self.client.update_weights(_describe(bucket.forms) | {"ipc_handles": msgspec.to_builtins(bucket.places)})


class WeightTransferTrainerFactory:
    @staticmethod
    def trainer_init(init_info: Any, *, client: Any, source: WeightSource) -> _TrainerEngine:
        kind = NCCLTrainerWeightTransferEngine if init_info.backend == "nccl" else IPCTrainerWeightTransferEngine
        return kind.trainer_init(init_info, client=client, source=source)


def trainer_init(init_info: Any, rank: int = 0) -> Any:
    """Return the trainer's end of the group, once the workers have joined it."""
    import torch

    from tokenmill.transfer.group import TransferGroup

    info = init_info if isinstance(init_info, dict) else asdict(init_info)
    device = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
    return TransferGroup(info["master_address"], info["master_port"], rank, info["world_size"], device)


def packed_nccl_broadcast_producer(
    iterator: Iterable[tuple[str, Any]],
    group: Any,
    src: int,
    post_iter_func: Callable[[tuple[str, Any]], Any],
    buffer_size_bytes: int = 0,
    num_buffers: int = 0,
) -> None:
    """Tensors travel one by one, without a buffer."""
    for pair in iterator:
        group.broadcast(post_iter_func(pair).detach().to(group.device).contiguous(), src)


def _describe(forms: list[TensorForm]) -> dict[str, Any]:
    return {
        "names": [form.name for form in forms],
        "dtype_names": [form.dtype for form in forms],
        "shapes": [list(form.shape) for form in forms],
    }


@contextlib.contextmanager
def _meanwhile(call: Callable[[Any], None], argument: Any) -> Iterator[None]:
    """The workers' side of a collective runs beside the trainer's. If both fail, the workers know best why."""
    thread = ThreadPoolExecutor(1)
    workers = thread.submit(call, argument)
    thread.shutdown(wait=False)
    try:
        yield
    except Exception:
        if workers.done():
            workers.result()
        raise
    workers.result()
