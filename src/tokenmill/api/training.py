"""What a trainer asks of an engine: to sleep, to take new weights, and to run methods on its workers."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, get_args

import msgspec

from tokenmill.admission import weight_transfer
from tokenmill.core import checks
from tokenmill.core.calls import (
    ALL_MEMORY,
    CheckWeights,
    FailUpdate,
    FinishUpdate,
    InFolder,
    LeaveTrainer,
    LoadWeights,
    NameVersion,
    NewWeights,
    Pause,
    RunOnWorkers,
    Sleep,
    StartUpdate,
    Wake,
)
from tokenmill.core.config import EngineConfig
from tokenmill.core.errors import InvalidRequestError, RequestFailedError
from tokenmill.frontend.frontend import Frontend

PauseMode = Literal["abort", "wait", "keep"]  # what becomes of the open requests
GivenWeights = str | os.PathLike[str] | Mapping[str, Any] | Iterable[tuple[str, Any]]


def check_mode(mode: Any) -> None:
    if mode not in get_args(PauseMode):
        raise checks.refuse("mode", "abort, wait or keep", mode)


def sleep_action(level: Any) -> Pause | Sleep:
    level = checks.integer("level", level, 0, 2)
    return Sleep(ALL_MEMORY, drops_weights=level == 2) if level else Pause()


class TrainerCalls:
    """Each waits until the engine is done. Any thread may make them."""

    def __init__(self, frontend: Frontend) -> None:
        self.frontend = frontend

    def wake_up(self, tags: Sequence[str] | None = None) -> bool:
        """Take back the memory of "weights", of "kv_cache", or by default of both. Return whether all is awake."""
        tags = list(ALL_MEMORY) if tags is None else checks.items("tags", tags, "tags")
        if not all(tag in (*ALL_MEMORY, "scheduling") for tag in tags):
            raise checks.refuse("tags", "a list of weights, kv_cache and scheduling", tags)
        self.frontend.call(Wake(tuple(each for each in ALL_MEMORY if each in tags)))
        return not self.frontend.status.asleep

    def is_sleeping(self) -> bool:
        status = self.frontend.status
        return status.is_paused or bool(status.asleep)

    def load_weights(self, weights: GivenWeights, weight_version: str | None = None) -> None:
        """Replace weights in place: from a checkpoint's folder, or from tensors under a checkpoint's names."""
        if isinstance(weights, str | os.PathLike):
            self._update([weight_transfer.read_folder(weights)], weight_version)
            return
        from tokenmill.transfer import buckets  # this imports torch

        pairs = list(weights.items()) if isinstance(weights, Mapping) else weights
        if not isinstance(pairs, Iterable):
            raise checks.refuse("weights", "a folder, a dict of tensors, or pairs of a name and a tensor", weights)
        if isinstance(pairs, Sequence):  # then a wrong one is refused before any is written
            self.frontend.call(CheckWeights([buckets.form_of(*pair) for pair in _as_pairs(pairs)]))
        if self.frontend.shares_process:
            self._update(buckets.in_process(_as_pairs(pairs)), weight_version)
        else:
            layout = self._config.parallelism
            shares_gpus = self.frontend.info.device_name != "cpu" and not (layout.uses_ray or layout.node)
            self._update(buckets.in_buckets(_as_pairs(pairs), shares_gpus), weight_version)

    def reload_weights(
        self, weights_iterator: Any = None, weights_path: str | None = None, is_checkpoint_format: bool = True
    ) -> None:
        """vLLM's form of `load_weights`. Without arguments, it loads the engine's own checkpoint again."""
        if not is_checkpoint_format:
            raise InvalidRequestError("Weights must be as a checkpoint has them.", "is_checkpoint_format")
        if weights_iterator is None and weights_path is None:
            self._update([InFolder(self._config.source, {})], None)
        else:
            self.load_weights(weights_path or weights_iterator)

    def init_weight_transfer_engine(self, request: Any) -> None:
        """Have the workers join the trainer's NCCL group. CUDA's IPC needs no such step."""
        if weight_transfer.require_backend(self._config.training.weight_transfer) == "nccl":
            info = _field(request, "init_info")
            self.frontend.call(weight_transfer.read_init_info(info, self._config.parallelism.num_workers))

    def shutdown_weight_transfer_engine(self) -> None:
        self.frontend.call(LeaveTrainer())

    def start_weight_update(self, is_checkpoint_format: bool = True) -> None:
        """Hold all requests until `finish_weight_update`."""
        if not is_checkpoint_format:
            raise InvalidRequestError("Weights must be as a checkpoint has them.", "is_checkpoint_format")
        self.frontend.call(StartUpdate(needs_trainer=self.frontend.status.has_trainer))

    def update_weights(self, request: Any) -> None:
        """Take some of an update's tensors, as the request's `update_info` describes them."""
        from tokenmill.transfer.gpu_memory import as_plain_handles  # this imports torch

        try:
            info = as_plain_handles(_field(request, "update_info"))
            weights = weight_transfer.read_update_info(info, self._config.training.weight_transfer)
        except InvalidRequestError:
            self.frontend.call(FailUpdate())
            raise
        self.frontend.call(LoadWeights(weights))

    def finish_weight_update(self, weight_version: str | None = None) -> None:
        self.frontend.call(FinishUpdate(_optional_version(weight_version)))

    def update_weight_version(self, new_version: str) -> None:
        self.frontend.call(NameVersion(weight_transfer.read_version(new_version)))

    def get_weight_version(self) -> str:
        return self.frontend.status.version

    def get_world_size(self, include_dp: bool = True) -> int:
        layout = self._config.parallelism
        return layout.num_workers if include_dp else layout.lane_size

    def collective_rpc(
        self,
        method: str,
        timeout: float | None = None,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> list[Any]:
        """Call a method of worker_extension_cls on every worker, with plain data. Return each one's result."""
        if not isinstance(method, str):
            raise checks.refuse("method", "the name of a method of worker_extension_cls, since no code travels", method)
        if method == "reload_weights":
            self.reload_weights(*args, **kwargs or {})
            return [None] * self.get_world_size()
        try:
            arguments = msgspec.msgpack.encode([list(args), dict(kwargs or {})])
        except (TypeError, ValueError, OverflowError) as error:
            raise InvalidRequestError(
                f"args and kwargs must be plain data, since nothing is pickled. {error}"
            ) from None
        timeout = None if timeout is None else checks.number("timeout", timeout, 0, 1e9)
        thread = ThreadPoolExecutor(1)
        call = thread.submit(self.frontend.call, RunOnWorkers(method, arguments))
        thread.shutdown(wait=False)  # after a timeout, the workers still finish the method
        outcome = call.result(timeout)
        return [msgspec.msgpack.decode(result) for result in outcome.results]

    @property
    def _config(self) -> EngineConfig:
        return self.frontend.config.engine

    def _update(self, parts: Iterable[NewWeights], version: str | None) -> None:
        version = _optional_version(version)
        with self.frontend.update_lock:
            self.frontend.call(StartUpdate())
            try:
                for part in parts:
                    self.frontend.call(LoadWeights(part))
            except RequestFailedError:
                raise  # the update stays open, so that not even a new engine serves in its place
            except BaseException:
                with contextlib.suppress(Exception):
                    self.frontend.call(FailUpdate())
                    self.frontend.call(FinishUpdate())
                raise
            self.frontend.call(FinishUpdate(version))


def _optional_version(version: Any) -> str | None:
    return None if version is None else weight_transfer.read_version(version)


def _as_pairs(pairs: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    for pair in pairs:
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise checks.refuse("weights", "pairs of a name and a tensor", type(pair).__name__)
        yield pair[0], pair[1]


def _field(request: Any, name: str) -> Any:
    """vLLM takes a dataclass or a dict."""
    return request.get(name) if isinstance(request, Mapping) else getattr(request, name, None)
