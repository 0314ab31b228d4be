"""Every format that a checkpoint's weights can be stored in."""

from tokenmill.models.formats.awq import AWQ
from tokenmill.models.formats.base import Format
from tokenmill.models.formats.compressed_tensors import COMPRESSED_TENSORS
from tokenmill.models.formats.fp8 import FP8
from tokenmill.models.formats.gptq import GPTQ
from tokenmill.models.formats.modelopt import MODELOPT
from tokenmill.models.formats.mxfp4 import MXFP4
from tokenmill.models.loading.loader import Loader

# Formats share names of tensors, so the order matters: a projection belongs to the first that claims it.
FORMATS = (AWQ, GPTQ, COMPRESSED_TENSORS, MXFP4, MODELOPT, FP8)


def format_of(loader: Loader, name: str) -> Format | None:
    """Return how a projection is quantized. Even a quantized checkpoint has layers that its quantizer skipped."""
    if loader.quantization:
        for candidate in FORMATS:
            if candidate.claims(loader, name):
                return candidate
    return None
