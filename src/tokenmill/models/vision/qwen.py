"""The towers of Qwen2.5-VL, and of Qwen3-VL and Qwen3.5. They take images of any size, many at once."""

import itertools
import math
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tokenmill.core.images import Image
from tokenmill.kernels.attention_settings import AttentionSettings
from tokenmill.kernels.attention_work import Items
from tokenmill.kernels.batch import Batch
from tokenmill.kernels.interface import Kernels
from tokenmill.kernels.transfer import upload
from tokenmill.models.families.reading import read_size
from tokenmill.models.formats import load_dense
from tokenmill.models.loading.hf_config import HfConfig
from tokenmill.models.loading.loader import Loader
from tokenmill.models.sight import on_host

_EPS = 1e-6
_ROPE_THETA = 10000.0
_ALIGNMENT = 16  # heads and MLPs are padded with zeros to a multiple of this, which the tensor cores want
_REHEARSED_SIDE = 32  # in tokens. Memory grows with the number of patches, however they are dealt to images


class _Linear(NamedTuple):
    weight: Tensor
    bias: Tensor

    @classmethod
    def load(
        cls,
        loader: Loader,
        names: list[str],
        num_outputs: int,
        num_inputs: int,
        output_run: int = 0,
        input_run: int = 0,
    ) -> "_Linear":
        """Join projections of one input. Each run of this many outputs or inputs is padded with zeros."""

        def load_bias(name: str) -> Tensor:
            bias = loader.load(f"{name}.bias", num_outputs)
            return _padded(bias, output_run) if output_run else bias

        def load_weight(name: str) -> Tensor:
            weight = load_dense(loader, name, num_outputs, num_inputs)
            weight = _padded(weight.T, output_run).T if output_run else weight
            return _padded(weight, input_run) if input_run else weight

        bias = loader.keep_stacked([partial(load_bias, name) for name in names])
        weight = loader.keep_stacked([partial(load_weight, name) for name in names])
        return cls(weight.flatten(0, 1), bias.flatten())

    def __call__(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight, self.bias)


class _Norm:
    def __init__(self, kernels: Kernels, loader: Loader, name: str, size: int, is_rms: bool) -> None:
        self._kernels = kernels
        self._weight = loader.load(f"{name}.weight", size)
        self._bias = None if is_rms else loader.load(f"{name}.bias", size)

    def __call__(self, residual: Tensor, update: Tensor | None = None) -> Tensor:
        """Add `update` to `residual` in place. A norm of joined patches views it in wider rows."""
        width = len(self._weight)
        update = None if update is None else update.view(-1, width)
        return self._kernels.add_and_normalise(residual.view(-1, width), update, self._weight, self._bias, _EPS)


class _Block:
    def __init__(self, kernels: Kernels, loader: Loader, name: str, config: HfConfig, is_gated: bool) -> None:
        size = config["hidden_size"]
        width = config["intermediate_size"]
        head_dim = size // config["num_heads"]
        self._kernels = kernels
        self._is_gated = is_gated
        self._settings = AttentionSettings(scale=head_dim**-0.5, is_causal=False)
        self._attention_norm = _Norm(kernels, loader, f"{name}.norm1", size, is_rms=is_gated)
        self._qkv = _Linear.load(loader, [f"{name}.attn.qkv"], 3 * size, size, output_run=head_dim)
        self._output = _Linear.load(loader, [f"{name}.attn.proj"], size, size, input_run=head_dim)
        self._mlp_norm = _Norm(kernels, loader, f"{name}.norm2", size, is_rms=is_gated)
        *firsts, second = ("gate_proj", "up_proj", "down_proj") if is_gated else ("linear_fc1", "linear_fc2")
        self._up = _Linear.load(loader, [f"{name}.mlp.{first}" for first in firsts], width, size, output_run=width)
        self._down = _Linear.load(loader, [f"{name}.mlp.{second}"], size, width, input_run=width)

    def __call__(self, residual: Tensor, update: Tensor, cos_sin: Tensor, cache: Tensor, batch: Batch) -> Tensor:
        kernels = self._kernels
        qkv = self._qkv(self._attention_norm(residual, update)).view(len(residual), -1, cache.shape[3])
        queries = kernels.rotate_and_cache(qkv, cache, cos_sin, batch, self._settings)
        attended = self._output(kernels.attend(queries, cache, batch, self._settings).flatten(1))
        inner = self._up(self._mlp_norm(residual, attended))
        return self._down(kernels.activate(inner, "silu" if self._is_gated else "gelu_tanh", self._is_gated))


