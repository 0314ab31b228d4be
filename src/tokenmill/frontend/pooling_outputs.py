"""What callers get back when they embed, classify or score a prompt."""

from dataclasses import dataclass
from typing import Any


def _tensor(values: Any) -> Any:
    import torch

    return torch.tensor(values, dtype=torch.float32)


@dataclass
class PoolingOutput:
    data: Any  # a torch tensor: a vector, or one for each token


@dataclass
class EmbeddingOutput:
    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)

    @property
    def data(self) -> Any:
        return _tensor(self.embedding)


@dataclass
class ClassificationOutput:
    probs: list[float]

    @property
    def num_classes(self) -> int:
        return len(self.probs)

    @property
    def data(self) -> Any:
        return _tensor(self.probs)


@dataclass
class ScoringOutput:
    score: float

    @property
    def data(self) -> Any:
        return _tensor(self.score)


@dataclass
class PoolingRequestOutput:
    request_id: str
    outputs: Any  # one of the four above, each of which has `data`
    prompt_token_ids: list[int]
    num_cached_tokens: int = 0
    finished: bool = True


@dataclass
class EmbeddingRequestOutput(PoolingRequestOutput):
    outputs: EmbeddingOutput


@dataclass
class ClassificationRequestOutput(PoolingRequestOutput):
    outputs: ClassificationOutput


@dataclass
class ScoringRequestOutput(PoolingRequestOutput):
    outputs: ScoringOutput
