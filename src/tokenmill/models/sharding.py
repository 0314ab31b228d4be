"""Which part of a model each rank holds."""

import math
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from tokenmill.core.config import Parallelism
from tokenmill.core.errors import ConfigError
from tokenmill.kernels.collectives import Group
from tokenmill.kernels.recurrence import DeltaShape
from tokenmill.kernels.weights import MIN_GROUP_SIZE
from tokenmill.models.spec import DecoderSpec

# An MLP is split at multiples of one of these widths, the first that suits.
_QUANTIZED_UNITS = (128, MIN_GROUP_SIZE)
_DENSE_UNITS = (*_QUANTIZED_UNITS, 8, 1)
_MIN_UNITS_IF_UNEVEN = 8  # for each rank, so that one unit more is a small imbalance


@dataclass(frozen=True)
class WeightSlice:
    """One rank's part of a [num_outputs, num_inputs] matrix."""

    num_outputs: int
    num_inputs: int
    rows: tuple[range, ...]  # several, where one tensor stores several projections
    columns: range

    @property
    def num_rows(self) -> int:
        return sum(len(rows) for rows in self.rows)

    @property
    def with_all_columns(self) -> "WeightSlice":
        return replace(self, columns=range(self.num_inputs))

    def take(self, matrix: Tensor, packed_rows: int = 1, packed_columns: int = 1) -> Tensor:
        """Return this slice of a matrix, or of each in a stack. An element may pack several rows or columns."""
        if len(self.columns) < self.num_inputs:
            start = self.columns.start // packed_columns
            stop = self.columns.stop // packed_columns
            matrix = matrix[..., start:stop]
        return self.take_rows(matrix, packed_rows)

    def take_rows(self, tensor: Tensor, packed: int = 1) -> Tensor:
        """Return this slice's rows of a vector, of a matrix, or of each matrix in a stack."""
        if self.rows == (range(self.num_outputs),):
            return tensor
        dim = max(tensor.ndim - 2, 0)
        bounds = [(rows.start // packed, rows.stop // packed) for rows in self.rows]
        parts = [tensor.narrow(dim, start, stop - start) for start, stop in bounds]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim)

    def take_groups(self, matrix: Tensor) -> Tensor:
        """Like `take`, for a matrix with a column for each group of inputs, such as its scales.

        If the slice starts or ends inside a group, every group is split into smaller ones that repeat its value.
        """
        group_size = self.num_inputs // matrix.shape[-1]
        start = self.columns.start
        stop = self.columns.stop
        is_within_one_group = start // group_size == (stop - 1) // group_size
        new_group_size = stop - start if is_within_one_group else math.gcd(group_size, start, stop)
        groups = torch.arange(start, stop, new_group_size, device=matrix.device) // group_size
        return self.take_rows(matrix).index_select(-1, groups)


def slice_of(num_outputs: int, num_inputs: int, rows: range | None = None, columns: range | None = None) -> WeightSlice:
    """Return a slice of a [num_outputs, num_inputs] matrix. By default, it is the whole."""
    return WeightSlice(
        num_outputs=num_outputs,
        num_inputs=num_inputs,
        rows=(rows or range(num_outputs),),
        columns=columns or range(num_inputs),
    )


def stack_slices(slices: list[WeightSlice]) -> WeightSlice:
    """Return the slice of one tensor that stores these matrices under each other."""
    all_rows: list[range] = []
    offset = 0
    for weight_slice in slices:
        all_rows += [range(offset + rows.start, offset + rows.stop) for rows in weight_slice.rows]
        offset += weight_slice.num_outputs
    return replace(slices[0], num_outputs=offset, rows=tuple(all_rows))


@dataclass(frozen=True)
class Shard:
    """One rank's place among all ranks."""

    tensor: Group = field(default_factory=Group)  # the ranks that split each layer
    stages: Group = field(default_factory=Group)  # the ranks that hold the same part of the other layers
    splits_experts: bool = False
    lanes: Group = field(default_factory=Group)  # the ranks that hold the same part of all but the experts

    @property
    def is_first(self) -> bool:
        return self.stages.rank == 0

    @property
    def is_last(self) -> bool:
        return self.stages.rank == self.stages.size - 1

    def least(self, numbers: list[int], device: torch.device) -> list[int]:
        """Return the minimum of each number over all ranks, whose devices may differ."""
        for group in (self.tensor, self.stages, self.lanes):
            by_rank = group.exchange(numbers, device)
            numbers = [min(values) for values in zip(*by_rank, strict=True)]
        return numbers

    def layers(self, spec: DecoderSpec) -> range:
        """Return this stage's layers. Rounding up gives the last stage, which also has the head, the fewest."""
        num_stages = self.stages.size
        if spec.indexer and spec.indexer.shared_layers:
            bounds = _stage_bounds(_layers_with_indexers(spec), spec.num_layers, num_stages)
            return range(bounds[self.stages.rank], bounds[self.stages.rank + 1])

        def first_layer(stage: int) -> int:
            even = math.ceil(spec.num_layers * stage / num_stages)
            if stage in (0, num_stages):
                return even
            return min(even, math.ceil(_last_stage_start(spec) * stage / (num_stages - 1)))

        return range(first_layer(self.stages.rank), first_layer(self.stages.rank + 1))

    def share(self, count: int, size: int = 1) -> range:
        """Return this rank's indices into `count` units of `size` each. Ranks that outnumber the units hold copies."""
        start = count * self.tensor.rank // self.tensor.size
        stop = max(count * (self.tensor.rank + 1) // self.tensor.size, start + 1)
        return range(start * size, stop * size)

    def share_of_experts(self, count: int) -> range:
        index = self.lanes.rank * self.tensor.size + self.tensor.rank
        num_ranks = self.lanes.size * self.tensor.size
        return range(count * index // num_ranks, count * (index + 1) // num_ranks)

    def share_of_width(self, width: int, is_quantized: bool) -> range:
        """Split an MLP, unevenly if that keeps quantized groups whole."""
        candidates = _QUANTIZED_UNITS if is_quantized else _DENSE_UNITS
        units = [unit for unit in candidates if width % unit == 0]
        for unit in units:
            count = width // unit
            if count % self.tensor.size == 0 or count >= _MIN_UNITS_IF_UNEVEN * self.tensor.size:
                return self.share(count, unit)
        smallest = min(units, default=width)
        return self.share(width // smallest, smallest)


def check_split(spec: DecoderSpec, is_quantized: bool, parallelism: Parallelism) -> None:
    """Refuse parallel sizes that cannot split this model."""
    if parallelism.pipeline > spec.num_layers:
        raise ConfigError(f"pipeline_parallel_size must be at most the model's {spec.num_layers} layers.")
    if parallelism.pipeline > (max_stages := _last_stage_start(spec) + 1):
        raise ConfigError(
            f"pipeline_parallel_size must be at most {max_stages}: this model's last layers share a cache, "
            "so one stage must hold them all."
        )
    if spec.indexer and parallelism.pipeline > (max_stages := len(_layers_with_indexers(spec))):
        raise ConfigError(f"pipeline_parallel_size must be at most {max_stages}: a stage starts with an indexer.")
    num_holders = parallelism.lanes * parallelism.tensor
    if spec.experts and parallelism.lanes > 1 and num_holders > spec.experts.routing.num_experts:
        raise ConfigError(
            f"With enable_expert_parallel, data_parallel_size times tensor_parallel_size must be at most the model's "
            f"{spec.experts.routing.num_experts} experts."
        )
    unit = MIN_GROUP_SIZE if is_quantized else 1
    max_size = _max_mlp_ranks(spec, unit, parallelism.splits_experts)
    kv_head_counts = {spec.of_layer(layer).num_kv_heads for layer in range(spec.num_layers)}
    value_dim = spec.latent.value_dim if spec.latent else spec.head_dim

    def can_split(size: int) -> bool:
        if size == 1:
            return True
        splits_heads = spec.num_heads % size == 0
        splits_or_copies_kv_heads = all(count % size == 0 or size % count == 0 for count in kv_head_counts)
        keeps_groups_whole = spec.num_heads // size * value_dim % unit == 0  # in the output projection
        splits_state = spec.delta_net is None or _can_split_state(spec.delta_net.shape, size, unit)
        return splits_heads and splits_state and splits_or_copies_kv_heads and keeps_groups_whole and size <= max_size

    if not can_split(parallelism.tensor):
        sizes = ", ".join(str(size) for size in range(1, spec.num_heads + 1) if can_split(size))
        raise ConfigError(
            f"tensor_parallel_size={parallelism.tensor} cannot split this model, with its {spec.num_heads} heads and "
            f"{spec.num_kv_heads} KV heads. These sizes can: {sizes}. pipeline_parallel_size takes any other factor."
        )


def _last_stage_start(spec: DecoderSpec) -> int:
    """Return the latest layer at which a stage may start, so that none parts a borrower from its lender."""
    lenders = (spec.lender_of(layer) for layer in range(spec.num_layers))
    return min((lender for lender in lenders if lender is not None), default=spec.num_layers - 1)


def _stage_bounds(starts: list[int], num_layers: int, num_stages: int) -> list[int]:
    """Start each stage as near to its even place as `starts` allow, leaving one for each later stage."""
    bounds = [0]
    for stage in range(1, num_stages):
        allowed = [start for start in starts[: len(starts) - (num_stages - 1 - stage)] if start > bounds[-1]]
        bounds.append(min((abs(start * num_stages - num_layers * stage), start) for start in allowed)[1])
    return [*bounds, num_layers]


def _layers_with_indexers(spec: DecoderSpec) -> list[int]:
    return [layer for layer in range(spec.num_layers) if spec.of_layer(layer).has_index_keys]


def _can_split_state(shape: DeltaShape, size: int, unit: int) -> bool:
    return shape.num_key_heads % size == 0 and shape.num_value_heads // size * shape.value_dim % unit == 0


def _max_mlp_ranks(spec: DecoderSpec, unit: int, splits_experts: bool) -> int:
    """Return how many ranks can each get at least `unit` of every MLP's width, or a whole expert."""
    experts = spec.experts
    if experts is None:
        return spec.intermediate_size // unit
    limits = [experts.routing.num_experts if splits_experts else experts.width // unit]
    if experts.shared_width:
        limits.append(experts.shared_width // unit)
    has_dense_layers = experts.is_beside_mlp or not experts.layers.issuperset(range(spec.num_layers))
    if has_dense_layers:
        limits.append(spec.intermediate_size // unit)
    return min(limits)
