"""The adapters that requests name: read once, and known to the engine for as long as anything here holds them."""

import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tokenmill.admission import peft_files
from tokenmill.admission.introductions import Introductions
from tokenmill.admission.prompts import SoftPrompt
from tokenmill.core import checks
from tokenmill.core.adapters import AdapterRequest, LoRARequest, PromptAdapterRequest
from tokenmill.core.config import EngineInfo, ModelSource
from tokenmill.core.errors import InvalidRequestError
from tokenmill.core.messages import Command, ForgetLora, Lora
from tokenmill.core.model_files import expand_home, fetch
from tokenmill.settings.frontend_config import FrontendConfig

_FILES = (peft_files.CONFIG, *peft_files.WEIGHTS)


@dataclass(frozen=True, eq=False)
class Adapter:
    lora: Lora | None = None
    soft_prompt: SoftPrompt | None = None


class NamedAdapter(NamedTuple):
    request: AdapterRequest
    adapter: Adapter


class Adapters:
    """Any thread may call any method, but calls of `introduce` must not overlap."""

    def __init__(self, config: FrontendConfig, info: EngineInfo) -> None:
        self._config = config
        self._info = info
        self._recent_lock = threading.Lock()
        self._load_lock = threading.Lock()
        self._hub_folders: dict[str, Path] = {}
        # These two keep adapters alive, as open requests do. Named ones stay as they were read, even if files change.
        self.named: dict[str, NamedAdapter] = {}
        self._recent: OrderedDict[Adapter, None] = OrderedDict()
        # These two only find those that are alive.
        self._by_fingerprint: weakref.WeakValueDictionary[object, Adapter] = weakref.WeakValueDictionary()
        self._introductions: Introductions[Adapter] = Introductions(ForgetLora)

    def add(self, request: AdapterRequest) -> None:
        if not isinstance(request, AdapterRequest):
            raise checks.refuse("lora_request", "a LoRARequest", request)
        self.named[request.name] = NamedAdapter(request, self._read(request))

    def lora_ids(self) -> dict[str, int]:
        named = self.named.copy()  # another thread may add one
        return {name: request.lora_int_id for name, (request, _) in named.items() if isinstance(request, LoRARequest)}

    def remove_lora(self, lora_id: int) -> bool:
        names = [name for name, named_id in self.lora_ids().items() if named_id == lora_id]
        for name in names:
            del self.named[name]
        return bool(names)

    def lora(self, request: object) -> Adapter | None:
        if not isinstance(request, LoRARequest | None):
            raise checks.refuse("lora_request", "a LoRARequest", request)
        return None if request is None else self._find(request)

    def label(self, request: object) -> tuple[str, int] | None:
        """Return a LoRA's name and id, if cache events need them, in a form that a message can carry."""
        if not isinstance(request, LoRARequest) or not self._config.engine.watching.cache_events:
            return None
        name = str(request.name).encode(errors="replace").decode()
        return name, checks.integer("lora_int_id", request.adapter_id, 0, 1 << 62)

    def soft_prompt(self, request: object) -> SoftPrompt | None:
        if not isinstance(request, PromptAdapterRequest | None):
            raise checks.refuse("prompt_adapter_request", "a PromptAdapterRequest", request)
        if request is None:
            return None
        soft_prompt = self._find(request).soft_prompt
        stated = request.prompt_adapter_num_virtual_tokens
        if soft_prompt and stated not in (None, soft_prompt.num_tokens):
            rule = f"the adapter's {soft_prompt.num_tokens}, or left out"
            raise checks.refuse("prompt_adapter_num_virtual_tokens", rule, stated)
        return soft_prompt

    def introduce(self, adapters: Iterable[Adapter | None]) -> list[Command]:
        """Return what the engine must be told before requests with these adapters."""
        loras = [adapter.lora for adapter in adapters if adapter and adapter.lora]
        return self._introductions.introduce({lora.key: lora for lora in loras})

    def _find(self, request: AdapterRequest) -> Adapter:
        named = self.named.get(request.name)
        if named and named.request == request:
            return named.adapter
        return self._read(request)

    def _read(self, request: AdapterRequest) -> Adapter:
        is_lora = isinstance(request, LoRARequest)
        param = "lora_request" if is_lora else "prompt_adapter_request"
        if is_lora and not self._config.engine.max_loras:
            raise InvalidRequestError("To use LoRA, start the engine with enable_lora.", param)
        if not isinstance(request.path, str | os.PathLike) or not str(request.path):
            raise checks.refuse(param, "given the adapter's folder, or its id on the Hub", request.path)
        try:
            folder = self._folder(os.fspath(request.path))
            fingerprint = (is_lora, folder, _file_versions(folder))
            adapter = self._by_fingerprint.get(fingerprint)
            if adapter is None:
                adapter = self._load(folder, is_lora, fingerprint)
        except (ValueError, OSError) as error:
            raise InvalidRequestError(f"The adapter {request.name!r} cannot be used. {error}", param) from error
        self._keep_recent(adapter)
        return adapter

    def _keep_recent(self, adapter: Adapter) -> None:
        with self._recent_lock:
            self._recent[adapter] = None
            self._recent.move_to_end(adapter)
            if len(self._recent) > self._config.max_kept_adapters:
                self._recent.popitem(last=False)

    def _load(self, folder: Path, is_lora: bool, fingerprint: object) -> Adapter:
        with self._load_lock:  # a burst of requests reads their adapter once
            if adapter := self._by_fingerprint.get(fingerprint):
                return adapter
            if is_lora:
                lora = peft_files.read_lora(folder, self._info, self._config.engine.max_lora_rank)
                adapter = self._introductions.intern(lora.key, Adapter(lora))
            else:
                adapter = Adapter(soft_prompt=peft_files.read_soft_prompt(folder, self._info))
            self._by_fingerprint[fingerprint] = adapter
            return adapter

    def _folder(self, name: str) -> Path:
        folder = expand_home(name)
        if folder.is_dir():
            return folder
        if name not in self._hub_folders:
            model = self._config.engine.source
            source = ModelSource(name, download_dir=model.download_dir, token=model.token)
            self._hub_folders[name] = fetch(source, _FILES)
        return self._hub_folders[name]


def _file_versions(folder: Path) -> tuple[object, ...]:
    """Return a value that changes whenever one of an adapter's files does."""
    stats = [(folder / name).stat() for name in _FILES if (folder / name).exists()]
    return tuple((stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats)
