"""Hands weights to the layers that ask for them, on the device and in the model's dtype."""

import re
import zlib
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from tokenmill.core.errors import ConfigError
from tokenmill.models.checkpoint import StoredTensor, close_files
from tokenmill.models.lora import LoraLayer
from tokenmill.models.quantization import Quantization
from tokenmill.models.sharding import Shard
from tokenmill.models.spec import Names

# Tensors that checkpoints store but that follow from the config, or serve a feature that is off.
_HARMLESS = re.compile(
    r"(rotary_emb\.(inv_freq|cos_cached|sin_cached)|position_ids|\.attn\.(masked_)?bias|\.(q|k|v|kv|prob)_scale)$"
)

_PIECE_BYTES = 32 << 20

Part = Callable[[Tensor], Tensor]  # picks from a tensor while it is only mapped, so that the rest is never read


def _whole(tensor: Tensor) -> Tensor:
    return tensor


def _copy_to(device: torch.device, mapped: Tensor) -> Tensor:
    """On the way to a GPU, all cores fill pinned memory with one piece while the last one travels."""
    if device.type == "cpu" or mapped.nbytes < _PIECE_BYTES // 64:
        return mapped.to(device, memory_format=torch.contiguous_format, copy=True)
    out = torch.empty(mapped.shape, dtype=mapped.dtype, device=device)
    num_rows = max(_PIECE_BYTES * len(mapped) // mapped.nbytes, 1)
    for target, source in zip(out.split(num_rows), mapped.split(num_rows), strict=True):
        target.copy_(torch.empty(source.shape, dtype=source.dtype, pin_memory=True).copy_(source), non_blocking=True)
    return out


class Loader:
    """Reads each tensor once. Without a checkpoint, it makes up seeded random weights."""

    def __init__(
        self,
        stored: dict[str, StoredTensor] | None,
        names: Names,
        device: torch.device,
        dtype: torch.dtype,
        quantization: Quantization | None,
        show_progress: bool,
        scales_cache: bool = False,  # the KV cache is FP8
        shard: Shard | None = None,
    ) -> None:
        self.device, self.dtype, self.quantization, self.is_dummy = device, dtype, quantization, stored is None
        self.scales_cache, self.shard = scales_cache, shard or Shard()
        self.lora_layers: list[LoraLayer] = []  # the layers list here what LoRA can adapt
        self.lacks_prefix = f"{names.embeddings}.weight" in (stored or ())
        self._unread = None
        if stored is not None:
            renamed = {self._usual_name(name, names): tensor for name, tensor in stored.items()}
            self._unread = {name: tensor for name, tensor in renamed.items() if not name.startswith(names.unused)}
        total = sum(tensor.num_elements for tensor in (self._unread or {}).values())
        self._progress: tqdm[Any] = tqdm(
            desc="Loading weights", total=total, unit="", unit_scale=True, delay=1, leave=False,
            disable=not (show_progress and stored),
        )  # fmt: skip

    def _usual_name(self, name: str, names: Names) -> str:
        name = name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
        return f"{names.prefix}.{name}" if self.lacks_prefix and not name.startswith(names.head) else name

    def bytes_needed(self) -> int:
        """Return about how much the unread weights will take on this rank."""
        rounds = self.quantization is not None and self.quantization.method == "fp8 on load"
        float_size = 1 if rounds else self.dtype.itemsize
        total = sum(each.num_elements * (each.packed_size or float_size) for each in (self._unread or {}).values())
        return total // self.shard.tensor.size // self.shard.stages.size

    def has(self, name: str) -> bool:
        """Whether the checkpoint stores this tensor, and it is still unread."""
        return self._unread is not None and name in self._unread

    def shape(self, name: str) -> tuple[int, ...]:
        return self._unread[name].shape if self._unread and name in self._unread else ()

    def skip(self, *names: str) -> None:
        """Let these tensors be stored without being used."""
        for name in filter(self.has, names):
            self._progress.update((self._unread or {}).pop(name).num_elements)

    def skip_modules(self, modules: Iterable[str]) -> None:
        """Leave everything in these modules to other ranks."""
        if prefixes := tuple(f"{module}." for module in modules):
            self.skip(*(name for name in self._unread or () if name.startswith(prefixes)))

    def load(self, name: str, *shape: int, dtype: torch.dtype | None = None, part: Part = _whole) -> Tensor:
        """Return a float tensor, by default in the model's dtype."""
        if self.is_dummy:
            made_up = torch.ones(shape, device=self.device, dtype=dtype or self.dtype)
            seeded = torch.Generator(self.device).manual_seed(zlib.crc32(name.encode()))
            return part(made_up.normal_(0, shape[1] ** -0.5, generator=seeded) if shape[1:] else made_up).contiguous()
        return self.read(name, None, *shape, part=part).to(dtype or self.dtype)

    def read(self, name: str, dtype: torch.dtype | None, *shape: int | None, part: Part = _whole) -> Tensor:
        """Return a copy of a tensor as it is stored. None stands for any size, or for any float of 16 bits or more."""
        if self._unread is None or name not in self._unread:
            raise ConfigError(f"The checkpoint lacks the tensor {name}, which its config.json calls for.")
        tensor = self._unread.pop(name).read()
        has_dtype = tensor.dtype == dtype if dtype else tensor.is_floating_point() and tensor.itemsize > 1
        has_shape = tensor.ndim == len(shape) and all(a in (b, None) for a, b in zip(shape, tensor.shape, strict=True))
        if not has_dtype or (shape and not has_shape):
            wanted = ", ".join("any" if size is None else str(size) for size in shape)
            raise ConfigError(
                f"The tensor {name} is {tensor.dtype} {list(tensor.shape)}, "
                f"but config.json calls for {dtype or 'floats'} of shape [{wanted}]."
            )
        self._progress.update(tensor.numel())
        return _copy_to(self.device, part(tensor))

    def finish(self) -> None:
        """Refuse a checkpoint with tensors that no layer asked for: it is not the model that was built."""
        self._progress.close()
        close_files()
        if extra := [name for name in self._unread or () if not _HARMLESS.search(name)]:
            raise ConfigError(
                f"The checkpoint holds {len(extra)} tensors that its config.json has no place for, such as {extra[0]}."
            )
