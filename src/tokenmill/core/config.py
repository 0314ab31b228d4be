"""What the engine is asked to be, and what it turned out to be once started."""

import math
import os
from typing import Any, Literal

import msgspec
from msgspec import Struct

DType = Literal["float32", "float16", "bfloat16"]
LogprobsMode = Literal["raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits"]
Pooling = Literal["last", "first", "mean", "max", "all"]
ScoreActivation = Literal["softmax", "sigmoid", "none"]
LoadFormat = Literal["auto", "safetensors", "pt", "dummy"]

# Each row has room for this many logit rules (a biased token, a masked stop token or a bad word),
# and for as many tokens of bad-word prefixes.
MAX_LOGIT_RULES = 2048


def is_set(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() in ("1", "true")


class ModelSource(Struct, frozen=True):
    """A folder, or a repository on the Hugging Face Hub."""

    name: str
    revision: str | None = None
    download_dir: str | None = None
    token: str | bool | None = None


class Speculation(Struct, frozen=True, kw_only=True):
    method: Literal["ngram", "draft_model", "eagle3", "mtp"] | None  # None leaves it to the source's config.json
    source: ModelSource
    quantization: str | None
    max_drafts: int
    max_ngram: int
    max_model_len: int | None
    adapts: bool


class Node(Struct, frozen=True, kw_only=True):
    """One of several machines that each run a command. The head has the engines, and the first workers."""

    head_host: str
    head_port: int  # of the first replica; the others have the next ports
    first_worker: int
    num_workers: int


class Parallelism(Struct, frozen=True, kw_only=True):
    tensor: int = 1
    pipeline: int = 1
    lanes: int = 1  # copies of all but the experts, in one engine. Each has its own requests and its own cache
    data: int = 1  # whole engines, each with `num_ranks` workers
    replica: int = 0  # which of them this engine is
    splits_experts: bool = False  # a rank holds some experts whole, instead of a slice of each
    uses_ray: bool = False
    first_gpu: int | None = None  # if a launcher has started one program for each GPU
    node: Node | None = None  # this machine, if others have workers too

    @property
    def lane_size(self) -> int:
        return self.tensor * self.pipeline

    @property
    def num_ranks(self) -> int:
        return self.lanes * self.lane_size

    def ranks_of(self, lane: int) -> range:
        return range(lane * self.lane_size, (lane + 1) * self.lane_size)

    def reporting_rank(self, lane: int = 0) -> int:
        """All ranks of a lane's last stage draw the same tokens. The first of them reports to the engine."""
        return self.ranks_of(lane).stop - self.tensor

    def worker_index(self, rank: int) -> int:
        """Among the workers of all replicas."""
        return self.replica * self.num_ranks + rank

    @property
    def num_workers(self) -> int:
        """Of all replicas together."""
        return self.num_ranks * self.data

    @property
    def local_workers(self) -> range:
        """The indices of the workers on this machine, in the order of its GPUs."""
        if self.node is None:
            return range(self.num_workers)
        return range(self.node.first_worker, self.node.first_worker + self.node.num_workers)

    @property
    def local_ranks(self) -> list[int]:
        """This engine's ranks on this machine."""
        return [rank for rank in range(self.num_ranks) if self.worker_index(rank) in self.local_workers]

    @property
    def has_remote_ranks(self) -> bool:
        return len(self.local_ranks) < self.num_ranks


class Mooncake(Struct, frozen=True, kw_only=True):
    host: str  # by which peers reach this machine
    metadata: str  # the address of etcd or redis, or P2PHANDSHAKE
    protocol: str
    device_name: str
    uses_gpu: bool | None  # for the parcels that it moves. By default, it does with RDMA


class KvTransfer(Struct, frozen=True, kw_only=True):
    listens_at: tuple[str, int] | None  # a producer's address
    peers: tuple[tuple[str, int], ...]  # the producers that a consumer may ask
    timeout_s: float
    buffer_bytes: int | None
    mooncake: Mooncake | None  # without it, blocks travel over the same connection as the asking


class CacheEvents(Struct, frozen=True, kw_only=True):
    """Where the prefix cache's changes are published, as ZeroMQ's addresses."""

    endpoint: str
    replay_endpoint: str | None
    topic: str
    num_kept: int  # batches, for replay
    max_unsent: int  # batches, for each subscriber
    has_integer_hashes: bool


class Watching(Struct, frozen=True, kw_only=True):
    """What the engine notes for operators, at some cost to its steps."""

    cache_events: CacheEvents | None = None
    residency_share: float = 0.0  # of the cached blocks, whose lives are timed
    draft_runs: bool = False


class Profiling(Struct, frozen=True, kw_only=True):
    """vLLM's profiler_config, under its own keys. An iteration is a step."""

    profiler: Literal["torch", "cuda"]
    torch_profiler_dir: str = ""
    torch_profiler_activities: list[Literal["CPU", "CUDA"]] | None = None
    torch_profiler_with_stack: bool = True
    torch_profiler_with_flops: bool = False
    torch_profiler_with_memory: bool = False
    torch_profiler_record_shapes: bool = False
    torch_profiler_use_gzip: bool = True
    delay_iterations: int = 0
    max_iterations: int = 0  # 0 is no limit


class Training(Struct, frozen=True, kw_only=True):
    """What serves a trainer."""

    is_batch_invariant: bool = False
    returns_routes: bool = False
    returns_candidates: bool = False
    weight_transfer: Literal["nccl", "ipc"] | None = None
    worker_extension: str | None = None  # the path of a class


class EngineConfig(Struct, frozen=True, kw_only=True):
    """The engine's settings, in one spelling. None leaves the choice to the device and the model."""

    source: ModelSource
    load_format: LoadFormat
    hf_overrides: dict[str, Any]
    device: Literal["cuda", "cpu"] | None
    dtype: DType | None
    quantization: str | None
    kv_cache_dtype: Literal["float8_e4m3fn", "float8_e5m2"] | None
    uses_transformers: bool | None  # for the model's modules; by default, only where no family fits
    trust_remote_code: bool
    max_model_len: int | None
    allow_long_max_model_len: bool
    gpu_memory_utilization: float
    kv_cache_memory_bytes: int | None
    num_blocks: int | None
    block_size: int
    max_num_seqs: int | None
    max_num_batched_tokens: int | None
    plan_ahead: bool | None
    enforce_eager: bool
    tries_fast_sums: bool
    logprobs_mode: LogprobsMode
    show_progress: bool
    speculation: Speculation | None
    max_loras: int  # on the device at once; 0 without LoRA
    max_lora_rank: int
    max_images: int  # in a prompt; with 0, no tower is loaded
    parallelism: Parallelism
    swap_bytes: int
    kv_transfer: KvTransfer | None
    watching: Watching
    profiling: Profiling | None
    training: Training


class Drafting(Struct, frozen=True, kw_only=True):
    """What the scheduler must know about a drafter."""

    max_drafts: int  # for one request in one step
    max_draws: int  # a step draws a token for each item, and one more for each draft
    max_length: int  # of a sequence with its drafts
    upkeep: float  # what it costs to keep the drafter's cache filled, in plain steps; 0 if it has none
    adapts: bool


class Vision(Struct, frozen=True, kw_only=True):
    """What the scheduler must know about a model that takes images."""

    max_tokens: int  # whose features a worker holds at once, and so the most that one image may have
    keeps_spans_whole: bool  # an image's tokens attend both ways, so a step cannot end among them


class Capacity(Struct, frozen=True, kw_only=True):
    """The limits that the scheduler works within. A block holds `block_size` tokens of one group of layers."""

    num_blocks: int
    block_size: int
    windows: tuple[int | None, ...] = (None,)  # for each group, how many of the last tokens it needs; None is all
    num_snapshot_blocks: int = 0  # that a copy of one request's recurrent state fills, if the model has such state
    num_rows: int
    max_step_tokens: int
    max_steps_in_flight: int
    full_step_tokens: int = 0  # prompts are paced by this while others decode, unless it is 0; see engine/pacing.py
    splits_prompts: bool = True  # an encoder's prompt runs in one step, and none of it comes from the cache
    drafting: Drafting | None = None
    vision: Vision | None = None
    num_lora_slots: int = 0
    num_host_blocks: int = 0
    num_stages: int = 1  # with several, a request waits for each token, and others fill the pipeline
    num_lanes: int = 1  # each has all of the above

    def of_all_lanes(self) -> "Capacity":
        lanes = self.num_lanes
        return msgspec.structs.replace(self, num_rows=lanes * self.num_rows, num_blocks=lanes * self.num_blocks)

    def count_blocks(self, length: int) -> int:
        """Return the most blocks that a sequence holds on its way to this length."""
        spans = [min(length, window + self.max_step_tokens + self.block_size) for window in self.windows if window]
        spans += [length] * self.windows.count(None)
        return sum(math.ceil(span / self.block_size) for span in spans)

    @property
    def num_slots(self) -> int:
        """The tokens that the cache holds, if none has left a window."""
        return self.num_blocks // len(self.windows) * self.block_size


class Section(Struct, frozen=True):
    """Bytes that ranks split by layers and by heads."""

    num_layers: int
    first_head: int
    end_head: int
    head_bytes: int  # in one layer
    first_layer: int = 0  # set only in a Share, since a stage does not know of the others

    @property
    def num_heads(self) -> int:
        return self.end_head - self.first_head

    @property
    def num_bytes(self) -> int:
        return self.num_layers * self.num_heads * self.head_bytes


class BlockLayout(Struct, frozen=True):
    """A block or a snapshot as bytes: the model's sections, and then the drafter's."""

    model: tuple[Section, ...] = ()
    drafter: tuple[Section, ...] = ()

    @property
    def model_bytes(self) -> int:
        return sum(section.num_bytes for section in self.model)

    @property
    def num_bytes(self) -> int:
        return self.model_bytes + sum(section.num_bytes for section in self.drafter)


class Classifier(Struct, frozen=True, kw_only=True):
    """What a checkpoint for classification, reranking or rewards says about its head."""

    pooling: Pooling
    labels: tuple[str, ...]
    activation: ScoreActivation
    label_tokens: tuple[str, ...] = ()  # it has no head of its own, and the logits of these tokens serve
    step_token: str | None = None  # only the positions of this token are scored


class EngineInfo(Struct, frozen=True, kw_only=True):
    """What a started engine tells the caller's side, which never reads the model itself."""

    device_name: str
    dtype: DType
    vocab_size: int
    hidden_size: int
    max_model_len: int
    eos_token_ids: list[int]
    can_generate: bool = True  # a checkpoint made for embeddings may have no output layer
    classifier: Classifier | None = None
    num_token_types: int = 0
    route_shape: tuple[int, int, int] | None = None  # layers, top_k and experts, if routes are returned
    quantization: str | None = None  # of the checkpoint
    capacity: Capacity
    lora_targets: dict[str, tuple[int, int]] = {}  # the outputs and inputs of each module that LoRA can adapt
    embedding_lengths: bytes = b""  # float32, [vocab_size]; only with LoRA
    block_layouts: tuple[BlockLayout, ...] = ()  # one for each group, and last a snapshot's
    identity: dict[str, str] = {}  # all that a block's contents depend on, beside its hash; only with kv_transfer
    file_stamps: dict[str, str] = {}  # by name; a restart must find the same files

    @property
    def is_encoder(self) -> bool:
        return not self.capacity.splits_prompts
