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
    return ModelConfig(
        model=frontend.config.engine.source.name,
        max_model_len=info.max_model_len,
        vocab_size=info.vocab_size,
        hidden_size=info.hidden_size,
    )
