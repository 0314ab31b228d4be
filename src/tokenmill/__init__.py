"""An LLM inference engine with vLLM's interface. These names are its public surface."""

from tokenmill.admission.prompts import EmbedsPrompt, PromptType, TextPrompt, TokensPrompt
from tokenmill.api import vllm_modules as _vllm_modules
from tokenmill.api.async_engine import AsyncLLMEngine
from tokenmill.api.llm import LLM
from tokenmill.api.llm_engine import LLMEngine
from tokenmill.core.adapters import LoRARequest, PromptAdapterRequest
from tokenmill.core.errors import ConfigError, EngineDeadError, InvalidRequestError, RequestFailedError
from tokenmill.core.outputs import (
    BeamSearchOutput,
    BeamSearchSequence,
    CompletionOutput,
    Logprob,
    RequestMetrics,
    RequestOutput,
)
from tokenmill.core.pooling import PoolerConfig, PoolingParams
from tokenmill.core.sampling_params import (
    BeamSearchParams,
    RepetitionDetectionParams,
    RequestOutputKind,
    SamplingParams,
)
from tokenmill.core.structured_outputs import GuidedDecodingParams, StructuredOutputsParams
from tokenmill.core.version import VERSION
from tokenmill.frontend.pooling_outputs import (
    ClassificationOutput,
    ClassificationRequestOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    PoolingOutput,
    PoolingRequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
)
from tokenmill.settings.args import AsyncEngineArgs, EngineArgs

__version__ = VERSION

__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLMEngine",
    "BeamSearchOutput",
    "BeamSearchParams",
    "BeamSearchSequence",
    "ClassificationOutput",
    "ClassificationRequestOutput",
    "CompletionOutput",
    "ConfigError",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "EmbedsPrompt",
    "EngineArgs",
    "EngineDeadError",
    "GuidedDecodingParams",
    "InvalidRequestError",
    "LLMEngine",
    "LoRARequest",
    "Logprob",
    "PoolerConfig",
    "PoolingOutput",
    "PoolingParams",
    "PoolingRequestOutput",
    "PromptAdapterRequest",
    "PromptType",
    "RepetitionDetectionParams",
    "RequestFailedError",
    "RequestMetrics",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingParams",
    "ScoringOutput",
    "ScoringRequestOutput",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
]

_vllm_modules.install(__name__)
