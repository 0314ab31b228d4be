"""Any family may have a head for classes or rewards in place of its output layer. The architecture's name says so."""

import re

from tokenmill.core.config import Classifier, Pooling, ScoreActivation
from tokenmill.core.errors import ConfigError
from tokenmill.models.families.reading import read_size
from tokenmill.models.loading.hf_config import HfConfig
from tokenmill.models.spec import ClassifierNames, ClassifierSpec, Names

SUFFIX = re.compile("For(SequenceClassification|TokenClassification|RewardModel|ProcessRewardModel)$", re.IGNORECASE)

_QWEN_REWARD = ClassifierNames(inner="score.0", activation="relu", output="score.2")
_BY_PROBLEM: dict[str, ScoreActivation] = {"regression": "none", "multi_label_classification": "sigmoid"}
_BY_CLASS: dict[str, ScoreActivation] = {"Identity": "none", "Sigmoid": "sigmoid", "Softmax": "softmax"}


def read_classifier(config: HfConfig, is_encoder: bool) -> Classifier | None:
    kind = _kind_of(config)
    if kind is None:
        return None
    label_tokens = tuple(config.get("classifier_from_token") or ())
    labels = _read_labels(config, kind, label_tokens)
    pooling: Pooling = "all"
    if kind == "sequenceclassification":
        pooling = "last" if not is_encoder else "mean" if config.get("classifier_pooling") == "mean" else "first"
    return Classifier(
        pooling=pooling,
        labels=labels,
        activation="none" if kind == "rewardmodel" else _read_activation(config, len(labels)),
        label_tokens=label_tokens,
        step_token="<extra_0>" if kind == "processrewardmodel" else None,
    )


def read_classifier_spec(config: HfConfig, names: Names) -> ClassifierSpec | None:
    """Return the layers of the checkpoint's head, unless its output layer serves as one."""
    classifier = read_classifier(config, is_encoder=False)
    if classifier is None or classifier.label_tokens:
        return None
    by_kind = {"sequenceclassification": names.classifier, "tokenclassification": names.token_classifier}
    reward = ClassifierNames(output="v_head") if config.get("model_type") == "internlm2" else _QWEN_REWARD
    return ClassifierSpec(names=by_kind.get(str(_kind_of(config)), reward), num_labels=len(classifier.labels))


def _kind_of(config: HfConfig) -> str | None:
    found = SUFFIX.search(str((config.get("architectures") or [""])[0]))
    return found[1].lower() if found else None


def _read_labels(config: HfConfig, kind: str, label_tokens: tuple[str, ...]) -> tuple[str, ...]:
    if label_tokens:  # of a token for no and one for yes, only the difference counts
        is_difference = len(label_tokens) == 2 and config.get("method") != "no_post_processing"
        return label_tokens[1:] if is_difference else label_tokens
    if kind == "rewardmodel":
        return ("reward",)
    if names := config.get("id2label"):
        return tuple(str(names[key]) for key in sorted(names, key=int))
    return tuple(f"LABEL_{index}" for index in range(read_size(config, "num_labels", 2)))


def _read_activation(config: HfConfig, num_labels: int) -> ScoreActivation:
    """sentence-transformers names a class of torch, under one of two keys."""
    own = (config.get("sentence_transformers") or {}).get("activation_fn")
    if path := own or config.get("sbert_ce_default_activation_function"):
        if path.rpartition(".")[2] not in _BY_CLASS:
            raise ConfigError(
                f"config.json asks for the activation {path}. These are supported: {', '.join(_BY_CLASS)}."
            )
        return _BY_CLASS[path.rpartition(".")[2]]
    return _BY_PROBLEM.get(str(config.get("problem_type")), "sigmoid" if num_labels == 1 else "softmax")
