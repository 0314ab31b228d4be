"""What callers pass to embed, classify or score a prompt."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal

Task = Literal["embed", "classify", "score", "token_embed", "token_classify"]


@dataclass
class PoolingParams:
    _: KW_ONLY
    dimensions: int | None = None  # keep this many of an embedding's first values
    normalize: bool | None = None  # None follows the checkpoint
    use_activation: bool | None = None  # normalises an embedding, or makes probabilities of a classifier's logits
    truncate_prompt_tokens: int | None = None
    task: str | None = None  # a Task
    activation: bool | None = None  # these two are older names of `use_activation`
    softmax: bool | None = None
    step_tag_id: int | None = None  # for token_classify: only the positions of this token
    returned_token_ids: list[int] | None = None  # and only these labels


@dataclass
class PoolerConfig:
    """The engine argument pooler_config. It overrides the checkpoint, and a request's PoolingParams override it."""

    _: KW_ONLY
    pooling_type: str | None = None  # LAST, CLS, MEAN or MAX; ALL and STEP make a task for each token the default
    seq_pooling_type: str | None = None  # newer releases of vLLM split it into these two
    tok_pooling_type: str | None = None
    dimensions: int | None = None
    normalize: bool | None = None
    use_activation: bool | None = None
    activation: bool | None = None
    softmax: bool | None = None
    step_tag_id: int | None = None
    returned_token_ids: list[int] | None = None
