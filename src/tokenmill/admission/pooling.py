"""How a checkpoint's sentence-transformers files say to make an embedding."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenmill.core.config import ModelSource
from tokenmill.core.errors import ConfigError
from tokenmill.core.messages import Pooling
from tokenmill.core.model_files import fetch, read_json, read_json_value

Vector = NDArray[np.float32]

_TEXT_SETTINGS = "sentence_bert_config.json"
_MODES: dict[str, Pooling] = {"lasttoken": "last", "cls": "first", "mean": "mean", "max": "max"}
_OLD_MODE_KEYS = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max"}
_ACTIVATIONS: dict[str, Callable[[Vector], Vector]] = {"Identity": lambda vector: vector, "Tanh": np.tanh}


@dataclass(frozen=True)
class _Dense:
    weight: Vector
    bias: Vector | float
    activation: str


@dataclass(frozen=True)
class PoolingRecipe:
    """Without sentence-transformers files: the last token's hidden state, or an encoder's first, at unit length."""

    pooling: Pooling
    layers: tuple[_Dense, ...] = ()
    normalises: bool = True
    lowers_case: bool = False

    def adapt(self, prompt: Any) -> Any:
        """Return the prompt in lower case, if the checkpoint wants that."""
        if not self.lowers_case:
            return prompt
        if isinstance(prompt, str):
            return prompt.lower()
        if isinstance(prompt, dict) and isinstance(prompt.get("prompt"), str):
            return prompt | {"prompt": prompt["prompt"].lower()}
        return prompt

    def width(self, hidden_size: int) -> int:
        return len(self.layers[-1].weight) if self.layers else hidden_size

    def finish(self, pooled: bytes, dimensions: int | None, normalises: bool | None) -> Vector:
        vector = np.frombuffer(pooled, np.float32)
        for layer in self.layers:
            vector = _ACTIVATIONS[layer.activation](layer.weight @ vector + layer.bias)
        vector = vector[:dimensions]
        if normalises is None:
            normalises = self.normalises
        if normalises:
            return vector / max(float(np.linalg.norm(vector)), 1e-12)
        return vector


def read_pooling_recipe(source: ModelSource, is_encoder: bool) -> PoolingRecipe:
    path = fetch(source, ("config.json", "modules.json", _TEXT_SETTINGS)) / "modules.json"
    pooling: Pooling = "first" if is_encoder else "last"
    if not path.exists():
        return PoolingRecipe(pooling)
    text_settings_path = path.with_name(_TEXT_SETTINGS)
    text_settings = read_json(text_settings_path) if text_settings_path.exists() else {}
    layers = []
    normalises = False
    try:
        for module in read_json_value(path):
            kind = module["type"].rpartition(".")[2]
            subfolder = module["path"]
            if kind == "Pooling":
                pooling = _read_pooling(_fetch_module(source, subfolder))
            elif kind == "Dense":
                layers.append(_read_dense(_fetch_module(source, subfolder)))
            elif kind == "Normalize":
                normalises = True
            elif kind != "Transformer":
                raise ConfigError(f"{path} names the module {kind}, which is not supported.")
    except (KeyError, TypeError, AttributeError, OSError) as error:
        raise ConfigError(f"{path} or a module that it names is incomplete ({error!r}).") from error
    lowers_case = bool(text_settings.get("do_lower_case"))
    return PoolingRecipe(pooling, layers=tuple(layers), normalises=normalises, lowers_case=lowers_case)


def _fetch_module(source: ModelSource, subfolder: str) -> Path:
    return fetch(source, (f"{subfolder}/config.json", f"{subfolder}/model.safetensors")) / subfolder


def _read_pooling(folder: Path) -> Pooling:
    config = read_json(folder / "config.json")
    modes = config.get("pooling_mode")
    if not modes:  # older files have a flag for each mode
        flags = [key.removeprefix("pooling_mode_") for key, value in config.items() if "_mode_" in key and value]
        modes = [_OLD_MODE_KEYS.get(flag, flag) for flag in flags]
    if isinstance(modes, str):
        modes = [modes]
    mode = "+".join(modes).lower()
    if mode not in _MODES:
        raise ConfigError(f"{folder} asks for the pooling {mode!r}. These are supported: {', '.join(_MODES)}.")
    return _MODES[mode]


def _read_dense(folder: Path) -> _Dense:
    from safetensors.torch import load_file

    config = read_json(folder / "config.json")
    activation = config["activation_function"].rpartition(".")[2]
    if activation not in _ACTIVATIONS:
        raise ConfigError(f"{folder} asks for the activation {activation}, which is not supported.")
    tensors = {name: tensor.float().numpy() for name, tensor in load_file(folder / "model.safetensors").items()}
    return _Dense(weight=tensors["linear.weight"], bias=tensors.get("linear.bias", 0.0), activation=activation)
