"""vLLM's module paths under our name, so that `from tokenmill.engine.arg_utils import EngineArgs` works too."""

import argparse
import importlib
import os
import socket
import sys
import types
import uuid

import psutil

from tokenmill.admission.prompts import EmbedsPrompt, PromptType, TextPrompt, TokensPrompt
from tokenmill.api import vllm_weight_transfer as transfer
from tokenmill.api.async_engine import AsyncLLMEngine
from tokenmill.api.llm import LLM
from tokenmill.api.llm_engine import LLMEngine
from tokenmill.api.metrics import Counter, Gauge, Metric, Vector
from tokenmill.api.vllm_tokenizers import get_tokenizer, resolve_chat_template
from tokenmill.core.adapters import LoRARequest, PromptAdapterRequest
from tokenmill.core.outputs import (
    BeamSearchOutput,
    BeamSearchSequence,
    CompletionOutput,
    Logprob,
    RequestMetrics,
    RequestOutput,
    SamplingMask,
    WeightVersionSpan,
)
from tokenmill.core.pooling import PoolerConfig, PoolingParams
from tokenmill.core.sampling_params import (
    BeamSearchParams,
    RepetitionDetectionParams,
    RequestOutputKind,
    SamplingParams,
)
from tokenmill.core.structured_outputs import GuidedDecodingParams, StructuredOutputsParams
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
from tokenmill.settings.kv_transfer import KVTransferConfig

VLLM_VERSION = "0.35.0"  # whose interface this is; programs choose their calls by it


def _named(*classes: type, **others: object) -> dict[str, object]:
    return {each.__name__: each for each in classes} | others


def _open_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return probe.getsockname()[1]


def _own_address() -> str:
    """By which other machines reach this one."""
    is_up = {name for name, state in psutil.net_if_stats().items() if state.isup}
    addresses = [each for name, own in psutil.net_if_addrs().items() if name in is_up for each in own]
    outer = (
        each.address for each in addresses if each.family == socket.AF_INET and not each.address.startswith("127.")
    )
    return os.environ.get("VLLM_HOST_IP") or next(outer, "127.0.0.1")


_SOURCES = (transfer.ParamMeta, transfer.WeightSource, transfer.ModuleSource)
_SYNC_CLIENTS = (transfer.HTTPVLLMWeightSyncClient, transfer.RayVLLMWeightSyncClient)
MODULES = {
    "engine.arg_utils": _named(EngineArgs, AsyncEngineArgs),
    "engine.llm_engine": _named(LLMEngine),
    "engine.async_llm_engine": _named(AsyncLLMEngine),
    "v1.engine.async_llm": _named(AsyncLLM=AsyncLLMEngine),
    "v1.engine.llm_engine": _named(LLMEngine),
    "v1.metrics.reader": _named(Metric, Counter, Gauge, Vector),
    "entrypoints.llm": _named(LLM),
    "sampling_params": _named(
        SamplingParams,
        BeamSearchParams,
        RepetitionDetectionParams,
        RequestOutputKind,
        StructuredOutputsParams,
        GuidedDecodingParams,
    ),
    "beam_search": _named(BeamSearchOutput, BeamSearchSequence),
    "lora.request": _named(LoRARequest),
    "prompt_adapter.request": _named(PromptAdapterRequest),
    "config": _named(KVTransferConfig, PoolerConfig, transfer.WeightTransferConfig),
    "config.weight_transfer": _named(transfer.WeightTransferConfig),
    "distributed.weight_transfer": _named(*_SOURCES, *_SYNC_CLIENTS, transfer.WeightTransferTrainerFactory),
    "distributed.weight_transfer.base": _named(
        *_SOURCES, transfer.WeightTransferInitRequest, transfer.WeightTransferUpdateRequest
    ),
    "distributed.weight_transfer.clients": _named(*_SYNC_CLIENTS),
    "distributed.weight_transfer.factory": _named(transfer.WeightTransferTrainerFactory),
    "distributed.weight_transfer.ipc_engine": _named(
        transfer.IPCTrainerInitInfo, transfer.IPCTrainerWeightTransferEngine
    ),
    "distributed.weight_transfer.nccl_common": _named(trainer_init=transfer.trainer_init),
    "distributed.weight_transfer.nccl_engine": _named(
        transfer.NCCLTrainerInitInfo, transfer.NCCLTrainerWeightTransferEngine
    ),
    "distributed.weight_transfer.packed_tensor": _named(
        packed_nccl_broadcast_producer=transfer.packed_nccl_broadcast_producer
    ),
    "pooling_params": _named(PoolingParams),
    "outputs": _named(
        RequestOutput,
        CompletionOutput,
        SamplingMask,
        WeightVersionSpan,
        ClassificationOutput,
        ClassificationRequestOutput,
        EmbeddingOutput,
        EmbeddingRequestOutput,
        PoolingOutput,
        PoolingRequestOutput,
        ScoringOutput,
        ScoringRequestOutput,
    ),
    "inputs": _named(TextPrompt, TokensPrompt, EmbedsPrompt, PromptType=PromptType),
    "inputs.data": _named(TextPrompt, TokensPrompt, EmbedsPrompt, PromptType=PromptType),
    "utils": _named(random_uuid=lambda: uuid.uuid4().hex, FlexibleArgumentParser=argparse.ArgumentParser),
    "utils.argparse_utils": _named(FlexibleArgumentParser=argparse.ArgumentParser),
    "utils.network_utils": _named(get_open_port=_open_port, get_ip=_own_address),
    "logprobs": _named(Logprob),
    "sequence": _named(Logprob, RequestMetrics),
    "tokenizers": _named(get_tokenizer=get_tokenizer),
    "transformers_utils.tokenizer": _named(get_tokenizer=get_tokenizer),
    "renderers.hf": _named(resolve_chat_template=resolve_chat_template),
    "entrypoints.chat_utils": _named(resolve_hf_chat_template=resolve_chat_template),
}


def install(package: str) -> None:
    for path, members in MODULES.items():
        module = _module(f"{package}.{path}")
        vars(module).update(members)


def _module(name: str) -> types.ModuleType:
    """Return the module `name`, making it and its parents up where they do not exist."""
    if name in sys.modules:
        return sys.modules[name]
    parent_name, _, leaf = name.rpartition(".")
    parent = _module(parent_name)
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError:
        module = types.ModuleType(name)
        module.__path__ = []
        sys.modules[name] = module
        setattr(parent, leaf, module)
        return module
