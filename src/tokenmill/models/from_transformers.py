"""Runs a decoder that is not built in through transformers' own modules, with paged attention plugged in."""

import contextlib
import copy
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from tokenmill.core.config import EngineConfig
from tokenmill.core.errors import ConfigError, is_out_of_memory
from tokenmill.core.log import logger
from tokenmill.core.model_files import fetch, read_json
from tokenmill.kernels.batch import Batch
from tokenmill.kernels.interface import Kernels
from tokenmill.models.base import Model
from tokenmill.models.blueprint import Blueprint
from tokenmill.models.checkpoint import close_files, open_checkpoint
from tokenmill.models.hf_config import read_eos_token_ids
from tokenmill.models.lora import LoraLayer
from tokenmill.models.sharding import cut
from tokenmill.models.transformers_attention import IMPLEMENTATION, Pass, rehearsal_batch
from tokenmill.models.transformers_config import context_length, read_config

_CHECK_STEPS = ([3, 2], [1, 1], [3, 4], [1, 1])  # how many tokens each of two sequences brings to each step
_CHECK_LENGTH = 8
_LEAST_TOLERANCE, _MOST_TOLERANCE = 1e-4, 0.5
_NOISE_MARGIN = 4


class TransformersDecoder:
    can_be_captured, is_causal = False, True

    def __init__(self, kernels: Kernels, model: Any, can_generate: bool) -> None:
        """Take a model with eager attention, and refuse it if paged attention gives other logits."""
        self._kernels, self._model, self._body, self.can_generate = kernels, model, _body_of(model), can_generate
        self._embed = model.get_input_embeddings()
        self.embeddings: Tensor = self._embed.weight
        with torch.inference_mode():
            seeded = torch.Generator().manual_seed(0)
            # Special tokens gather at both ends of a vocabulary.
            token_ids = torch.randint(len(self.embeddings) // 4, (2, _CHECK_LENGTH), generator=seeded)
            token_ids = (token_ids + len(self.embeddings) // 8).to(self.embeddings.device)
            expected, tolerance = self._eager_logits(token_ids, seeded)
            self._body.set_attn_implementation(IMPLEMENTATION)
            error = _distance(self._rehearse(token_ids, torch.empty_like(expected)), expected)
        if not error <= tolerance:
            raise ConfigError(
                f"with paged attention its logits differ from its own by {error:.2%}, where rounding explains "
                f"{tolerance:.2%}. It needs more than embeddings, positions and cached keys and values."
            )
        self.lora_layers = [
            _hooked_site(kernels, name, module)
            for name, module in model.named_modules()
            if type(module) is nn.Linear and ".experts." not in name  # an expert sees only some of the tokens
        ]

    def embed(self, token_ids: Tensor) -> Tensor:  # [num_tokens] -> [num_tokens, hidden_size]
        return self._embed(token_ids)

    def __call__(self, embeds: Tensor, caches: list[Tensor], batch: Batch) -> Tensor:
        return Pass(self._kernels, caches, batch).run(self._body, embeds).last_hidden_state[0]

    def head(self, states: Tensor, out: Tensor) -> Tensor:  # out: [num_states, vocab_size], float32
        return out.copy_(self._logits(states)) if self.can_generate else out.zero_()

    def _logits(self, states: Tensor) -> Tensor:
        # Each model scales and caps its logits in its own forward, so that runs, around a body that has the answer.
        self._body.forward = lambda *_, **__: self._output_type(last_hidden_state=states[None])
        try:
            return self._model(inputs_embeds=states[None], use_cache=False).logits[0]
        finally:
            del self._body.forward

    def _eager_logits(self, token_ids: Tensor, seeded: torch.Generator) -> tuple[Tensor, float]:
        """Return the logits, and a tolerance. Models amplify rounding very unequally, so it is measured."""
        logits = self._model(input_ids=token_ids, use_cache=False).logits.flatten(0, 1).float()
        if logits.shape[1] != len(self.embeddings):
            raise ConfigError(f"it has {len(self.embeddings)} embeddings, but {logits.shape[1]} logits.")
        if not logits.isfinite().all():
            raise ConfigError(f"its own logits are not finite in {self.embeddings.dtype}. Try a wider dtype.")
        embeds = self._embed(token_ids)
        nudges = 1 + torch.randn(embeds.shape, generator=seeded) * torch.finfo(embeds.dtype).eps
        plain, nudged = (
            self._model(inputs_embeds=each.to(embeds.dtype), use_cache=False).logits.flatten(0, 1).float()
            for each in (embeds.clone(), embeds * nudges.to(embeds.device))
        )
        return logits, min(max(_NOISE_MARGIN * _distance(nudged, plain), _LEAST_TOLERANCE), _MOST_TOLERANCE)

    def _rehearse(self, token_ids: Tensor, logits: Tensor) -> Tensor:
        """Fill in the logits as a worker would, and learn the model's shapes on the way."""
        caches: list[Tensor] = []
        starts, config = [0, 0], self._body.config
        for counts in _CHECK_STEPS:
            batch = rehearsal_batch(starts, counts, _CHECK_LENGTH, token_ids.device)
            step, embeds = Pass(Kernels(), caches, batch), self._embed(token_ids.flatten()[batch.slots])
            output, starts = step.run(self._body, embeds), [sum(pair) for pair in zip(starts, counts, strict=True)]
            if len(step.heads) < getattr(config, "decoder_layers", getattr(config, "num_hidden_layers", 1)):
                raise ConfigError("some of its layers bypass transformers' attention interface.")
            if len(set(step.heads)) > 1:
                raise ConfigError("its layers differ in the number or the size of their heads.")
            self._output_type, states = type(output), output.last_hidden_state[0]
            if states.shape != embeds.shape:
                raise ConfigError("its embeddings and its last hidden states differ in size.")
            logits[batch.slots] = self._logits(states.to(embeds.dtype)).float()
        self.num_heads, num_kv_heads, head_dim = step.heads[0]
        self.kv_heads, self.slot_shapes = range(num_kv_heads), [(2, num_kv_heads, head_dim)] * len(caches)
        return logits


def _hooked_site(kernels: Kernels, name: str, module: nn.Linear) -> LoraLayer:
    site = LoraLayer(kernels, {name: cut(module.out_features, module.in_features)})

    def add_adapters(_: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if site.assignment:
            site.add(inputs[0].reshape(-1, site.num_inputs).contiguous(), output.view(-1, output.shape[-1]))

    module.register_forward_hook(add_adapters)
    return site


def _distance(logits: Tensor, expected: Tensor) -> float:
    """Return the median token's relative error: rounding may send a few tokens to other experts."""
    return ((logits - expected).std(1) / expected.std(1).clamp(min=1e-20)).median().item()


def _body_of(model: Any) -> Any:
    """Return the innermost model that holds the embeddings: the layers, without a head or an image encoder."""
    embed = model.get_input_embeddings()
    models = [each for each in model.modules() if isinstance(each, transformers.PreTrainedModel)]
    return [each for each in models if embed in each.modules()][-1]


def read_transformers_blueprint(config: EngineConfig) -> Blueprint:
    folder = fetch(config.source)
    stored = read_json(folder / "config.json") | config.hf_overrides
    name = str((stored.get("architectures") or [stored.get("model_type")])[0])
    with _refusing(name):
        if config.parallelism.num_ranks > 1:
            raise ConfigError("only built-in families can be split over devices. Use data_parallel_size instead.")
        whole = read_config(folder, config)
        with torch.device("meta"):
            skeleton = _unloaded(whole, config, torch.float32)
        has_head = _check_modules(skeleton, name if stored.get("architectures") else type(skeleton).__name__)
        length = context_length(whole.get_text_config(), config)

    def build(kernels: Kernels, device: torch.device, dtype: torch.dtype, check_fit: Callable[[int], None]) -> Model:
        check_fit(sum(weight.numel() for weight in skeleton.parameters()) * dtype.itemsize)
        with _refusing(name):
            if config.load_format == "dummy":
                with torch.random.fork_rng([device] if device.type == "cuda" else []), device:
                    torch.manual_seed(0)
                    model, can_generate = _unloaded(whole, config, dtype), True
            else:
                model, can_generate = _load(skeleton, folder, config, dtype, has_head)
            if model.get_input_embeddings().weight.dtype != dtype:
                raise ConfigError("it keeps its embeddings in float32. Use dtype='float32'.")
            decoder = TransformersDecoder(kernels, model.to(device).eval().requires_grad_(False), can_generate)
        logger.info("%s runs through transformers' modules, without CUDA graphs.", name)
        return decoder

    eos = {"eos_token_id": stored.get("eos_token_id", getattr(whole.get_text_config(), "eos_token_id", None))}
    return Blueprint(length, stored.get("dtype") or stored.get("torch_dtype"), read_eos_token_ids(folder, eos), build)


def _unloaded(whole: Any, config: EngineConfig, dtype: torch.dtype) -> Any:
    auto = transformers.AutoModelForCausalLM
    if type(whole) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and auto.__name__ not in getattr(
        whole, "auto_map", ()
    ):
        if type(whole) not in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            raise ConfigError("it is not a decoder that generates text.")
        auto = transformers.AutoModelForImageTextToText
    options = {"dtype": dtype, "attn_implementation": "eager", "trust_remote_code": config.trust_remote_code}
    return auto.from_config(copy.deepcopy(whole), **options)


def _check_modules(skeleton: Any, architecture: str) -> bool:
    """Refuse what shows before the weights are fetched. Return whether the checkpoint must have a head."""
    body, own = _body_of(skeleton), type(skeleton).__name__
    has_head = architecture.lower() == own.lower()
    if not has_head and architecture != type(skeleton.base_model).__name__:
        raise ConfigError(f"the only decoder of its model_type is {own}. Classifiers and encoders cannot run this way.")
    for path, module in body.named_modules():
        if isinstance(module, nn.Conv1d | nn.RNNBase) or re.search("Mamba|Recurrent|Rwkv|LSTM", type(module).__name__):
            raise ConfigError(f"it has recurrent or convolutional layers, such as {path or own}.")
        if hasattr(module, "create_position_ids_from_input_ids") and hasattr(module, "token_type_embeddings"):
            raise ConfigError("it counts positions from its padding token, like RoBERTa.")
    body.set_attn_implementation(IMPLEMENTATION)
    if body.config._attn_implementation != IMPLEMENTATION:
        raise ConfigError("it bypasses transformers' attention interface.")
    return has_head


def _load(skeleton: Any, folder: Path, config: EngineConfig, dtype: torch.dtype, has_head: bool) -> tuple[Any, bool]:
    """Return the model, and whether it can generate. transformers would make up the tensors that it lacks."""
    files = {tensor.file.suffix for tensor in open_checkpoint(config.source, config.load_format).values()}
    close_files()
    bars = transformers.utils.logging
    with contextlib.ExitStack() as restore:
        if bars.is_progress_bar_enabled() and not config.show_progress:
            bars.disable_progress_bar()
            restore.callback(bars.enable_progress_bar)
        model, report = type(skeleton).from_pretrained(
            folder, config=skeleton.config, dtype=dtype, attn_implementation="eager",
            use_safetensors=".safetensors" in files, ignore_mismatched_sizes=True, output_loading_info=True,
        )  # fmt: skip
    missing = report["missing_keys"]
    if needed := [name for name in missing if has_head or name.startswith(f"{model.base_model_prefix}.")]:
        raise ConfigError(f"the checkpoint lacks the tensor {min(needed)}, which its config.json calls for.")
    if report["mismatched_keys"]:
        name, found, wanted = min(report["mismatched_keys"])
        raise ConfigError(f"the tensor {name} is {list(found)}, but config.json calls for {list(wanted)}.")
    if extra := report["unexpected_keys"]:
        raise ConfigError(f"the checkpoint holds tensors that its config.json has no place for, such as {min(extra)}.")
    return model, not missing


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
