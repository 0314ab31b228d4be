"""What each weight format provides."""

from collections.abc import Callable
from dataclasses import dataclass

from tokenmill.models.formats.stack import Stack, StoredStack
from tokenmill.models.loading.loader import Loader
from tokenmill.models.loading.quantization import Quantization, Settings
from tokenmill.models.sharding import WeightSlice


@dataclass(frozen=True, kw_only=True)
class Format:
    name: str  # its quant_method in config.json
    read_settings: Callable[[Settings], Quantization]  # refuses the variants that are not supported
    claims: Callable[[Loader, str], bool]  # whether the projection of this name is stored in it
    read: Callable[[StoredStack, Quantization, WeightSlice], Stack]
    tensors: tuple[str, ...]  # all that `read` may read of a projection
