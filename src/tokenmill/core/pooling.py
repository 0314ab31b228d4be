"""What callers pass to embed a prompt, and what they get back."""

from dataclasses import KW_ONLY, dataclass


@dataclass
class PoolingParams:
    _: KW_ONLY
    dimensions: int | None = None  # keep this many of the first values
    normalize: bool | None = None  # None follows the checkpoint
    use_activation: bool | None = None  # the newer name of `normalize`
    truncate_prompt_tokens: int | None = None
    task: str | None = None  # only "embed"


@dataclass
class EmbeddingOutput:
    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)


@dataclass
class EmbeddingRequestOutput:
    request_id: str
    outputs: EmbeddingOutput
    prompt_token_ids: list[int]
    num_cached_tokens: int = 0
    finished: bool = True
