"""What a trainer needs to know of a sample, besides its tokens and their log-probabilities."""

import numpy as np

from tokenmill.core.messages import Update
from tokenmill.core.outputs import SamplingMask, WeightVersionSpan


class Rollout:
    def __init__(self, route_shape: tuple[int, int, int] | None = None, num_prompt_routes: int = 0) -> None:
        self._route_shape = route_shape
        self._num_prompt_routes = num_prompt_routes
        self._routes = bytearray()
        self._candidates: list[list[int]] | None = None
        self._versions: list[tuple[str, int]] = []  # each with the first token that it drew

    def extend(self, update: Update, num_earlier_tokens: int, version: str) -> None:
        if update.token_ids and (not self._versions or self._versions[-1][0] != version):
            self._versions.append((version, num_earlier_tokens))
        if update.candidates:
            self._candidates = self._candidates or []
            self._candidates += update.candidates
        if update.routes:
            self._routes += update.routes

    # A stop string may have ended the sample before the engine did, so these take its true length.

    def weight_versions(self, length: int) -> list[WeightVersionSpan] | None:
        spans = []
        end = length
        for version, start in reversed(self._versions):
            spans.append(WeightVersionSpan(version, start, end))
            end = start
        return spans[::-1] or None

    def sampling_mask(self, first: int, length: int) -> SamplingMask | None:
        return None if self._candidates is None else SamplingMask(self._candidates[first:length])

    def routed_experts(self, length: int) -> np.ndarray | None:
        """The last token has gone through no layer."""
        if self._route_shape is None or not length:
            return None
        num_layers, top_k, num_experts = self._route_shape
        routes = np.frombuffer(self._routes, np.int16).reshape(-1, num_layers, top_k)
        return routes[: self._num_prompt_routes + length - 1].astype(np.uint8 if num_experts <= 256 else np.uint16)
