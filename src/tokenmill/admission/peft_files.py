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
    "use_dora", "use_qalora", "use_bdlora", "lora_bias", "layer_replication", "alora_invocation_tokens", "arrow_config",
    "trainable_token_indices", "target_parameters",
)  # fmt: skip


def read_lora(folder: Path, info: EngineInfo, max_rank: int) -> Lora:
    import torch

    config, tensors = _read(folder, "LORA")
    for key in filter(config.get, _UNSUPPORTED):
        raise ConfigError(f"It uses {key}, which is not supported. Merge it into the model.")
    if str(config.get("init_lora_weights")).lower().startswith(("pissa", "olora", "corda", "lora_ga", "astra")):
        raise ConfigError("Its training changed the base weights too. Have PEFT convert it to plain LoRA.")
    factors: dict[str, dict[str, Any]] = {}
    for name, tensor in sorted(tensors.items()):
        if info.is_encoder and ".pooler." in name:  # embeddings do not pass through it
            continue
        if match := _FACTOR.fullmatch(name):
            factors.setdefault(match[1], {})[match[2]] = tensor
        elif not _is_mere_copy(name, tensor, info):
            raise ConfigError(f"It replaces {name}, which LoRA alone cannot do. Merge it into the model.")
    if not factors:
        raise ConfigError("It holds no LoRA weights.")

    sizes, parts = {}, []
    for module, pair in factors.items():
        target = _target(module, info)
        (num_outputs, num_inputs), shapes = info.lora_targets[target], [list(each.shape) for each in pair.values()]
        rank = max(shapes[0][:1], default=0)
        sizes[target] = num_outputs, rank, num_inputs
        if shapes != [[rank, num_inputs], [num_outputs, rank]] or not rank:
            raise ConfigError(
                f"Its factors for {module} are {shapes}, but the model needs [rank, {num_inputs}] and "
                f"[{num_outputs}, rank]. It was made for another model."
            )
        if rank > max_rank:
            raise ConfigError(f"Its rank is {rank}, but max_lora_rank is {max_rank}. Raise that.")
        scale = _alpha(config, module) / (rank**0.5 if config.get("use_rslora") else rank)
        parts += [each.flatten().to(getattr(torch, info.dtype)) for each in (pair["A"], pair["B"].float() * scale)]
    if not all(part.isfinite().all() for part in parts):
        raise ConfigError(f"It holds NaN, infinity or values too large for {info.dtype}.")
    weights = torch.cat(parts).view(torch.uint8).numpy().tobytes()
    return Lora(hashlib.sha256(hashlib.sha256(weights).digest() + repr(sizes).encode()).digest(), sizes, weights)


def read_soft_prompt(folder: Path, info: EngineInfo) -> SoftPrompt:
    rows = embeds.check_shape(_read(folder, "PROMPT_TUNING", "P_TUNING")[1].get("prompt_embeddings"), info)
    return SoftPrompt(len(rows), embeds.to_bytes(rows, info))


def _read(folder: Path, *kinds: str) -> tuple[dict[str, Any], dict[str, Any]]:
    import safetensors.torch
    import torch

    file = next((folder / name for name in WEIGHTS if (folder / name).exists()), None)
    if file is None or not (folder / CONFIG).exists():
        raise ConfigError(f"{folder} must hold {CONFIG} and {' or '.join(WEIGHTS)}, as PEFT saves them.")
    config = read_json(folder / CONFIG)
    if (kind := str(config.get("peft_type") or kinds[0]).upper()) not in kinds:
        raise ConfigError(f"Its peft_type is {kind[:50]!r}, not {kinds[0]!r}.")
    try:  # read, not mapped: a trainer may write over the file meanwhile
        if file.suffix == ".safetensors":
            return config, safetensors.torch.load(file.read_bytes())
        return config, {str(name): each.detach() for name, each in torch.load(file, "cpu", weights_only=True).items()}
    except Exception as error:
        raise ConfigError(f"{file} is cut short, damaged or holds more than tensors. Save it again.") from error


def _is_mere_copy(name: str, tensor: Any, info: EngineInfo) -> bool:
    """PEFT saves the embeddings and the head beside their adapters. Added tokens show in the rows' lengths."""
    import torch

    module = name.removeprefix("base_model.model.").removesuffix(".base_layer.weight")
    if not name.endswith(".base_layer.weight") or tensor.shape != (info.vocab_size, info.hidden_size):
        return False
    if info.lora_targets[_target(module, info)] == tensor.shape:  # the head, which may be quantized here
        return True
    lengths = torch.frombuffer(bytearray(info.embedding_lengths), dtype=torch.float32)
    return torch.cat([rows.float().norm(dim=1) for rows in tensor.split(4096)]).allclose(lengths, rtol=0.01, atol=1e-4)


def _target(module: str, info: EngineInfo) -> str:
    """An adapter that was trained on a model without its head lacks the first part of each name."""
    found = [module] if module in info.lora_targets else [n for n in info.lora_targets if n.partition(".")[2] == module]
    if not found:
        raise ConfigError(
            f"It adapts {module}, which this model lacks or cannot adapt. Use the model that it was made for, "
            "or merge it into that."
        )
    return found[0]


def _alpha(config: dict[str, Any], module: str) -> float:
    try:
        own = (
            value
            for key, value in (config.get("alpha_pattern") or {}).items()
            if re.fullmatch(rf"(.*\.)?({key})", module)
        )
        return float(next(own, config.get("lora_alpha", 8)))
    except (TypeError, ValueError, AttributeError, OverflowError, re.error) as error:
        raise ConfigError(f"Its lora_alpha or alpha_pattern is not valid: {error}") from None
