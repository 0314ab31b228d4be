"""The few facts that vLLM programs read from `engine.model_config`."""

from dataclasses import dataclass

from tokenmill.frontend.frontend import Frontend


@dataclass(frozen=True)
class ModelConfig:
    model: str
    max_model_len: int
    vocab_size: int
    hidden_size: int

    def get_vocab_size(self) -> int:
        return self.vocab_size

    def get_hidden_size(self) -> int:
        return self.hidden_size


def describe_model(frontend: Frontend) -> ModelConfig:
    info = frontend.info
    return ModelConfig(frontend.config.engine.source.name, info.max_model_len, info.vocab_size, info.hidden_size)
