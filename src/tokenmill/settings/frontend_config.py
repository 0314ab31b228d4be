"""The settings that stay in the caller's process, beside those that go to the engine."""

from dataclasses import dataclass
from typing import Any

from tokenmill.core.config import EngineConfig, ModelSource
from tokenmill.settings.images import ImageSettings
from tokenmill.settings.pooling import PoolerDefaults
from tokenmill.settings.training import Launch


@dataclass(frozen=True, kw_only=True)
class FrontendConfig:
    engine: EngineConfig
    engine_in_process: bool | None
    launch: Launch | None
    tokenizer: ModelSource | None
    generation_config: ModelSource | None
    override_generation_config: dict[str, Any]
    shares_prefixes: bool
    uses_priorities: bool
    seed: int | None
    max_logprobs: int
    reasoning_parser: str | None
    tool_call_parser: str | None
    compact_json: bool
    max_kept_adapters: int
    images: ImageSettings
    pooler: PoolerDefaults
    traces_endpoint: str | None
    histogram_buckets: dict[str, list[float]]
    draft_detail: str | None  # of the drafts' figures in a reply
