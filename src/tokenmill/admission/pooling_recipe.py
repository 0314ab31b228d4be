"""What a checkpoint's sentence-transformers files say about making an embedding, or scoring a pair."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenmill.core.config import ModelSource, Pooling
from tokenmill.core.errors import ConfigError
from tokenmill.core.model_files import fetch, read_json, read_json_value

Vector = NDArray[np.float32]

_TEXT_SETTINGS = "sentence_bert_config.json"
_MODEL_SETTINGS = "config_sentence_transformers.json"
_MODES: dict[str, Pooling] = {"lasttoken": "last", "cls": "first", "mean": "mean", "max": "max"}
_OLD_MODE_KEYS = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max"}
_ACTIVATIONS: dict[str, Callable[[Vector], Vector]] = {
    "Identity": lambda vector: vector,
    "Tanh": np.tanh,
    "ReLU": lambda vector: np.maximum(vector, 0),
}


@dataclass(frozen=True)
class _Dense:
    weight: Vector
    bias: Vector | float
    activation: str


@dataclass
class PoolingRecipe:
    """Without sentence-transformers files: the last token's hidden state, or an encoder's first, at unit length."""

    pooling: Pooling
    layers: list[_Dense] = field(default_factory=list)
    normalises: bool = True
    lowers_case: bool = False
    max_length: int | None = None  # a longer text is cut
    prefixes: dict[str, str] = field(default_factory=dict)  # for kinds of text, such as "query"
    # For a reranker.
    is_cross_encoder: bool = False
    label_tokens: tuple[int, ...] = ()  # as in Pool: for no and for yes, or only for yes
    gives_logits: bool | None = None
    template_options: dict[str, Any] = field(default_factory=dict)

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

    def project(self, states: Vector) -> Vector:
        for layer in self.layers:
            states = _ACTIVATIONS[layer.activation](states @ layer.weight.T + layer.bias)
        return states


def read_pooling_recipe(source: ModelSource, is_encoder: bool, tokenizer_limit: int | None) -> PoolingRecipe:
    """Newer releases of sentence-transformers keep max_seq_length as the tokenizer's limit."""
    path = fetch(source, ("config.json", "modules.json", _TEXT_SETTINGS, _MODEL_SETTINGS)) / "modules.json"
    recipe = PoolingRecipe("first" if is_encoder else "last")
    if not path.exists():
        return recipe
    text_settings = _read_if_present(path.with_name(_TEXT_SETTINGS))
    model_settings = _read_if_present(path.with_name(_MODEL_SETTINGS))
    recipe.normalises = False
    try:
        for module in read_json_value(path):
            _add_module(recipe, source, module["type"].rpartition(".")[2], module["path"])
        recipe.lowers_case = bool(text_settings.get("do_lower_case"))
        recipe.max_length = int(text_settings.get("max_seq_length") or tokenizer_limit or 0) or None
        recipe.template_options = dict((text_settings.get("processing_kwargs") or {}).get("chat_template") or {})
        recipe.prefixes = {kind: str(prefix) for kind, prefix in (model_settings.get("prompts") or {}).items()}
        recipe.is_cross_encoder = model_settings.get("model_type") == "CrossEncoder"
        if activation := model_settings.get("activation_fn"):
            recipe.gives_logits = activation.endswith("Identity")
    except (KeyError, TypeError, AttributeError, ValueError, OSError) as error:
        if isinstance(error, ConfigError):
            raise
        raise ConfigError(f"{path} or a file that goes with it is incomplete ({error!r}).") from error
    return recipe


def _read_if_present(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def _add_module(recipe: PoolingRecipe, source: ModelSource, kind: str, subfolder: str) -> None:
    if kind == "Pooling":
        recipe.pooling = _read_pooling(_fetch_module(source, subfolder))
    elif kind == "Dense":
        recipe.layers.append(_read_dense(_fetch_module(source, subfolder)))
    elif kind == "Normalize":
        recipe.normalises = True
    elif kind == "LogitScore":
        config = read_json(_fetch_module(source, subfolder) / "config.json")
        tokens = config.get("false_token_id"), config["true_token_id"]
        recipe.label_tokens = tuple(int(token) for token in tokens if token is not None)
    elif kind != "Transformer":
        raise ConfigError(f"modules.json names the module {kind}, which is not supported.")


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
