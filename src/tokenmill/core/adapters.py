"""What callers pass to name an adapter."""

import os
from dataclasses import dataclass


@dataclass(unsafe_hash=True)
class LoRARequest:
    """A PEFT LoRA adapter, in a folder or on the Hub. Its files identify it; the name and the id are only labels."""

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str] = ""
    lora_local_path: str | os.PathLike[str] | None = None  # the old name
    base_model_name: str | None = None
    load_inplace: bool = False  # changed files are always read again

    def __post_init__(self) -> None:
        self.lora_path = self.lora_path or self.lora_local_path or ""

    @property
    def name(self) -> str:
        return self.lora_name

    @property
    def adapter_id(self) -> int:
        return self.lora_int_id

    @property
    def path(self) -> str | os.PathLike[str]:
        return self.lora_path


@dataclass(unsafe_hash=True)
class PromptAdapterRequest:
    """A PEFT prompt-tuning adapter: embeddings that go in front of the prompt."""

    prompt_adapter_name: str
    prompt_adapter_id: int
    prompt_adapter_local_path: str | os.PathLike[str]
    prompt_adapter_num_virtual_tokens: int | None = None  # if given, it must be the adapter's

    @property
    def name(self) -> str:
        return self.prompt_adapter_name

    @property
    def path(self) -> str | os.PathLike[str]:
        return self.prompt_adapter_local_path


AdapterRequest = LoRARequest | PromptAdapterRequest
