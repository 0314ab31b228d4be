"""What `collective_rpc` reaches: a trainer's methods, on an object with what they use of vLLM's worker."""

import pkgutil
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any, NoReturn

import msgspec
from torch import Tensor

from tokenmill.core.config import EngineConfig, EngineInfo
from tokenmill.core.errors import ConfigError, suggestion
from tokenmill.core.vllm_config import as_namespace, describe_as_vllm
from tokenmill.models.loading.checkpoint import StoredTensor
from tokenmill.worker.runner import Runner
from tokenmill.worker.training.sleep import Sleeper
from tokenmill.worker.training.updates import Updater


class _StandIn:
    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"tokenmill's stand-in for vLLM's worker and its model has no {name}. "
            "An extension can call model_runner.model.load_weights, and patch that model's compute_logits."
        )


class _Model(_StandIn):
    def __init__(self, updater: Updater, sleeper: Sleeper) -> None:
        self._updater = updater
        self._sleeper = sleeper

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        if "weights" in self._sleeper.asleep:
            raise ConfigError("The weights are asleep. Call wake_up with the tag weights first.")
        names = set()
        for name, tensor in weights:  # one by one, since a generator may reuse its memory
            self._updater.check_and_write({name: StoredTensor.of(name, tensor.detach())})
            names.add(name)
        return names

    def named_buffers(self, *_: Any, **__: Any) -> list[tuple[str, Tensor]]:
        """There are none apart: `load_weights` takes those too."""
        return []

    def compute_logits(self, logits: Tensor) -> Tensor:
        """A trainer may replace this with a function that edits what it returns. It is then called in every step."""
        return logits


class _VllmWorker(_StandIn):
    def __init__(self, vllm_config: Any, rank: int, runner: Runner, model: _Model) -> None:
        self.vllm_config = vllm_config
        self.model_config = vllm_config.model_config
        self.parallel_config = vllm_config.parallel_config
        self.rank = rank
        self.local_rank = rank
        self.device = runner.storage.device
        self.model_runner = SimpleNamespace(model=model, vllm_config=vllm_config, device=self.device)

    def get_model(self) -> _Model:
        return self.model_runner.model


class Extension:
    def __init__(
        self, config: EngineConfig, info: EngineInfo, rank: int, runner: Runner, updater: Updater, sleeper: Sleeper
    ) -> None:
        self._runner = runner
        self._model = _Model(updater, sleeper)
        vllm_config = as_namespace(describe_as_vllm(config, info))
        worker_class = _with_extension(config.training.worker_extension)
        self._worker = worker_class(vllm_config=vllm_config, rank=rank, runner=runner, model=self._model)
        if node := config.parallelism.node:
            self._worker.local_rank = config.parallelism.worker_index(rank) - node.first_worker

    def run(self, name: str, arguments: list[Any], keywords: dict[str, Any]) -> tuple[bytes, bool]:
        """Return the method's result as MessagePack, and whether it has replaced `compute_logits`."""
        methods = [each for each in dir(self._worker) if not each.startswith("__")]
        if name not in methods or not callable(getattr(self._worker, name)):
            raise ConfigError(
                f"The workers have no method {name}.{suggestion(name, methods)} See worker_extension_cls."
            )
        patch_before = vars(self._model).get("compute_logits")
        result = getattr(self._worker, name)(*arguments, **keywords)
        patch = vars(self._model).get("compute_logits")
        self._runner.sampler.patch_logits = patch
        try:
            return msgspec.msgpack.encode(result), patch is not patch_before
        except TypeError as error:
            raise ConfigError(
                f"{name} has run, but it must return plain data, such as numbers and lists. {error}"
            ) from None


def _with_extension(path: str | None) -> type:
    if path is None:
        return _VllmWorker
    try:
        return type("Worker", (_VllmWorker, pkgutil.resolve_name(path)), {})
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise ConfigError(
            f"worker_extension_cls={path!r} must name a class that workers can import. {error}"
        ) from error
