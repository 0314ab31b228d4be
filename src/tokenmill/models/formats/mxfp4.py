"""MXFP4 as gpt-oss stores its experts: 4-bit floats, with a power of two as the scale of every 32."""

from tokenmill.models.formats.base import Format
from tokenmill.models.formats.fp4 import MXFP4_GROUP_SIZE, read_mxfp4
from tokenmill.models.formats.stack import Stack, StoredStack
from tokenmill.models.loading.loader import Loader
from tokenmill.models.loading.quantization import Quantization, Settings
from tokenmill.models.sharding import WeightSlice


def _read_settings(settings: Settings) -> Quantization:
    experts = Quantization(method="mxfp4", fp4_group_size=MXFP4_GROUP_SIZE)
    return Quantization(method="mxfp4", by_module=(("*.experts", experts), ("*", None)))


def _claims(loader: Loader, name: str) -> bool:
    return loader.has(f"{name}.blocks")


def _read(stored: StoredStack, quantization: Quantization, weight_slice: WeightSlice) -> Stack:
    return read_mxfp4(stored, weight_slice, codes="blocks", scales="scales")


MXFP4 = Format(
    name="mxfp4",
    read_settings=_read_settings,
    claims=_claims,
    read=_read,
    tensors=("blocks", "scales"),
)
