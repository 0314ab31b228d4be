"""Loads a decoder that is not built in through transformers' own modules, or says why it cannot run that way."""

import contextlib
import copy
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from tokenmill.core.config import EngineConfig
from tokenmill.core.errors import ConfigError, is_out_of_memory
from tokenmill.core.log import logger
from tokenmill.core.model_files import fetch, read_json
from tokenmill.core.progress import progress_bar
from tokenmill.kernels.interface import Kernels
from tokenmill.models.base import Model
from tokenmill.models.blueprint import Blueprint, CheckFit
from tokenmill.models.fallback.attention import IMPLEMENTATION
from tokenmill.models.fallback.config import context_length, read_config
from tokenmill.models.fallback.decoder import TransformersDecoder, body_of, dry_run
from tokenmill.models.families import overflows_float16
from tokenmill.models.families.classifiers import SUFFIX, read_classifier, read_classifier_spec
from tokenmill.models.layers.classifier import ClassifierHead
from tokenmill.models.loading.checkpoint import close_files, open_checkpoint
from tokenmill.models.loading.hf_config import read_eos_token_ids
from tokenmill.models.loading.loader import Loader
from tokenmill.models.spec import ClassifierSpec, Names
from tokenmill.models.vision.from_transformers import find_sight

_RECURRENT_CLASS = re.compile("Mamba|Recurrent|Rwkv|LSTM")


def read_transformers_blueprint(config: EngineConfig) -> Blueprint:
    folder = fetch(config.source)
    stored = read_json(folder / "config.json") | config.hf_overrides
    architectures = stored.get("architectures")
    name = str(architectures[0] if architectures else stored.get("model_type"))
    with _refusing(name):
        if config.parallelism.lane_size > 1:
            raise ConfigError("only built-in families can be split over devices. Use data_parallel_size instead.")
        if config.training.is_batch_invariant:
            raise ConfigError("only built-in families can be batch-invariant. Turn that mode off.")
        model_config = read_config(folder, config)
        text_config = model_config.get_text_config()
        with torch.device("meta"):  # a skeleton has the modules and their shapes, but takes no memory
            skeleton = _from_config(model_config, config, torch.float32)
        classifier = read_classifier(stored, is_encoder=False)
        head_spec = read_classifier_spec(stored, Names())
        has_head = not architectures or (_names_a_head(skeleton, name) and head_spec is None)
        _check_modules(skeleton)
        length = context_length(text_config, config)
        dry_run(skeleton.eval())

    def build(kernels: Kernels, device: torch.device, dtype: torch.dtype, check_fit: CheckFit) -> Model:
        num_parameters = sum(weight.numel() for weight in skeleton.parameters())
        check_fit(num_parameters * dtype.itemsize)
        with _refusing(name):
            if config.load_format == "dummy":
                model = _with_dummy_weights(model_config, config, device, dtype)
                can_generate = True
            else:
                model, can_generate = _load(skeleton, folder, config, dtype, has_head, head_spec)
            if model.get_input_embeddings().weight.dtype != dtype:
                raise ConfigError("it keeps its embeddings in float32. Use dtype='float32'.")
            model = model.to(device).eval().requires_grad_(False)
            sight = find_sight(model, config, device, dtype)  # while the model has its own attention
            decoder = TransformersDecoder(kernels, model, can_generate)
            decoder.sight = sight
            if head_spec:
                decoder.classifier = _load_classifier(config, head_spec, decoder.embeddings)
                decoder.can_generate = False
        logger.info("%s runs through transformers' modules, without CUDA graphs.", name)
        return decoder

    eos_token_id = stored.get("eos_token_id", getattr(text_config, "eos_token_id", None))
    return Blueprint(
        folder=folder,
        max_model_len=length,
        stored_dtype=stored.get("dtype") or stored.get("torch_dtype"),
        overflows_float16=overflows_float16({"model_type": text_config.model_type}),
        eos_token_ids=read_eos_token_ids(folder, {"eos_token_id": eos_token_id}),
        classifier=classifier,
        build=build,
    )


