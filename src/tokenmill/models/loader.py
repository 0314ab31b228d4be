"""Hands weights to the layers that ask for them, on the device and in the model's dtype."""

import re
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from tokenmill.core.errors import ConfigError
from tokenmill.models.checkpoint import StoredTensor

# Tensors that checkpoints store but that follow from the config, or serve a feature that is off.
_HARMLESS = re.compile(r"(rotary_emb\.(inv_freq|cos_cached|sin_cached)|position_ids|\.[kv]_scale)$")


class Loader:
    """Reads each tensor once. Without a checkpoint, it makes up seeded random weights."""

    def __init__(
        self, stored: dict[str, StoredTensor] | None, device: torch.device, dtype: torch.dtype, show_progress: bool
    ) -> None:
        self.device, self.dtype = device, dtype
        self._unread = stored
        self.lacks_prefix = "embed_tokens.weight" in (stored or ())
        if stored and self.lacks_prefix:  # saved without its output layer, as for embeddings
            self._unread = {name if name == "lm_head.weight" else f"model.{name}": stored[name] for name in stored}
        self._random = torch.Generator(device).manual_seed(0)
        total = sum(tensor.num_elements for tensor in (stored or {}).values())
        self._progress: tqdm[Any] = tqdm(
            desc="Loading weights", total=total, unit="", unit_scale=True, delay=1, leave=False,
            disable=not (show_progress and stored),
        )  # fmt: skip

    def has(self, name: str) -> bool:
        """Whether the checkpoint stores this tensor, and it is still unread."""
        return self._unread is not None and name in self._unread

    def load(self, name: str, *shape: int) -> Tensor:
        return self.load_joined({name: shape[0]}, *shape[1:])

    def load_joined(self, heights: dict[str, int], *width: int) -> Tensor:
        """Load several tensors as one, each under the last."""
        joined = torch.empty(sum(heights.values()), *width, device=self.device, dtype=self.dtype)
        if self._unread is None:
            return joined.normal_(0, width[0] ** -0.5, generator=self._random) if width else joined.fill_(1)
        for name, part in zip(heights, joined.split(list(heights.values())), strict=True):
            if name not in self._unread:
                raise ConfigError(f"The checkpoint lacks the tensor {name}, which its config.json calls for.")
            tensor = self._unread.pop(name).read()
            if tensor.shape != part.shape or not tensor.is_floating_point():
                raise ConfigError(
                    f"The tensor {name} is {tensor.dtype} {list(tensor.shape)}, "
                    f"but config.json calls for floats of shape {list(part.shape)}."
                )
            part.copy_(tensor if tensor.dtype == part.dtype else tensor.to(self.device))
            self._progress.update(tensor.numel())
        return joined

    def finish(self) -> None:
        """Refuse a checkpoint with tensors that no layer asked for: it is not the model that was built."""
        self._progress.close()
        if extra := [name for name in self._unread or () if not _HARMLESS.search(name)]:
            raise ConfigError(
                f"The checkpoint holds {len(extra)} tensors that its config.json has no place for, such as {extra[0]}."
            )