class _Merger(NamedTuple):
    """Makes one token of each square of patches."""

    norm: _Norm
    up: _Linear
    down: _Linear

    def __call__(self, states: Tensor) -> Tensor:
        return self.down(functional.gelu(self.up(self.norm(states).view(-1, self.up.weight.shape[1]))))


class _Layout(NamedTuple):
    """One image's patches, in the order in which the blocks take them: by windows, if the tower has those."""

    tokens: np.ndarray  # each token's place in the image, row by row
    places: np.ndarray  # [num_patches, 2]: row and column
    window_sizes: list[int]


class QwenTower:
    def __init__(self, kernels: Kernels, loader: Loader, config: HfConfig, has_windows: bool) -> None:
        size = read_size(config, "hidden_size")
        patch_size = read_size(config, "patch_size")
        self._kernels = kernels
        self._device = loader.device
        self._merged_side = read_size(config, "spatial_merge_size", 2)
        self._num_heads = read_size(config, "num_heads")
        self._head_dim = size // self._num_heads
        # The tower takes frames in pairs, and a still picture is both.
        patch_shape = (size, 3, read_size(config, "temporal_patch_size", 2), patch_size, patch_size)
        load_frames = partial(loader.load, "visual.patch_embed.proj.weight", *patch_shape, dtype=torch.float32)
        self._patch_weight = loader.keep(lambda: load_frames().sum(2).flatten(1).to(loader.dtype))
        self._patch_bias = None if has_windows else loader.load("visual.patch_embed.proj.bias", size)
        self._blocks = [
            _Block(kernels, loader, f"visual.blocks.{index}", config, is_gated=has_windows)
            for index in range(read_size(config, "depth"))
        ]
        joined_size = size * self._merged_side**2

        def load_merger(name: str, norm_size: int) -> _Merger:
            norm, up, down = ("ln_q", "mlp.0", "mlp.2") if has_windows else ("norm", "linear_fc1", "linear_fc2")
            return _Merger(
                _Norm(kernels, loader, f"visual.{name}.{norm}", norm_size, is_rms=has_windows),
                _Linear.load(loader, [f"visual.{name}.{up}"], joined_size, joined_size),
                _Linear.load(loader, [f"visual.{name}.{down}"], read_size(config, "out_hidden_size"), joined_size),
            )

        self._merger = load_merger("merger", size)
        self._deepstack = {
            block: load_merger(f"deepstack_merger_list.{index}", joined_size)
            for index, block in enumerate(config.get("deepstack_visual_indexes") or ())
        }
        self._window_side = None  # in tokens
        self._windowed_blocks: set[int] = set()
        self._position_grid = None
        if has_windows:
            self._window_side = read_size(config, "window_size", 112) // patch_size // self._merged_side
            self._windowed_blocks = set(range(len(self._blocks))) - set(config["fullatt_block_indexes"])
        else:
            side = math.isqrt(read_size(config, "num_position_embeddings", 2304))
            table = loader.load("visual.pos_embed.weight", side**2, size, dtype=torch.float32)
            self._position_grid = table.view(1, side, side, size).permute(0, 3, 1, 2)

    def encode(self, images: list[Image]) -> list[Tensor]:
        grids = [on_host(image.inputs["grid"], torch.device("cpu")).tolist() for image in images]
        return self._encode([self._pixels_of(image) for image in images], grids)

    def rehearse(self, num_tokens: int) -> None:
        side = _REHEARSED_SIDE * self._merged_side
        pixels = self._patch_weight.new_zeros(side**2, self._patch_weight.shape[1])
        count = math.ceil(num_tokens / _REHEARSED_SIDE**2)
        self._encode([pixels] * count, [[side, side]] * count)

    def _pixels_of(self, image: Image) -> Tensor:  # [num_patches, 3 * patch_size ** 2]
        """Pixels travel as bytes, and are normalised here."""
        patches, scales, offsets = (
            on_host(image.inputs[name], self._device).to(self._device, non_blocking=True)
            for name in ("patches", "scales", "offsets")
        )
        return torch.addcmul(offsets[:, None], patches, scales[:, None]).flatten(1).to(self._patch_weight.dtype)

    def _encode(self, pixels: list[Tensor], grids: list[list[int]]) -> list[Tensor]:
        layouts = [self._lay_out(*grid) for grid in grids]
        num_tokens = [len(layout.tokens) for layout in layouts]
        firsts = itertools.accumulate(num_tokens, initial=0)
        order = np.concatenate([first + layout.tokens for first, layout in zip(firsts, layouts, strict=False)])
        tokens = self._upload(order)
        places = self._upload(np.concatenate([layout.places for layout in layouts]))

        patches = torch.cat(pixels)
        patches = patches.view(len(tokens), -1)[tokens].view_as(patches)
        residual = functional.linear(patches, self._patch_weight, self._patch_bias)
        update = self._embed_positions(grids, places, residual)
        cos_sin = self._rope_table(places)
        cache = residual.new_empty(len(residual), 2, self._num_heads, _aligned(self._head_dim))
        by_image = self._batch([len(layout.places) for layout in layouts], cache)
        by_window = by_image
        if self._window_side:
            by_window = self._batch([size for layout in layouts for size in layout.window_sizes], cache)
        deeper = []
        for index, block in enumerate(self._blocks):
            update = block(residual, update, cos_sin, cache, by_window if index in self._windowed_blocks else by_image)
            if index in self._deepstack:
                deeper.append(self._deepstack[index](residual + update))
        features = torch.stack([self._merger(residual + update), *deeper], dim=1)
        # Each image gets memory of its own, since they are let go one by one.
        return [features[own] for own in self._upload(np.argsort(order)).split(num_tokens)]

    def _lay_out(self, height: int, width: int) -> _Layout:
        side = self._merged_side
        tokens = np.arange(height * width // side**2)
        rows, columns = divmod(tokens, width // side)
        window_sizes = []
        if self._window_side:
            windows = rows // self._window_side * width + columns // self._window_side
            tokens = np.argsort(windows, kind="stable")
            window_sizes = (np.unique(windows, return_counts=True)[1] * side**2).tolist()
        corners = np.stack([rows, columns], axis=1)[tokens] * side
        places = corners[:, None] + np.array(list(np.ndindex(side, side)))
        return _Layout(tokens, places.reshape(-1, 2), window_sizes)

    def _embed_positions(self, grids: list[list[int]], places: Tensor, like: Tensor) -> Tensor:
        """A learned grid is stretched over each image."""
        if self._position_grid is None:
            return torch.zeros_like(like)
        embeds = []
        for grid, own in zip(grids, places.split([math.prod(grid) for grid in grids]), strict=True):
            stretched = functional.interpolate(self._position_grid, grid, mode="bilinear", align_corners=True)
            embeds.append(stretched[0].permute(1, 2, 0)[own[:, 0], own[:, 1]].to(like.dtype))
        return torch.cat(embeds)

    def _rope_table(self, places: Tensor) -> Tensor:  # [num_patches, head_dim]
        """Half of the pairs turn with the row, and half with the column."""
        exponents = torch.arange(0, self._head_dim // 2, 2, device=self._device) / (self._head_dim // 2)
        angles = (places[:, :, None] / _ROPE_THETA**exponents).flatten(1)
        return torch.cat([angles.cos(), angles.sin()], dim=1)

    def _batch(self, sizes: list[int], cache: Tensor) -> Batch:
        """Return a step in which runs of patches of these sizes each attend among themselves."""
        counts = np.array(sizes, np.int32)
        ends = np.cumsum(counts, dtype=np.int32)
        slots = torch.arange(len(cache), dtype=torch.int32, device=self._device)
        given = {"slots": slots, "positions": slots}
        if work := self._kernels.attention_work(self._num_heads, cache, cache.dtype):
            items = Items(np.arange(len(sizes), dtype=np.int32), ends - counts, counts, np.zeros_like(counts))
            given["prefill_work"] = self._upload(work.prefill(items))
        blocks = self._upload(ends - counts)[:, None] + slots[: max(sizes)]
        return Batch.bare(blocks, slots.new_zeros(len(sizes)), self._upload(ends), **given)

    def _upload(self, array: np.ndarray) -> Tensor:
        return upload(array, self._device)


def _aligned(size: int) -> int:
    return math.ceil(size / _ALIGNMENT) * _ALIGNMENT


def _padded(tensor: Tensor, size: int) -> Tensor:
    """Pad each run of `size` along the last axis."""
    return functional.pad(tensor.unflatten(-1, (-1, size)), (0, _aligned(size) - size)).flatten(-2)
