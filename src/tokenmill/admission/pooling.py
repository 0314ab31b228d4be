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
        if self.lowers_case and isinstance(prompt, dict) and isinstance(prompt.get("prompt"), str):
            return prompt | {"prompt": prompt["prompt"].lower()}
        return prompt.lower() if self.lowers_case and isinstance(prompt, str) else prompt

    def width(self, hidden_size: int) -> int:
        return len(self.layers[-1].weight) if self.layers else hidden_size

    def finish(self, pooled: bytes, dimensions: int | None, normalises: bool | None) -> Vector:
        vector = np.frombuffer(pooled, np.float32)
        for layer in self.layers:
            vector = _ACTIVATIONS[layer.activation](layer.weight @ vector + layer.bias)
        vector = vector[:dimensions]
        if self.normalises if normalises is None else normalises:
            return vector / max(float(np.linalg.norm(vector)), 1e-12)
        return vector


def read_pooling_recipe(source: ModelSource, is_encoder: bool) -> PoolingRecipe:
    path = fetch(source, ("config.json", "modules.json", _TEXT_SETTINGS)) / "modules.json"
    pooling: Pooling = "first" if is_encoder else "last"
    if not path.exists():
        return PoolingRecipe(pooling)
    text_settings = read_json(file) if (file := path.with_name(_TEXT_SETTINGS)).exists() else {}
    layers, normalises = [], False
    try:
        for module in read_json_value(path):
            kind, name = module["type"].rpartition(".")[2], module["path"]
            if kind in ("Pooling", "Dense"):
                folder = fetch(source, (f"{name}/config.json", f"{name}/model.safetensors")) / name
                if kind == "Pooling":
                    pooling = _read_pooling(folder)
                else:
                    layers.append(_read_dense(folder))
            elif kind == "Normalize":
                normalises = True
            elif kind != "Transformer":
                raise ConfigError(f"{path} names the module {kind}, which is not supported.")
    except (KeyError, TypeError, AttributeError, OSError) as error:
        raise ConfigError(f"{path} or a module that it names is incomplete ({error!r}).") from error
    return PoolingRecipe(pooling, tuple(layers), normalises, bool(text_settings.get("do_lower_case")))


def _read_pooling(folder: Path) -> Pooling:
    config = read_json(folder / "config.json")
    chosen = [key.removeprefix("pooling_mode_") for key, value in config.items() if "_mode_" in key and value]
    modes: Any = config.get("pooling_mode") or [_OLD_MODE_KEYS.get(key, key) for key in chosen]
    mode = (modes if isinstance(modes, str) else "+".join(modes)).lower()
    if mode not in _MODES:
        raise ConfigError(f"{folder} asks for the pooling {mode!r}. These are supported: {', '.join(_MODES)}.")
    return _MODES[mode]


def _read_dense(folder: Path) -> _Dense:
    from safetensors.torch import load_file

    activation = read_json(folder / "config.json")["activation_function"].rpartition(".")[2]
    if activation not in _ACTIVATIONS:
        raise ConfigError(f"{folder} asks for the activation {activation}, which is not supported.")
    tensors = {name: tensor.float().numpy() for name, tensor in load_file(folder / "model.safetensors").items()}
    return _Dense(tensors["linear.weight"], tensors.get("linear.bias", 0.0), activation)
