"""What a choice tells a trainer, besides its tokens and their log-probabilities."""

import io

import numpy as np

from tokenmill.frontend.sample import SampleDelta
from tokenmill.web.encoding import LongArray, LongString
from tokenmill.web.wire import Json


def closing_fields(new: SampleDelta, shows_versions: bool) -> Json:
    """Return the fields that describe a whole sample. In a stream, only its last chunk has them."""
    if not new.finish_reason:
        return {}
    spans = new.weight_versions if shows_versions else None
    return {
        "weight_versions": None if spans is None else [vars(span) for span in spans],
        "routed_experts": None if new.routed_experts is None else _as_npy_file(new.routed_experts),
    }


def sampling_mask(new: SampleDelta) -> LongArray | None:
    return None if new.sampling_mask is None else LongArray.of(new.sampling_mask.token_ids, run_length=64)


def _as_npy_file(array: np.ndarray) -> LongString:
    file = io.BytesIO()
    np.save(file, array, allow_pickle=False)
    return LongString.in_base64(file.getbuffer())
