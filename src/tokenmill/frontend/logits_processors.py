"""Runs callers' Python logits processors, on a thread of their own so that only their requests wait."""

import inspect
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from tokenmill.core.errors import RequestFailedError
from tokenmill.core.messages import Abort, EditedLogits
from tokenmill.core.sampling_params import LogitsProcessor
from tokenmill.engine.grammar import GrammarError
from tokenmill.frontend.request import Request
from tokenmill.link.client import EngineClient


class _Processor(NamedTuple):
    call: LogitsProcessor
    takes_prompt: bool


class LogitsProcessors:
    def __init__(self, client: EngineClient) -> None:
        self._client = client
        # One thread: a processor that several requests share need not be thread-safe.
        self._thread = ThreadPoolExecutor(1, "tokenmill-logits")
        self._by_sequence: dict[int, list[_Processor]] = {}  # the thread fills each list at its first use

    def submit(self, request: Request, sequence_id: int, logits: bytes) -> None:
        processors = self._by_sequence.setdefault(sequence_id, [])
        output_ids = list(request.samples[sequence_id].token_ids)
        self._thread.submit(self._edit, request, sequence_id, processors, output_ids, logits)

    def forget(self, sequence_id: int) -> None:
        self._by_sequence.pop(sequence_id, None)

    def _edit(
        self, request: Request, sequence_id: int, processors: list[_Processor], output_ids: list[int], raw: bytes
    ) -> None:
        if sequence_id not in self._by_sequence:  # it ended while it waited for this thread
            return
        try:
            if not processors:
                processors.extend(map(_for_one_sample, request.params.logits_processors or ()))
            processed = _apply(processors, request.prompt_token_ids, output_ids, raw)
            request.see_logits(sequence_id, raw, processed)
            self._client.send([EditedLogits(sequence_id, processed)])
        except GrammarError as error:  # beam search applies its grammar in see_logits
            request.error = RequestFailedError(str(error), is_callers_fault=True)
            self._client.send([Abort([sequence_id], error=str(error))])
        except BaseException as error:  # nothing else would see it on this thread, and the request would hang
            request.error = RequestFailedError(f"A logits processor failed: {type(error).__name__}: {error}")
            request.error.__cause__ = error
            self._client.send([Abort([sequence_id], error="A logits processor failed.")])


def _apply(processors: list[_Processor], prompt_ids: list[int], output_ids: list[int], raw: bytes) -> bytes:
    import torch

    logits = torch.frombuffer(bytearray(raw), dtype=torch.float32)  # [vocab_size]
    shape = logits.shape
    for processor in processors:
        token_lists = (list(prompt_ids), output_ids) if processor.takes_prompt else (output_ids,)
        logits = processor.call(*token_lists, logits)
        if not isinstance(logits, torch.Tensor) or logits.shape != shape:
            got = list(logits.shape) if isinstance(logits, torch.Tensor) else type(logits).__name__
            raise TypeError(f"it must return a tensor of shape {list(shape)}, not {got}")
    return logits.detach().float().cpu().numpy().tobytes()


def _for_one_sample(processor: LogitsProcessor) -> _Processor:
    if hasattr(processor, "clone"):  # it has state, which samples must not share
        processor = processor.clone()
    return _Processor(processor, takes_prompt=_takes_prompt(processor))


def _takes_prompt(processor: Callable[..., object]) -> bool:
    try:
        inspect.signature(getattr(processor, "forward", processor)).bind("output_ids", "logits")
    except TypeError:
        return True
    return False
