"""What a model will take on one rank, from its config alone. The engine's own layers are built, without memory."""

import contextlib
import math
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tokenmill.cli.doctor.activations import Block, blocks_of, mlp_block
from tokenmill.core.config import EngineConfig
from tokenmill.core.model_files import fetch
from tokenmill.images.processors import has_processor
from tokenmill.kernels.collectives import Group
from tokenmill.kernels.interface import Kernels
from tokenmill.models.blueprint import Blueprint
from tokenmill.models.built_in import Description, read_description
from tokenmill.models.cache_plan import CachePlan, plan_cache, plan_plain_cache
from tokenmill.models.decoder import Decoder
from tokenmill.models.families import describe
from tokenmill.models.layers.decoder_layer import load_layer
from tokenmill.models.loading.loader import Loader
from tokenmill.models.loading.weights import Form
from tokenmill.models.rope import rope_tables
from tokenmill.models.sharding import Shard
from tokenmill.models.spec import DecoderSpec, Names, NotBuiltInError
from tokenmill.models.vision.load import build_tower, wants_tower

META = torch.device("meta")


@dataclass(frozen=True)
class Footprint:
    form: str  # how it runs, in words
    weight_bytes: int
    cache_plan: CachePlan
    vocab_size: int
    hidden_size: int
    blocks: list[Block]
    has_experts: bool = False
    is_causal: bool = True
    can_quantize: bool = False
    takes: str = "text"
    tower_bytes: int = 0  # among the weights
    feature_width: int = 0  # of an image's token


def measure(config: EngineConfig, blueprint: Blueprint, dtype: torch.dtype) -> list[Footprint]:
    """Measure a rank of each stage."""
    if not config.uses_transformers:
        with contextlib.suppress(NotBuiltInError):
            description = read_description(config, describe)
            rope_tables(description.spec, 1)  # a scaling may rule the family out
            layer_bytes: dict[Hashable, int] = {}
            stages = range(config.parallelism.pipeline)
            return [_built_in(config, description, dtype, stage, layer_bytes) for stage in stages]
    return [_through_transformers(config, blueprint, dtype)]


def _built_in(
    config: EngineConfig, description: Description, dtype: torch.dtype, stage: int, layer_bytes: dict[Hashable, int]
) -> Footprint:
    """In `layer_bytes`, one layer of each kind stands for the rest: all of DeepSeek's experts would take minutes."""
    spec = description.spec
    quantization = description.quantization
    layout = config.parallelism
    place = _one_of(layout.tensor), _one_of(layout.pipeline, stage), layout.splits_experts, _one_of(layout.lanes)
    shard = Shard(*place)
    bare = _WithoutLayers(*place)
    loader = _ShapeLoader(None, spec.names, META, dtype, quantization, show_progress=False, shard=bare)
    _, num_bytes = _weigh(Decoder, Kernels(), loader, replace(spec, windows=(), embedding_scale=None), [])
    held = shard.layers(spec)
    for index in held:
        own = spec.of_layer(index)
        kind = spec.has_experts(index), spec.is_recurrent(index), own.head_dim, own.kv_parts, own.has_index_keys
        if kind not in layer_bytes:
            _, layer_bytes[kind] = _weigh(load_layer, Kernels(), loader, spec, index, [torch.empty(0)])
        num_bytes += layer_bytes[kind]
    has_tower = wants_tower(config, description)
    tower_bytes = 0
    if has_tower and shard.is_first:
        tower_loader = _ShapeLoader(None, Names(), META, dtype, None, show_progress=False)
        build_tower(config, description, Kernels(), tower_loader)
        tower_bytes = tower_loader.num_elements * dtype.itemsize
    return Footprint(
        form=f"a built-in family, {quantization.method if quantization else 'not quantized'}",
        weight_bytes=num_bytes + tower_bytes,
        cache_plan=plan_cache(spec, shard, held),
        vocab_size=spec.vocab_size,
        hidden_size=spec.hidden_size,
        blocks=blocks_of(spec, held, layout),
        has_experts=spec.experts is not None,
        is_causal=not spec.is_encoder,
        can_quantize=quantization is None,
        takes="text and images" if has_tower else "text",
        tower_bytes=tower_bytes,
        feature_width=spec.hidden_size * (1 + spec.vision.num_deepstack) if has_tower and spec.vision else 0,
    )


def _through_transformers(config: EngineConfig, blueprint: Blueprint, dtype: torch.dtype) -> Footprint:
    from tokenmill.models.fallback.config import read_config  # this import takes seconds

    sizes = []

    def note_and_stop(num_bytes: int) -> None:
        sizes.append(num_bytes)
        raise InterruptedError

    with contextlib.suppress(InterruptedError):
        blueprint.build(Kernels(), META, dtype, note_and_stop)
    # The engine learns the cache's shape by running the model. Most configs state it.
    model_config = read_config(fetch(config.source), config)
    text = model_config.get_text_config()
    may_see = config.max_images and hasattr(model_config, "vision_config") and has_processor(config.source)
    num_kv_heads = getattr(text, "num_key_value_heads", None) or text.num_attention_heads
    head_dim = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
    return Footprint(
        form="through transformers' modules, without CUDA graphs",
        weight_bytes=sizes[0],
        cache_plan=plan_plain_cache(text.num_hidden_layers, num_kv_heads, head_dim),
        vocab_size=text.vocab_size,
        hidden_size=text.hidden_size,
        blocks=[mlp_block(text.hidden_size, 4 * text.hidden_size)],
        takes="text, and images if they pass a check at the start" if may_see else "text",
        feature_width=text.hidden_size if may_see else 0,
    )


class _WithoutLayers(Shard):
    def layers(self, spec: DecoderSpec) -> range:
        return range(0)


def _one_of(size: int, rank: int = 0) -> Group:
    group = Group()
    group.rank = rank
    group.size = size
    return group


class _ShapeLoader(Loader):
    num_elements = 0  # that it was asked for

    def _make_up(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        self._note(name, Form(shape, None))
        self.num_elements += math.prod(shape)
        return torch.empty(shape, dtype=dtype, device=META)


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
    recorder = _Recorder()
    with recorder:
        made = make(*arguments)
    tensors = (reference() for reference in recorder.made)
    storages = {tensor.untyped_storage() for tensor in tensors if tensor is not None}
    return made, sum(storage.nbytes() for storage in storages)
