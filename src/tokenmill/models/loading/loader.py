"""Hands weights to the layers that ask for them, on the device and in the model's dtype."""

import contextlib
import functools
import itertools
import os
import re
import zlib
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch
from torch import Tensor

from tokenmill.core.errors import ConfigError
from tokenmill.core.progress import progress_bar
from tokenmill.models.loading.checkpoint import StoredTensor, close_files, is_wide_float, read_all
from tokenmill.models.loading.quantization import Quantization
from tokenmill.models.loading.renaming import Renamer
from tokenmill.models.loading.upload import Uploader
from tokenmill.models.loading.weights import Form, Tensors, Weights, Writer
from tokenmill.models.lora import LoraLayer
from tokenmill.models.sharding import Shard
from tokenmill.models.spec import DecoderSpec, Names

# Tensors that checkpoints store but that follow from the config, or serve a feature that is off.
_HARMLESS = re.compile(
    r"(rotary_emb\.(inv_freq|cos_cached|sin_cached)|position_ids|\.attn\.(masked_)?bias|\.(q|k|v|kv|prob)_scale)$"
)

Part = Callable[[Tensor], Tensor]  # picks from a tensor while it is only mapped, so that the rest is never read
Loaded_co = TypeVar("Loaded_co", covariant=True)


@dataclass(frozen=True)
class Source(Generic[Loaded_co]):
    """Something that was made from stored tensors, and the way to make it again from new ones."""

    loaded: Loaded_co
    names: tuple[str, ...]
    load: Callable[[], Loaded_co]


def whole(tensor: Tensor) -> Tensor:
    return tensor


def _copy(place: Tensor, load: Callable[[], Tensor]) -> None:
    place.copy_(load())


def _check_tensor(name: str, tensor: Tensor, dtype: torch.dtype | None, shape: tuple[int | None, ...]) -> None:
    has_dtype = tensor.dtype == dtype if dtype else is_wide_float(tensor)
    if not has_dtype or (shape and not _has_shape(tensor, shape)):
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise ConfigError(
            f"The tensor {name} is {tensor.dtype} {list(tensor.shape)}, "
            f"but config.json calls for {dtype or 'floats'} of shape [{wanted}]."
        )


def _has_shape(tensor: Tensor, shape: tuple[int | None, ...]) -> bool:
    if tensor.ndim != len(shape):
        return False
    return all(wanted in (None, size) for wanted, size in zip(shape, tensor.shape, strict=True))


