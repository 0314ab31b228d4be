"""Reads the adapters that PEFT saves, and checks them against the model."""

import hashlib
import re
from pathlib import Path
from typing import Any

from tokenmill.admission import embeds
from tokenmill.admission.prompts import SoftPrompt
from tokenmill.core.config import EngineInfo
from tokenmill.core.errors import ConfigError
from tokenmill.core.messages import Lora
from tokenmill.core.model_files import read_json

CONFIG = "adapter_config.json"
WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")

_FACTOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_(?:embedding_)?([AB])(?:\.default)?(?:\.weight)?")
_UNSUPPORTED = (
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "lora_bias",
    "layer_replication",
    "alora_invocation_tokens",
    "arrow_config",
    "trainable_token_indices",
    "target_parameters",
)
_INITS_THAT_CHANGE_THE_BASE = ("pissa", "olora", "corda", "lora_ga", "astra")


def read_lora(folder: Path, info: EngineInfo, max_rank: int) -> Lora:
    import torch

    config, tensors = _read(folder, "LORA")
    _check_plain_lora(config)
    dtype = getattr(torch, info.dtype)
    shapes = {}
    parts = []
    for module, factors in _factors_by_module(tensors, info).items():
        target = _target(module, info)
        num_outputs, num_inputs = info.lora_targets[target]
        rank = _checked_rank(module, factors, num_outputs, num_inputs)
        if rank > max_rank:
            raise ConfigError(f"Its rank is {rank}, but max_lora_rank is {max_rank}. Raise that.")
        shapes[target] = (num_outputs, rank, num_inputs)
        scale = _alpha(config, module) / (rank**0.5 if config.get("use_rslora") else rank)
        scaled_b = factors["B"].float() * scale
        parts += [factors["A"].flatten().to(dtype), scaled_b.flatten().to(dtype)]
    if not all(part.isfinite().all() for part in parts):
        raise ConfigError(f"It holds NaN, infinity or values too large for {info.dtype}.")
    weights = torch.cat(parts).view(torch.uint8).numpy().tobytes()
    weights_digest = hashlib.sha256(weights).digest()
    key = hashlib.sha256(weights_digest + repr(shapes).encode()).digest()
    return Lora(key=key, shapes=shapes, weights=weights)


def read_soft_prompt(folder: Path, info: EngineInfo) -> SoftPrompt:
    _, tensors = _read(folder, "PROMPT_TUNING", "P_TUNING")
    rows = embeds.check_shape(tensors.get("prompt_embeddings"), info)
    return SoftPrompt(num_tokens=len(rows), embeds=embeds.to_bytes(rows, info))


def _check_plain_lora(config: dict[str, Any]) -> None:
    for key in _UNSUPPORTED:
        if config.get(key):
            raise ConfigError(f"It uses {key}, which is not supported. Merge it into the model.")
    if str(config.get("init_lora_weights")).lower().startswith(_INITS_THAT_CHANGE_THE_BASE):
        raise ConfigError("Its training changed the base weights too. Have PEFT convert it to plain LoRA.")


def _factors_by_module(tensors: dict[str, Any], info: EngineInfo) -> dict[str, dict[str, Any]]:
    """Return each module's tensors under the keys "A" and "B", in that order."""
    factors: dict[str, dict[str, Any]] = {}
    for name, tensor in sorted(tensors.items()):
        if info.is_encoder and ".pooler." in name:  # embeddings do not pass through it
            continue
        if match := _FACTOR.fullmatch(name):
            module, letter = match.groups()
            factors.setdefault(module, {})[letter] = tensor
        elif not _is_copy_of_base(name, tensor, info):
            raise ConfigError(f"It replaces {name}, which LoRA alone cannot do. Merge it into the model.")
    if not factors:
        raise ConfigError("It holds no LoRA weights.")
    return factors


def _checked_rank(module: str, factors: dict[str, Any], num_outputs: int, num_inputs: int) -> int:
    shapes = [list(factor.shape) for factor in factors.values()]
    rank = shapes[0][0] if shapes[0] else 0
    if not rank or shapes != [[rank, num_inputs], [num_outputs, rank]]:
        raise ConfigError(
            f"Its factors for {module} are {shapes}, but the model needs [rank, {num_inputs}] and "
            f"[{num_outputs}, rank]. It was made for another model."
        )
    return rank


def _read(folder: Path, *kinds: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the config and the tensors of an adapter whose peft_type is one of `kinds`."""
    import safetensors.torch
    import torch

    file = next((folder / name for name in WEIGHTS if (folder / name).exists()), None)
    if file is None or not (folder / CONFIG).exists():
        raise ConfigError(f"{folder} must hold {CONFIG} and {' or '.join(WEIGHTS)}, as PEFT saves them.")
    config = read_json(folder / CONFIG)
    kind = str(config.get("peft_type") or kinds[0]).upper()
    if kind not in kinds:
        raise ConfigError(f"Its peft_type is {kind[:50]!r}, not {kinds[0]!r}.")
    try:  # read, not mapped: a trainer may write over the file meanwhile
        if file.suffix == ".safetensors":
            return config, safetensors.torch.load(file.read_bytes())
        saved = torch.load(file, "cpu", weights_only=True)
        return config, {str(name): tensor.detach() for name, tensor in saved.items()}
    except Exception as error:
        raise ConfigError(f"{file} is cut short, damaged or holds more than tensors. Save it again.") from error


def _is_copy_of_base(name: str, tensor: Any, info: EngineInfo) -> bool:
    """Whether it is the model's unchanged embeddings or head, which PEFT saves beside their adapters."""
    import torch

    module = name.removeprefix("base_model.model.").removesuffix(".base_layer.weight")
    if not name.endswith(".base_layer.weight") or tensor.shape != (info.vocab_size, info.hidden_size):
        return False
    if info.lora_targets[_target(module, info)] == tensor.shape:  # the head, which may be quantized here
        return True
    # Added tokens show in the rows' lengths.
    base_lengths = torch.frombuffer(bytearray(info.embedding_lengths), dtype=torch.float32)
    lengths = torch.cat([rows.float().norm(dim=1) for rows in tensor.split(4096)])
    return lengths.allclose(base_lengths, rtol=0.01, atol=1e-4)


def _target(module: str, info: EngineInfo) -> str:
    """Return the model's name for a module that an adapter names."""
    # One that was trained beside a vision tower has a longer prefix.
    shortened = [module.replace(f"model.{part}.", "model.", 1) for part in ("language_model", "text_model")]
    for name in (module, *shortened, module.removeprefix("language_model.")):
        if name in info.lora_targets:
            return name
    # An adapter that was trained on a model without its head lacks the first part of each name.
    for target in info.lora_targets:
        if target.partition(".")[2] == module:
            return target
    raise ConfigError(
        f"It adapts {module}, which this model lacks or cannot adapt. Use the model that it was made for, "
        "or merge it into that."
    )


def _alpha(config: dict[str, Any], module: str) -> float:
    try:
        for pattern, alpha in (config.get("alpha_pattern") or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return float(alpha)
        return float(config.get("lora_alpha", 8))
    except (TypeError, ValueError, AttributeError, OverflowError, re.error) as error:
        raise ConfigError(f"Its lora_alpha or alpha_pattern is not valid: {error}") from None
