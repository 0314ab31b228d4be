"""What the caller's side and the engine say to each other."""

import traceback
from typing import Literal, Self, get_args

from msgspec import Struct

from tokenmill.core.calls import FIRST_VERSION, Call
from tokenmill.core.config import Capacity, EngineConfig, EngineInfo, Pooling
from tokenmill.core.errors import Cause, ConfigError, WorkerLostError, is_out_of_memory
from tokenmill.core.images import ForgetImage, Image, Span
from tokenmill.core.notes import Notes
from tokenmill.core.reasoning_meter import ReasoningBounds

# Stands in a prompt's token ids where the caller gave an embedding.
EMBEDDED = -1
# Is added to the ids of a pair's second text, for an encoder that tells the two apart.
SECOND_SEGMENT = 1 << 30

FinishReason = Literal["stop", "length", "repetition", "abort", "error"]


class Sampling(Struct, frozen=True, kw_only=True):
    """How one sequence draws its tokens: checked, and free of text and Python objects."""

    seed: int = 0  # 64 bits; already specific to the sample index
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    min_tokens: int = 0
    masked_until_min_tokens: list[int] = []
    logit_bias: dict[int, float] = {}
    allowed_tokens: bytes | None = None  # one bit per token, lowest first, in whole 32-bit words
    bad_words: list[list[int]] = []
    num_logprobs: int | None = None
    num_prompt_logprobs: int | None = None
    logprob_token_ids: list[int] = []
    lists_candidates: bool = False


class Pool(Struct, frozen=True):
    """Asks for numbers in place of tokens: the prompt's hidden states, or what a head makes of them."""

    pooling: Pooling
    classifies: bool = False  # with the model's classifier
    label_tokens: tuple[int, ...] = ()  # or with the output layer, as these tokens' logits after the prompt


class ReasoningBudget(Struct, frozen=True):
    bounds: ReasoningBounds
    num_tokens: int
    end: list[int]  # the tokens that the output must go on with once it has reasoned for that long


class Grammar(Struct, frozen=True):
    """An llguidance grammar. It applies once any reasoning is over."""

    text: str  # empty if there is only a budget
    starts_in_reasoning: bool = False
    reasoning_start: list[int] = []  # if given, the output may open with these tokens instead
    reasoning_end: list[int] = []
    spelt_ends: list[str] = []  # if the end has no token of its own, these texts count, however they are tokenized
    call_starts: list[list[int]] = []  # each ends the reasoning too, if the grammar allows it and what follows it
    budget: ReasoningBudget | None = None


class Vocabulary(Struct, frozen=True, tag=True):
    """What grammars need to know about tokens. It comes before the first request that has one."""

    tokenizer_json: str
    num_tokens: int  # in the tokenizer
    size: int  # of the model's logits
    eos_token_ids: list[int]


class Lora(Struct, frozen=True, tag=True):
    """An adapter that fits the model. It comes before the first request that names it."""

    key: bytes  # a hash of the rest
    shapes: dict[str, tuple[int, int, int]]  # by module: num_outputs, rank, num_inputs
    weights: bytes  # for each module, [rank, num_inputs] and then the scaled [num_outputs, rank], in the model's dtype


class ForgetLora(Struct, frozen=True, tag=True):
    key: bytes


class NewRequest(Struct, frozen=True, kw_only=True, tag=True):
    """One sequence to generate. The n samples of a prompt are n of these."""

    id: int
    token_ids: list[int]
    max_tokens: int
    sampling: Sampling
    stop_token_ids: frozenset[int] = frozenset()
    embeds: memoryview | None = None  # one row per EMBEDDED id, in the model's dtype
    embeds_of: int | None = None  # or the id of a request, earlier in the same message, that has them
    spans: list[Span] = []  # in the order of their starts
    block_digests: list[bytes] = []  # of the embeddings and images in each block of the prompt, if it has any
    cache_salt: bytes = b""
    shares_prompt: bool = True  # whether another sequence can have the same salt
    lora_key: bytes = b""
    lora_label: tuple[str, int] | None = None  # the adapter's name and id, for cache events
    priority: int = 0
    prefilled_by: str = ""  # host:port of the peer to ask first, if it is one of the allowed
    queues_as: int | None = None  # it takes the place in the queue of this earlier id
    exports_logits: bool = False  # the caller edits the logits before each draw
    grammar: Grammar | None = None
    pool: Pool | None = None
    routes_from: int | None = None  # the first position whose experts are returned
    # What it had got to in an engine that was lost.
    output_ids: list[int] = []
    awaits_logits: bool = False

    def can_rule_out_everything(self) -> bool:
        """Whether it brings masks, or embeddings that may overflow, so that a draw without a token is its own doing."""
        return bool(self.grammar or self.embeds or self.exports_logits or self.sampling.allowed_tokens)