class Loader:
    """Reads each tensor once. Without a checkpoint, it makes up seeded random weights.

    What `load` and `keep` return is overwritten by updates. So a layer must hold on to that very tensor or a view of
    it, and compute anything that it derives within `keep`.
    """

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
        select: Callable[[Tensors], Tensors] = dict,  # picks and renames the stored tensors
    ) -> None:
        self.device = device
        self.dtype = dtype
        self.quantization = quantization
        self.scales_cache = scales_cache
        self.cache_scales: dict[str, tuple[float, float]] = {}  # by attention; layers that borrow a cache ask again
        self.shard = shard or Shard()
        self.lora_layers: list[LoraLayer] = []  # the layers list here what LoRA can adapt
        self.is_dummy = stored is None
        self._renamer = Renamer(stored or {}, names, select)
        self.lacks_prefix = self._renamer.lacks_prefix
        self._unread = self._renamer.rename(stored or {})
        self._skipped: set[str] = set()  # tensors and modules
        self._noted: list[str] | None = None  # the tensors that were read for the current `source`
        self.weights = Weights(select=self._renamer.rename, is_unused=self._is_unused, run=self._run_writers)
        self._uploader = Uploader(device)
        self._progress = progress_bar(
            desc="Loading weights",
            total=sum(tensor.num_elements for tensor in self._unread.values()),
            unit="",
            unit_scale=True,
            delay=1,
            leave=False,
            disable=not (show_progress and self._unread),
        )

    def bytes_needed(self, spec: DecoderSpec) -> int:
        """Return about how much the unread weights will take on this rank."""
        rounds_to_fp8 = self.quantization is not None and self.quantization.is_on_load
        float_size = 1 if rounds_to_fp8 else self.dtype.itemsize
        shard = self.shard
        held = shard.layers(spec)
        embeddings = f"{spec.names.prefix}.{spec.names.embeddings}."
        of_other_stages = (
            *(f"{spec.names.layer(index)}." for index in range(spec.num_layers) if index not in held),
            *([] if shard.is_last else [f"{spec.names.head}."]),
            *([] if shard.is_first or shard.is_last else [embeddings]),
        )
        total = 0
        for name, tensor in self._unread.items():
            if not name.startswith(of_other_stages):
                size = tensor.num_elements * (tensor.packed_dtype.itemsize if tensor.packed_dtype else float_size)
                num_holders = shard.tensor.size * (shard.lanes.size if ".experts." in name else 1)
                total += size if name.startswith(embeddings) else size // num_holders
        return total

    def has(self, name: str) -> bool:
        """Whether the checkpoint stores this tensor, and it is still unread."""
        return name in self._unread

    def shape(self, name: str) -> tuple[int, ...]:
        return self._unread[name].shape if self.has(name) else ()

    def is_bytes(self, name: str) -> bool:
        dtype = self._unread[name].packed_dtype if self.has(name) else None
        return dtype is not None and dtype.itemsize == 1

    def storage(self, name: str) -> Hashable:
        """Return what tensors must have in common to be read as one stack."""
        stored = self._unread.get(name)
        return None if stored is None else (stored.dtype, stored.shape)

    def skip(self, *names: str) -> None:
        """Let these tensors be stored without being used."""
        self._skipped.update(names)
        for name in names:
            skipped = self._unread.pop(name, None)
            if skipped is not None:
                self._progress.update(skipped.num_elements)

    def skip_modules(self, modules: Iterable[str]) -> None:
        """Leave everything in these modules to other ranks."""
        modules = list(modules)
        self._skipped.update(modules)
        prefixes = tuple(f"{module}." for module in modules)
        if prefixes:
            # This spares most names a comparison with each of hundreds of experts.
            common = os.path.commonprefix(prefixes)  # noqa: RUF071
            names = [name for name in self._unread if name.startswith(common) and name.startswith(prefixes)]
            self.skip(*names)

    def alias(self, name: str, same_as: str) -> None:
        """Let an update give a tensor under a second name."""
        self._renamer.aliases[name] = same_as

    def source(self, load: Callable[[], Loaded_co]) -> Source[Loaded_co]:
        """Call `load`, and note which tensors it reads. The caller gives `weights` a writer for them."""
        self._noted = []
        loaded = load()
        source = Source(loaded, tuple(self._noted), load)
        self._noted = None
        return source

    @contextlib.contextmanager
    def unnoted(self) -> Iterator[None]:
        """What is read meanwhile does not count among the tensors of the current `source`."""
        noted = self._noted
        self._noted = []
        yield
        self._noted = noted

    def keep(self, load: Callable[[], Tensor]) -> Tensor:
        """Return what `load` makes of stored tensors. An update of those makes it again, in place."""
        if self._noted is not None:  # it is only a step towards something else
            return load()
        source = self.source(load)
        self.keep_parts([source], [source.loaded])
        return source.loaded

    def keep_stacked(self, loads: Iterable[Callable[[], Tensor]]) -> Tensor:
        """Like `keep`, for a stack of tensors that can each be updated alone."""
        sources = [self.source(load) for load in loads]
        stacked = torch.stack([source.loaded for source in sources])
        self.keep_parts(sources, stacked.unbind())
        return stacked

    def keep_parts(self, sources: Iterable[Source[Tensor]], places: Iterable[Tensor]) -> None:
        """Have updates reach copies of what the sources have loaded."""
        for source, place in zip(sources, places, strict=True):
            self.weights.add(Writer(source.names, functools.partial(_copy, place, source.load)), [place])

    def load(self, name: str, *shape: int, dtype: torch.dtype | None = None, part: Part = whole) -> Tensor:
        """Return a float tensor, by default in the model's dtype."""
        return self.keep(lambda: self.load_stack([name], *shape, dtype=dtype, part=part)[0])

    def load_stack(
        self, names: list[str], *shape: int, dtype: torch.dtype | None = None, part: Part = whole
    ) -> Tensor:  # [num_names, *part's shape]
        """Return float tensors that are stored alike, by default in the model's dtype."""
        dtype = dtype or self.dtype
        if not self.is_dummy or self.has(names[0]):
            return self.read_stack(names, None, *shape, part=part).to(dtype)
        return torch.stack([part(self._make_up(name, shape, dtype)) for name in names])

    def _make_up(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """A vector is all ones. A matrix is random, seeded by its name so that all ranks make up the same."""
        self._note(name, Form(shape, None))
        tensor = torch.ones(shape, device=self.device, dtype=dtype)
        if len(shape) > 1:
            generator = torch.Generator(self.device).manual_seed(zlib.crc32(name.encode()))
            tensor.normal_(0, shape[1] ** -0.5, generator=generator)
        return tensor

    def read(self, name: str, dtype: torch.dtype | None, *shape: int | None, part: Part = whole) -> Tensor:
        """Return a copy of a tensor as it is stored, which must be of this dtype and shape.

        A dtype of None allows any float of 16 bits or more, a size of None any size, and no shape any shape.
        """
        return self.read_stack([name], dtype, *shape, part=part)[0]

    def read_stack(
        self, names: list[str], dtype: torch.dtype | None, *shape: int | None, part: Part = whole
    ) -> Tensor:  # [num_names, *part's shape]
        """Like `read`, for tensors that are stored alike."""
        stored = [self._claim(name) for name in names]
        assert len({(tensor.dtype, tensor.shape) for tensor in stored}) == 1
        tensors = read_all(stored)
        _check_tensor(names[0], tensors[0], dtype, shape)
        self._progress.update(len(tensors) * tensors[0].numel())
        return self._uploader.stack([part(tensor) for tensor in tensors])

    def _claim(self, name: str) -> StoredTensor:
        stored = self._unread.pop(name, None)
        if stored is None:
            raise ConfigError(f"The checkpoint lacks the tensor {name}, which its config.json calls for.")
        self._note(name, Form(stored.shape, stored.packed_dtype))
        return stored

    def _note(self, name: str, form: Form) -> None:
        self.weights.forms[name] = form
        if self._noted is not None:
            self._noted.append(name)

    def _is_unused(self, name: str) -> bool:
        modules = itertools.accumulate(name.split("."), lambda module, child: f"{module}.{child}")
        return not self._skipped.isdisjoint(modules) or bool(_HARMLESS.search(name))

    def _run_writers(self, writers: list[Writer], tensors: Tensors) -> None:
        self._uploader = Uploader(self.device)
        try:
            for writer in writers:
                self._unread = {name: tensors[name] for name in writer.names}
                self._noted = []
                writer.write()
        finally:
            self._unread = {}
            self._uploader.close()
            close_files()

    def finish(self) -> None:
        """Refuse a checkpoint with tensors that no layer asked for: it is not the model that was built."""
        self._progress.close()
        self._uploader.close()
        close_files()
        if extra := [name for name in self._unread if not _HARMLESS.search(name)]:
            raise ConfigError(
                f"The checkpoint holds {len(extra)} tensors that its config.json has no place for, such as {extra[0]}."
            )
