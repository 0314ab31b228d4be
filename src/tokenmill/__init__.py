"""An LLM inference engine with vLLM's interface. These names are its public surface."""

from tokenmill.api import vllm_modules as _vllm_modules
from tokenmill.api.args import AsyncEngineArgs, EngineArgs
from tokenmill.api.async_engine import AsyncLLMEngine
from tokenmill.api.llm import LLM
from tokenmill.api.llm_engine import LLMEngine
from tokenmill.api.prompts import EmbedsPrompt, PromptType, TextPrompt, TokensPrompt
from tokenmill.core.errors import ConfigError, EngineDeadError, InvalidRequestError, RequestFailedError
from tokenmill.core.outputs import CompletionOutput, Logprob, RequestMetrics, RequestOutput
from tokenmill.core.sampling_params import RequestOutputKind, SamplingParams

__version__ = "0.1.0"

__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLMEngine",
    "CompletionOutput",
    "ConfigError",
    "EmbedsPrompt",
    "EngineArgs",
    "EngineDeadError",
    "InvalidRequestError",
    "LLMEngine",
    "Logprob",
    "PromptType",
    "RequestFailedError",
    "RequestMetrics",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingParams",
    "TextPrompt",
    "TokensPrompt",
]

_vllm_modules.install(__name__)