def _from_config(model_config: Any, config: EngineConfig, dtype: torch.dtype) -> Any:
    """Return the model with freshly initialised weights."""
    has_remote_class = "AutoModelForCausalLM" in getattr(model_config, "auto_map", ())
    if has_remote_class or type(model_config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        auto_class = transformers.AutoModelForCausalLM
    elif type(model_config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        auto_class = transformers.AutoModelForImageTextToText
    else:
        raise ConfigError("it is not a decoder that generates text.")
    return auto_class.from_config(
        copy.deepcopy(model_config),
        dtype=dtype,
        attn_implementation="eager",
        trust_remote_code=config.trust_remote_code,
    )


def _with_dummy_weights(model_config: Any, config: EngineConfig, device: torch.device, dtype: torch.dtype) -> Any:
    gpus = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus), device:
        torch.manual_seed(0)
        return _from_config(model_config, config, dtype)


def _names_a_head(skeleton: Any, architecture: str) -> bool:
    """Return whether `architecture` is the decoder with its head, or without. Refuse any other."""
    decoder_class = type(skeleton).__name__
    is_causal = decoder_class.endswith(("ForCausalLM", "LMHeadModel")) and hasattr(skeleton.config, "use_cache")
    is_classifier = is_causal and SUFFIX.search(architecture) and not hasattr(skeleton.config, "is_decoder")
    if architecture.lower() == decoder_class.lower() or is_classifier:
        return True
    if architecture == type(skeleton.base_model).__name__:
        return False
    raise ConfigError(f"the only decoder of its model_type is {decoder_class}. Encoders cannot run this way.")


def _check_modules(skeleton: Any) -> None:
    """Refuse the modules that paged attention cannot serve, and switch the skeleton over to it."""
    body = body_of(skeleton)
    for path, module in body.named_modules():
        if isinstance(module, nn.Conv1d | nn.RNNBase) or _RECURRENT_CLASS.search(type(module).__name__):
            raise ConfigError(f"it has recurrent or convolutional layers, such as {path or type(skeleton).__name__}.")
        if hasattr(module, "create_position_ids_from_input_ids") and hasattr(module, "token_type_embeddings"):
            raise ConfigError("it counts positions from its padding token, like RoBERTa.")
    body.set_attn_implementation(IMPLEMENTATION)
    if body.config._attn_implementation != IMPLEMENTATION:
        raise ConfigError("it bypasses transformers' attention interface.")


def _load_classifier(config: EngineConfig, spec: ClassifierSpec, embeddings: torch.Tensor) -> ClassifierHead:
    stored = None if config.load_format == "dummy" else open_checkpoint(config.source, config.load_format)
    loader = Loader(stored, Names(), embeddings.device, embeddings.dtype, quantization=None, show_progress=False)
    head = ClassifierHead(loader, spec, embeddings.shape[1], norm_eps=0)
    loader.skip(*stored or ())
    loader.finish()
    return head


def _load(
    skeleton: Any, folder: Path, config: EngineConfig, dtype: torch.dtype, has_head: bool, own: ClassifierSpec | None
) -> tuple[Any, bool]:
    """Return the model, and whether it can generate."""
    stored = open_checkpoint(config.source, config.load_format)
    close_files()
    with _transformers_progress(config.show_progress):
        model, report = type(skeleton).from_pretrained(
            folder,
            config=skeleton.config,
            dtype=dtype,
            attn_implementation="eager",
            use_safetensors=any(str(tensor.file).endswith(".safetensors") for tensor in stored.values()),
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    if own:
        own_modules = (f"{own.names.output}.", f"{own.names.inner}.")
        report["unexpected_keys"] = [name for name in report["unexpected_keys"] if not name.startswith(own_modules)]
    _check_report(report, required_prefix="" if has_head else f"{model.base_model_prefix}.")
    lacks_head = bool(report["missing_keys"])  # nothing else may be missing
    return model, not lacks_head


def _check_report(report: dict[str, Any], required_prefix: str) -> None:
    """Refuse a checkpoint that does not match the model. transformers would make up the tensors that it lacks."""
    if missing := [name for name in report["missing_keys"] if name.startswith(required_prefix)]:
        raise ConfigError(f"the checkpoint lacks the tensor {min(missing)}, which its config.json calls for.")
    if mismatched := report["mismatched_keys"]:
        name, found, wanted = min(mismatched)
        raise ConfigError(f"the tensor {name} is {list(found)}, but config.json calls for {list(wanted)}.")
    if extra := report["unexpected_keys"]:
        raise ConfigError(f"the checkpoint holds tensors that its config.json has no place for, such as {min(extra)}.")


@contextlib.contextmanager
def _transformers_progress(show_progress: bool) -> Iterator[None]:
    """Let transformers draw its bar only where one of ours would be drawn."""
    with progress_bar(disable=not show_progress, delay=math.inf) as our_bar:  # with that delay, it never appears
        is_hidden = our_bar.disable
    logging = transformers.utils.logging
    with contextlib.ExitStack() as restore:
        if logging.is_progress_bar_enabled() and is_hidden:
            logging.disable_progress_bar()
            restore.callback(logging.enable_progress_bar)
        yield


@contextlib.contextmanager
def _refusing(name: str) -> Iterator[None]:
    """Put the model's name to whatever stops it. Hundreds of models can fail in as many ways."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise
        reason = error if isinstance(error, ConfigError) else f"it fails with {type(error).__name__}: {error}"
        raise ConfigError(f"{name} cannot run through transformers' modules: {reason}") from error
