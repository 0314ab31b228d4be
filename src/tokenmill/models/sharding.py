"""Which part of a model each rank holds."""

import math
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from tokenmill.core.config import Parallelism
from tokenmill.core.errors import ConfigError
from tokenmill.kernels.collectives import Group
from tokenmill.kernels.weights import MIN_GROUP_SIZE
from tokenmill.models.spec import DecoderSpec


@dataclass(frozen=True)
class WeightSlice:
    """One rank's part of a [num_outputs, num_inputs] matrix."""

    num_outputs: int
    num_inputs: int
    rows: tuple[range, ...]  # several, where one tensor stores several projections
    columns: range

    @property
    def shape(self) -> tuple[int, int]:
        return sum(map(len, self.rows)), len(self.columns)

    @property
    def with_all_columns(self) -> "WeightSlice":
        return replace(self, columns=range(self.num_inputs))

    def of_rows(self, tensor: Tensor, packed: int = 1) -> Tensor:
        parts = [tensor[rows.start // packed : rows.stop // packed] for rows in self.rows]
        return torch.cat(parts) if parts[1:] else parts[0]

    def of(self, matrix: Tensor, packed_rows: int = 1, packed_columns: int = 1) -> Tensor:
        """Cut a matrix whose elements may each pack several rows or columns."""
        columns = slice(self.columns.start // packed_columns, self.columns.stop // packed_columns)
        return self.of_rows(matrix[:, columns], packed_rows)

    def of_groups(self, matrix: Tensor) -> Tensor:
        """Cut a matrix with a column for each group of inputs. If the cut splits a group, all become smaller."""
        size, start, stop = self.num_inputs // matrix.shape[1], self.columns.start, self.columns.stop
        step = stop - start if start // size == (stop - 1) // size else math.gcd(size, start, stop)
        return self.of_rows(matrix)[:, [column // size for column in range(start, stop, step)]].contiguous()


def cut(num_outputs: int, num_inputs: int, rows: range | None = None, columns: range | None = None) -> WeightSlice:
    return WeightSlice(num_outputs, num_inputs, (rows or range(num_outputs),), columns or range(num_inputs))


def side_by_side(cuts: list[WeightSlice]) -> WeightSlice:
    """Return the cut of one tensor that stores these matrices under each other."""
    rows, offset = list[range](), 0
    for each in cuts:
        rows += [range(offset + own.start, offset + own.stop) for own in each.rows]
        offset += each.num_outputs
    return replace(cuts[0], num_outputs=offset, rows=tuple(rows))


@dataclass(frozen=True)
class Shard:
    tensor: Group = field(default_factory=Group)  # the ranks that split each layer
    stages: Group = field(default_factory=Group)  # and those that hold the same part of the other layers
    splits_experts: bool = False

    @property
    def is_first(self) -> bool:
        return self.stages.rank == 0

    @property
    def is_last(self) -> bool:
        return self.stages.rank == self.stages.size - 1

    def least(self, numbers: list[int], device: torch.device) -> list[int]:
        """Return the smallest that any rank has of each number. Their devices may differ."""
        for group in (self.tensor, self.stages):
            numbers = list(map(min, zip(*group.exchange(numbers, device), strict=True)))
        return numbers

    def layers(self, count: int) -> range:
        """The last stage has the output layer too, so it gets none of the spare layers."""
        return range(*(-(-count * stage // self.stages.size) for stage in (self.stages.rank, self.stages.rank + 1)))

    def share(self, count: int, size: int = 1) -> range:
        """Return this rank's numbers, of `count` units of `size` each. Ranks that outnumber them hold copies."""
        first = count * self.tensor.rank // self.tensor.size
        return range(first * size, max(count * (self.tensor.rank + 1) // self.tensor.size, first + 1) * size)

    def share_of_width(self, width: int, is_quantized: bool) -> range:
        """Split an MLP, unevenly if that keeps quantized groups whole."""
        units = [unit for unit in (128, MIN_GROUP_SIZE, *(() if is_quantized else (8, 1))) if width % unit == 0] or [
            width
        ]
        ranks = self.tensor.size
        unit = next((unit for unit in units if width // unit % ranks == 0 or width // unit >= 8 * ranks), units[-1])
        return self.share(width // unit, unit)


def check_split(spec: DecoderSpec, is_quantized: bool, parallelism: Parallelism) -> None:
    if parallelism.pipeline > spec.num_layers:
        raise ConfigError(f"pipeline_parallel_size must be at most the model's {spec.num_layers} layers.")
    unit, experts = MIN_GROUP_SIZE if is_quantized else 1, spec.experts
    has_dense = not experts or not experts.layers.issuperset(range(spec.num_layers))
    parts = [spec.intermediate_size // unit] * has_dense
    if experts:
        parts += [experts.routing.num_experts if parallelism.splits_experts else experts.width // unit]
        parts += [experts.shared_width // unit] * bool(experts.shared_width)

    def works(size: int) -> bool:
        has_heads = spec.num_heads % size == 0 and not (spec.num_kv_heads % size and size % spec.num_kv_heads)
        output_width = spec.num_heads // size * (spec.latent.value_dim if spec.latent else spec.head_dim)
        return size == 1 or (has_heads and output_width % unit == 0 and size <= min(parts))

    if not works(parallelism.tensor):
        sizes = ", ".join(str(size) for size in range(1, spec.num_heads + 1) if works(size))
        raise ConfigError(
            f"tensor_parallel_size={parallelism.tensor} cannot split this model, with its {spec.num_heads} heads and "
            f"{spec.num_kv_heads} KV heads. These sizes can: {sizes}. pipeline_parallel_size takes any other factor."
        )
