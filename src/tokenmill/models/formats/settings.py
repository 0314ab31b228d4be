"""Reads which weight format a checkpoint says it has, and refuses those that are not supported."""

from pathlib import Path

from tokenmill.core.errors import ConfigError
from tokenmill.core.model_files import read_json
from tokenmill.models.formats.table import FORMATS
from tokenmill.models.loading.hf_config import HfConfig
from tokenmill.models.loading.quantization import SIDE_FILES, Quantization, Settings, unsupported

_ALIASES = {"fbgemm-fp8": "fp8", "modelopt-fp4": "modelopt", "modelopt-mixed": "modelopt", "gpt-oss-mxfp4": "mxfp4"}


def read_quantization(folder: Path, config: HfConfig, requested: str | None) -> Quantization | None:
    """Return the checkpoint's format. `requested` is the quantization argument, which must agree with it."""
    settings = _find_settings(folder, config)
    if not settings:
        if requested is None:
            return None
        if requested != "fp8":
            raise ConfigError(
                f"quantization={requested!r} needs a checkpoint in that format. Only fp8 is done on load."
            )
        return Quantization(method="fp8 on load", rounds_inputs=True)

    found = _parse(settings)
    if requested and not _is_name_for(requested, found):
        raise ConfigError(
            f"quantization={requested!r} was asked for, but the checkpoint is {found.method}. Leave it out."
        )
    return found


def _find_settings(folder: Path, config: HfConfig) -> Settings | None:
    if settings := config.get("quantization_config") or config.get("compression_config"):
        is_from_modelopt = "quant_algo" in settings  # whose older releases name no method
        return {"quant_method": "modelopt"} | settings if is_from_modelopt else settings
    for name, method in SIDE_FILES.items():
        if (folder / name).exists():
            return {"quant_method": method} | read_json(folder / name)
    return None


def _is_name_for(name: str, quantization: Quantization) -> bool:
    if name == "fp8" and quantization.rounds_inputs:  # compressed-tensors can hold FP8 too
        return True
    alias = "fbgemm_fp8" if quantization.method == "fp8" else "moe_wna16"
    return name in (quantization.method, alias)


def _parse(settings: Settings) -> Quantization:
    method = str(settings.get("quant_method")).lower().replace("_", "-")
    for candidate in FORMATS:
        if candidate.name == _ALIASES.get(method, method):
            return candidate.read_settings(settings)
    raise unsupported(method)