class Abort(Struct, frozen=True, tag=True):
    """Drop these requests. With an `error`, each is reported back as failed."""

    ids: list[int]
    error: str | None = None


class EditedLogits(Struct, frozen=True, tag=True):
    id: int
    logits: bytes  # float32, [vocab_size]


class Start(Struct, frozen=True, tag=True):
    config: EngineConfig
    stats: "Stats | None" = None  # of the engine that this one replaces


class Stop(Struct, frozen=True, tag=True):
    pass


class Scores(Struct, frozen=True, array_like=True, gc=False):
    """The log-probabilities at one position. The position's own token comes first.

    They are tuples because a reply can hold millions, and the garbage collector would walk through every list.
    """

    token_ids: tuple[int, ...]
    logprobs: tuple[float, ...]
    ranks: tuple[int, ...]


class Prefilled(Struct, frozen=True):
    """What is known about a prompt once its first token is drawn."""

    num_cached_tokens: int
    queued_s: float
    scores: list[Scores]  # from the second token on


class Update(Struct, array_like=True, gc=False):
    """What one step did for one request."""

    id: int
    token_ids: list[int]
    scores: list[Scores] | None = None
    prefilled: Prefilled | None = None
    finish_reason: FinishReason | None = None
    error: str | None = None
    logits: bytes | None = None  # to be answered with EditedLogits
    is_callers_fault: bool = False
    pooled: bytes | None = None  # float32: a vector, or one for each token
    candidates: list[list[int]] | None = None  # for each token, those that it was drawn from
    routes: bytes | None = None  # int16, [positions, layers, top_k]: the experts, from where the last update's ended


class Stats(Struct, array_like=True):
    """The engine's load now, and its totals since the start."""

    num_running: int = 0
    num_waiting: int = 0
    cache_usage: float = 0.0
    num_preemptions: int = 0
    num_prompt_tokens: int = 0
    num_cached_tokens: int = 0
    num_generated_tokens: int = 0
    num_blocks_asked: int = 0  # of peers
    num_blocks_received: int = 0
    num_draft_runs: int = 0
    num_draft_tokens: int = 0
    num_accepted_at: tuple[int, ...] = ()  # by a draft's place in its run
    num_verified_at: tuple[int, ...] = ()
    num_deferred: int = 0  # of those waiting, for a grammar, an adapter's slot or a peer
    num_fetching: tuple[int, ...] = (0, 0, 0)  # of those waiting: before, during and after a transfer from a peer
    num_host_tokens: int = 0  # of the cached ones
    num_peer_tokens: int = 0
    num_corrupted: int = 0  # sequences that ended on NaN
    # The supervisor fills these in.
    num_restarting: int = 0
    num_restarts: tuple[int, ...] = (0,) * len(get_args(Cause))  # by cause

    @classmethod
    def at_start(cls, capacity: Capacity) -> Self:
        by_place = (0,) * capacity.drafting.max_drafts if capacity.drafting else ()
        return cls(num_accepted_at=by_place, num_verified_at=by_place)


class Report(Struct, frozen=True, tag=True):
    updates: list[Update]
    stats: Stats
    notes: Notes | None = None
    weight_version: str = FIRST_VERSION  # that drew the tokens


class Ready(Struct, frozen=True, tag=True):
    info: EngineInfo


class Died(Struct, frozen=True, tag=True):
    message: str
    bad_config: bool = False
    cause: Cause = "error"

    @classmethod
    def of(cls, error: Exception) -> Self:
        if isinstance(error, ConfigError):
            return cls(str(error), bad_config=True)
        if isinstance(error, WorkerLostError):
            return cls(str(error), cause=error.cause)
        message = "".join(traceback.format_exception(error))
        return cls(message, cause="out_of_memory" if is_out_of_memory(error) else "error")


class Pulse(Struct, frozen=True, tag=True):
    busy_s: float  # since the engine's process last looked for commands
    is_in_call: bool = False


Order = NewRequest | Abort | EditedLogits | Vocabulary | Lora | ForgetLora | Image | ForgetImage  # once it runs
Command = Start | Order | Call | Stop
Event = Ready | Report | Died
