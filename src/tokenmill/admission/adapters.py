"""The adapters that requests name: read once, and known to the engine for as long as anything here holds them."""

import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from tokenmill.admission import peft_files
from tokenmill.admission.prompts import SoftPrompt
from tokenmill.core import checks
from tokenmill.core.adapters import AdapterRequest, LoRARequest, PromptAdapterRequest
from tokenmill.core.config import EngineInfo, ModelSource
from tokenmill.core.errors import InvalidRequestError
from tokenmill.core.messages import Command, ForgetLora, Lora
from tokenmill.core.model_files import expand_home, fetch
from tokenmill.settings.translate import FrontendConfig

_FILES = (peft_files.CONFIG, *peft_files.WEIGHTS)


@dataclass(frozen=True, eq=False)
class Adapter:
    lora: Lora | None = None
    soft_prompt: SoftPrompt | None = None


class Adapters:
    """Only `introduce` must not overlap with itself."""

    def __init__(self, config: FrontendConfig, info: EngineInfo) -> None:
        self._config, self._info = config, info
        self._lock, self._reading = threading.Lock(), threading.Lock()
        # They stay as they were read, whatever their files do.
        self.named: dict[str, tuple[AdapterRequest, Adapter]] = {}
        self._folders: dict[str, Path] = {}  # of those on the Hub
        self._recent: OrderedDict[Adapter, None] = OrderedDict()
        self._by_files: weakref.WeakValueDictionary[object, Adapter] = weakref.WeakValueDictionary()
        self._by_key: weakref.WeakValueDictionary[bytes, Adapter] = weakref.WeakValueDictionary()
        self._introduced: set[bytes] = set()

    def add(self, request: AdapterRequest) -> None:
        if not isinstance(request, AdapterRequest):
            raise checks.refuse("lora_request", "a LoRARequest", request)
        self.named[request.name] = request, self._read(request)

    def lora_ids(self) -> dict[str, int]:
        return {
            name: each.lora_int_id for name, (each, _) in self.named.copy().items() if isinstance(each, LoRARequest)
        }

    def remove_lora(self, lora_id: int) -> bool:
        return bool([self.named.pop(name) for name, each in self.lora_ids().items() if each == lora_id])

    def lora(self, request: object) -> Adapter | None:
        if not isinstance(request, LoRARequest | None):
            raise checks.refuse("lora_request", "a LoRARequest", request)
        return None if request is None else self._find(request)

    def soft_prompt(self, request: object) -> SoftPrompt | None:
        if not isinstance(request, PromptAdapterRequest | None):
            raise checks.refuse("prompt_adapter_request", "a PromptAdapterRequest", request)
        if request is None or (soft_prompt := self._find(request).soft_prompt) is None:
            return None
        count = soft_prompt.num_tokens
        if (stated := request.prompt_adapter_num_virtual_tokens) not in (None, count):
            raise checks.refuse("prompt_adapter_num_virtual_tokens", f"the adapter's {count}, or left out", stated)
        return soft_prompt

    def introduce(self, adapters: Iterable[Adapter | None]) -> list[Command]:
        """Return what the engine must be told before requests with these adapters."""
        new = {
            each.lora.key: each.lora
            for each in adapters
            if each and each.lora and each.lora.key not in self._introduced
        }
        gone = {key for key in self._introduced if key not in self._by_key} if new else set()
        self._introduced = self._introduced - gone | new.keys()
        return [*map(ForgetLora, gone), *new.values()]

    def _find(self, request: AdapterRequest) -> Adapter:
        named, adapter = self.named.get(request.name, (None, None))
        return adapter if adapter and named == request else self._read(request)

    def _read(self, request: AdapterRequest) -> Adapter:
        is_lora, engine = isinstance(request, LoRARequest), self._config.engine
        param = "lora_request" if is_lora else "prompt_adapter_request"
        if is_lora and not engine.max_loras:
            raise InvalidRequestError("To use LoRA, start the engine with enable_lora.", param)
        if not isinstance(request.path, str | os.PathLike) or not str(request.path):
            raise checks.refuse(param, "given the adapter's folder, or its id on the Hub", request.path)
        try:
            folder = self._folder(os.fspath(request.path))
            stats = [(folder / name).stat() for name in _FILES if (folder / name).exists()]
            files = (
                is_lora,
                folder,
                *((each.st_ino, each.st_size, each.st_mtime_ns, each.st_ctime_ns) for each in stats),
            )
            adapter = self._by_files.get(files) or self._load(folder, is_lora, files)
        except (ValueError, OSError) as error:
            raise InvalidRequestError(f"The adapter {request.name!r} cannot be used. {error}", param) from error
        with self._lock:
            self._recent[adapter] = None
            self._recent.move_to_end(adapter)
            if len(self._recent) > self._config.max_kept_adapters:
                self._recent.popitem(last=False)
        return adapter

    def _load(self, folder: Path, is_lora: bool, files: object) -> Adapter:
        with self._reading:  # a burst of requests reads their adapter once
            if adapter := self._by_files.get(files):
                return adapter
            if is_lora:
                lora = peft_files.read_lora(folder, self._info, self._config.engine.max_lora_rank)
                adapter = self._by_key.setdefault(lora.key, Adapter(lora))
            else:
                adapter = Adapter(soft_prompt=peft_files.read_soft_prompt(folder, self._info))
            self._by_files[files] = adapter
            return adapter

    def _folder(self, name: str) -> Path:
        if (folder := expand_home(name)).is_dir():
            return folder
        if name not in self._folders:
            model = self._config.engine.source
            self._folders[name] = fetch(ModelSource(name, None, model.download_dir, model.token), _FILES)
        return self._folders[name]
