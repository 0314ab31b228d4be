"""What the engine is asked for when a prompt is embedded or classified, and what is made of its answer."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np

from tokenmill.admission.pooling_recipe import PoolingRecipe, Vector, read_pooling_recipe
from tokenmill.core import checks
from tokenmill.core.config import Classifier, EngineInfo, ScoreActivation
from tokenmill.core.errors import ConfigError, InvalidRequestError, RequestFailedError
from tokenmill.core.messages import Pool
from tokenmill.core.pooling import PoolingParams, Task
from tokenmill.settings.frontend_config import FrontendConfig
from tokenmill.text.tokens.tokenizer import Tokenizer

_NO_LIMIT = 1 << 30  # transformers gives a tokenizer without a limit a larger one


@dataclass(frozen=True)
class CheckedTask:
    """All that follows from pooling parameters alone. The prompts that have the same ones share it."""

    name: str  # a Task
    params: PoolingParams
    pool: Pool
    width: int  # of a vector from the engine
    normalises: bool = False
    activation: ScoreActivation = "none"

    @property
    def embeds(self) -> bool:
        return self.name in ("embed", "token_embed")


class Tasks:
    def __init__(self, config: FrontendConfig, info: EngineInfo, tokenizer: Tokenizer | None) -> None:
        self._defaults = config.pooler
        self._info = info
        self._tokenizer = tokenizer
        limit = tokenizer.hf.model_max_length if tokenizer else _NO_LIMIT
        self.tokenizer_limit = limit if limit < _NO_LIMIT else None
        try:
            self.recipe = read_pooling_recipe(config.engine.source, info.is_encoder, self.tokenizer_limit)
        except ConfigError as error:  # the model may still generate
            raise InvalidRequestError(str(error), "model") from error
        self.classifier = info.classifier or _classifier_of(self.recipe)

    @property
    def scores_pairs(self) -> bool:
        """Whether it reads both texts of a pair at once."""
        return self.classifier is not None and self.classifier.pooling != "all"

    def check(self, params: PoolingParams, task: str | None = None) -> CheckedTask:
        if not isinstance(params, PoolingParams):
            raise checks.refuse("pooling_params", "a PoolingParams", params)
        if task and params.task not in (None, task):
            raise checks.refuse("pooling_params", f"a PoolingParams for the task {task}", params)
        name = task or params.task or self._default_task()
        if name not in get_args(Task):
            raise checks.refuse("task", f"one of {', '.join(get_args(Task))}", name)
        given = {key: value for key, value in vars(params).items() if value is not None}
        params = dataclasses.replace(self._defaults.params, **given)
        if name in ("embed", "token_embed"):
            return self._check_embedding(name, params, _first_given(given, params, "normalize", "use_activation"))
        if "dimensions" in given:
            raise checks.refuse("dimensions", "left out, except for embeddings", params.dimensions)
        return self._check_classes(name, params, _first_given(given, params, "use_activation", "activation", "softmax"))

    def tokenization(self, task: CheckedTask, prompt: Any, given: Mapping[str, Any] | None) -> dict[str, Any]:
        """Unless the caller says otherwise, a text is cut where sentence-transformers would cut it."""
        options = {key: value for key, value in (given or {}).items() if value is not None}
        if task.params.truncate_prompt_tokens is not None:
            options.setdefault("truncate_prompt_tokens", task.params.truncate_prompt_tokens)
        limit = self.recipe.max_length
        fields = prompt if isinstance(prompt, Mapping) else {}
        is_text = isinstance(prompt, str) or ("prompt" in fields and fields.keys() <= {"prompt", "cache_salt"})
        if not is_text or limit is None or limit > self._info.max_model_len or "truncation" in options:
            return options
        if options.get("truncate_prompt_tokens") == -1:
            return options | {"truncate_prompt_tokens": limit}
        if "truncate_prompt_tokens" in options:
            return options
        return {"truncation_side": "right"} | options | {"truncate_prompt_tokens": limit}

    def finish(self, task: CheckedTask, pooled: bytes, token_ids: list[int]) -> Vector:
        """Return a vector, or one for each token."""
        values = np.frombuffer(pooled, np.float32).reshape(-1, task.width)
        if not np.isfinite(values).all():
            raise RequestFailedError("The result is not finite. In float16, try bfloat16 or float32.")
        values = self._embedding(task, values) if task.embeds else self._scores(task, values, token_ids)
        return values if task.pool.pooling == "all" else values[0]

    def _default_task(self) -> str:
        if self.classifier:
            is_by_token = self._defaults.is_by_token or self.classifier.pooling == "all"
            return "token_classify" if is_by_token else "classify"
        return "token_embed" if self._defaults.is_by_token else "embed"

    def _check_embedding(self, name: str, params: PoolingParams, normalises: bool | None) -> CheckedTask:
        if params.dimensions is not None:
            checks.integer("dimensions", params.dimensions, 1, self.recipe.width(self._info.hidden_size))
        pool = Pool("all" if name == "token_embed" else self._defaults.pooling or self.recipe.pooling)
        normalises = self.recipe.normalises if normalises is None else bool(normalises)
        return CheckedTask(name, params, pool, self._info.hidden_size, normalises=normalises)

    def _check_classes(self, name: str, params: PoolingParams, activates: bool | None) -> CheckedTask:
        classifier = self.classifier
        if classifier is None:
            message = f"This model has no head for the task {name}. Use embed, or a model for classes or rewards."
            raise InvalidRequestError(message, "task")
        label_tokens = self.recipe.label_tokens or tuple(map(self._id_of, classifier.label_tokens))
        checks.token_ids("classifier_from_token", list(label_tokens), self._info.vocab_size)
        pooling = classifier.pooling if label_tokens else self._defaults.pooling or classifier.pooling
        if name == "token_classify" and label_tokens:
            raise InvalidRequestError("This model scores only whole prompts. Use the task classify.", "task")
        if name != "token_classify" and pooling == "all":
            raise InvalidRequestError("This model scores each token. Use the task token_classify.", "task")
        if name == "score" and len(classifier.labels) != 1:
            message = f"A score needs a model with one label, and this has {len(classifier.labels)}. Use classify."
            raise InvalidRequestError(message, "model")
        checks.token_ids("returned_token_ids", params.returned_token_ids or [], len(classifier.labels))
        if params.step_tag_id is None and classifier.step_token and self._tokenizer:
            params.step_tag_id = self._tokenizer.added_ids.get(classifier.step_token)
        has_own_head = self._info.classifier is not None and not label_tokens
        pool = Pool("all" if name == "token_classify" else pooling, has_own_head, label_tokens)
        width = len(classifier.labels) if has_own_head else len(label_tokens) or self._info.hidden_size
        activation = classifier.activation
        if self.recipe.gives_logits is not None and len(classifier.labels) == 1:
            activation = "none" if self.recipe.gives_logits else "sigmoid"
        return CheckedTask(name, params, pool, width, activation="none" if activates is False else activation)

    def _id_of(self, token: str) -> int:
        token_ids = self._tokenizer.encode(token) if self._tokenizer else []
        if len(token_ids) != 1:
            raise InvalidRequestError(f"classifier_from_token needs a tokenizer in which {token!r} is one token.")
        return token_ids[0]

    def _embedding(self, task: CheckedTask, states: Vector) -> Vector:
        vectors = self.recipe.project(states)[:, : task.params.dimensions]
        if task.normalises:
            return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), np.float32(1e-12))
        return vectors

    def _scores(self, task: CheckedTask, logits: Vector, token_ids: list[int]) -> Vector:
        assert self.classifier
        if len(task.pool.label_tokens) > len(self.classifier.labels):
            logits = logits[:, 1:] - logits[:, :1]
        elif not task.pool.classifies and not task.pool.label_tokens:
            logits = self.recipe.project(logits)
        if task.name == "token_classify" and task.params.step_tag_id is not None:
            logits = logits[np.array(token_ids) == task.params.step_tag_id]
        if task.name == "token_classify" and task.params.returned_token_ids:
            logits = logits[:, task.params.returned_token_ids]
        if task.activation == "none":
            return logits
        others = np.logaddexp(logits, 0) if task.activation == "sigmoid" else _log_sum(logits)
        return np.exp(logits - others)


def _log_sum(logits: Vector) -> Vector:
    return np.logaddexp.reduce(logits, axis=1, keepdims=True)


def _first_given(given: dict[str, Any], params: PoolingParams, *names: str) -> bool | None:
    """Of an option with several names, the request's value wins over pooler_config's, under any of them."""
    values = [given.get(name) for name in names] + [getattr(params, name) for name in names]
    return next((bool(value) for value in values if value is not None), None)


def _classifier_of(recipe: PoolingRecipe) -> Classifier | None:
    """sentence-transformers can make a reranker of a language model's logits, or of dense layers."""
    if not recipe.label_tokens and not (recipe.is_cross_encoder and recipe.layers):
        return None
    labels = tuple(f"LABEL_{index}" for index in range(1 if recipe.label_tokens else recipe.width(0)))
    pooling = "last" if recipe.label_tokens else recipe.pooling
    return Classifier(pooling=pooling, labels=labels, activation="sigmoid" if len(labels) == 1 else "softmax")
