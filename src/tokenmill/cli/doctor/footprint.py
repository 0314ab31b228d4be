"""What a model will take on one rank, from its config alone. The engine's own layers are built, without memory."""

import contextlib
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tokenmill.core.config import EngineConfig
from tokenmill.core.model_files import fetch
from tokenmill.kernels.collectives import Group
from tokenmill.kernels.interface import Kernels
from tokenmill.models.base import SlotShape
from tokenmill.models.blueprint import Blueprint
from tokenmill.models.decoder import Decoder, Layer
from tokenmill.models.families import describe
from tokenmill.models.hf_config import read_hf_config
from tokenmill.models.loader import Loader, Part
from tokenmill.models.quantization import SIDE_FILES, read_quantization
from tokenmill.models.rope import rope_tables
from tokenmill.models.sharding import Shard
from tokenmill.models.spec import NotBuiltInError

META = torch.device("meta")


@dataclass(frozen=True)
class Footprint:
    form: str  # how it runs, in words
    weight_bytes: int
    slot_shapes: list[SlotShape]
    vocab_size: int
    hidden_size: int
    mlp_width: int
    is_causal: bool = True
    can_quantize: bool = False


def measure(config: EngineConfig, blueprint: Blueprint, dtype: torch.dtype) -> Footprint:
    """Measure the first rank, which has the most layers."""
    if not config.uses_transformers:
        with contextlib.suppress(NotBuiltInError):
            return _built_in(config, dtype)
    return _through_transformers(config, blueprint, dtype)


def _built_in(config: EngineConfig, dtype: torch.dtype) -> Footprint:
    folder = fetch(config.source, ("config.json", *SIDE_FILES))
    hf_config = read_hf_config(folder, config.hf_overrides)
    spec, quantization = describe(hf_config), read_quantization(folder, hf_config, config.quantization)
    rope_tables(spec, 1)  # a scaling may rule the family out
    layout = config.parallelism
    shard = Shard(_first_of(layout.tensor), _first_of(layout.pipeline), layout.splits_experts)
    loader = _ShapeLoader(None, spec.names, META, dtype, quantization, show_progress=False, shard=shard)
    without_layers = replace(spec, windows=(), embedding_scale=None)
    _, num_bytes = _weigh(Decoder, Kernels(), loader, without_layers, [])
    # One layer of each kind stands for the rest: all of DeepSeek's experts would take minutes.
    held = shard.layers(spec.num_layers)
    sparse = [index for index in held if spec.experts and index in spec.experts.layers]
    slot_shapes: list[SlotShape] = []
    for kind in filter(None, [sparse, [index for index in held if index not in sparse]]):
        layer, layer_bytes = _weigh(Layer, Kernels(), loader, spec, kind[0], [torch.empty(0)])
        num_bytes += layer_bytes * len(kind)
        slot_shapes += [layer.attention.slot_shape] * len(kind)
    width = spec.intermediate_size // layout.tensor
    form = f"a built-in family, {quantization.method if quantization else 'not quantized'}"
    sizes = spec.vocab_size, spec.hidden_size, width
    return Footprint(form, num_bytes, slot_shapes, *sizes, not spec.is_encoder, quantization is None)


def _through_transformers(config: EngineConfig, blueprint: Blueprint, dtype: torch.dtype) -> Footprint:
    from tokenmill.models.transformers_config import read_config  # this import takes seconds

    sizes = []

    def note_and_stop(num_bytes: int) -> None:
        sizes.append(num_bytes)
        raise InterruptedError

    with contextlib.suppress(InterruptedError):
        blueprint.build(Kernels(), META, dtype, note_and_stop)
    # The engine learns the cache's shape by running the model. Most configs state it.
    text = read_config(fetch(config.source), config).get_text_config()
    hidden, heads = text.hidden_size, text.num_attention_heads
    slot = 2, getattr(text, "num_key_value_heads", None) or heads, getattr(text, "head_dim", None) or hidden // heads
    form = "through transformers' modules, without CUDA graphs"
    return Footprint(form, sizes[0], [slot] * text.num_hidden_layers, text.vocab_size, hidden, 4 * hidden)


def _first_of(size: int) -> Group:
    group = Group()
    group.size = size
    return group


class _ShapeLoader(Loader):
    def load(self, name: str, *shape: int, dtype: torch.dtype | None = None, part: Part = torch.detach) -> Tensor:
        return part(torch.empty(shape, dtype=dtype or self.dtype, device=META)).clone()


class _Recorder(TorchFunctionMode):
    def __init__(self) -> None:
        self.made: list[weakref.ref[Tensor]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        results = result if isinstance(result, tuple) else [result]
        self.made += [weakref.ref(each) for each in results if isinstance(each, Tensor)]
        return result


def _weigh(make: Callable[..., Any], *arguments: Any) -> tuple[Any, int]:
    """Return what `make` makes, and the bytes of the tensors that it keeps."""
    with (recorder := _Recorder()):
        made = make(*arguments)
    storages = {tensor.untyped_storage() for each in recorder.made if (tensor := each()) is not None}
    return made, sum(storage.nbytes() for storage in storages)
