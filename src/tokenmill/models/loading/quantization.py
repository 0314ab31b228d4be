"""What a checkpoint's config says about its weight format, and the settings that several formats share."""

import fnmatch
import re
from dataclasses import dataclass
from typing import Any, Literal

from tokenmill.core.errors import ConfigError
from tokenmill.kernels.weights import MIN_GROUP_SIZE

# Where older tools put the settings.
SIDE_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq", "hf_quant_config.json": "modelopt"}
_SUPPORTED = (
    "GPTQ (4 or 8 bits), AWQ (4 bits, gemm), FP8, MXFP4, ModelOpt's NVFP4 and FP8, "
    "and compressed-tensors W4A16, W8A16, FP8, NVFP4 and MXFP4"
)

Settings = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Quantization:
    """Only what the tensors cannot say. Bits, groups and skipped layers are read from each layer's own tensors."""

    method: Literal["gptq", "awq", "fp8", "compressed-tensors", "mxfp4", "modelopt", "fp8 on load"]
    zero_offset: int = 0  # GPTQ's first version stores each zero less one
    block_shape: tuple[int, int] | None = None  # of FP8 scales
    rounds_inputs: bool = False
    # The rest only shape dummy weights.
    integer_bits: int | None = None
    group_size: int = -1  # one group of all inputs
    fp4_group_size: int | None = None
    by_module: tuple[tuple[str, "Quantization | None"], ...] = ()  # exceptions, by a glob or by "re:" and a regex

    @property
    def is_on_load(self) -> bool:
        """Whether the checkpoint has plain floats, which loading rounds."""
        return self.method == "fp8 on load"

    def of_module(self, name: str) -> "Quantization | None":
        for pattern, own in self.by_module:
            module = pattern.replace("language_model.", "")
            if module.startswith("re:") and re.match(module.removeprefix("re:"), name):
                return own
            is_inside = f"{name}.".startswith(f"{module}.")
            if is_inside or ("*" in module and fnmatch.fnmatchcase(f"{name}.", f"{module}.*")):
                return own
        return self


def read_bits(settings: Settings) -> int | None:
    return settings.get("bits", settings.get("w_bit"))


def read_group_size(settings: Settings) -> int:
    size = settings.get("group_size", settings.get("q_group_size")) or -1
    if size > 0:
        _check_group_size(size)
    return size


def read_block_shape(value: Any) -> tuple[int, int] | None:
    if not value:
        return None
    height = int(value[0])
    width = int(value[1])
    _check_group_size(width)
    return height, width


def _check_group_size(size: int) -> None:
    if size % MIN_GROUP_SIZE:
        raise ConfigError(
            f"This checkpoint is quantized in groups of {size} inputs. "
            f"Only multiples of {MIN_GROUP_SIZE} are supported."
        )


def unsupported(name: str) -> ConfigError:
    return ConfigError(f"This checkpoint is quantized with {name}, which is not supported. These are: {_SUPPORTED}.")
