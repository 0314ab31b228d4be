"""Runs callers' Python logits processors, on a thread of their own so that only their requests wait."""

import inspect
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from tokenmill.core.errors import RequestFailedError
from tokenmill.core.messages import Abort, EditedLogits
from tokenmill.core.sampling_params import LogitsProcessor
from tokenmill.engine.grammar import GrammarError
from tokenmill.frontend.request import Request
from tokenmill.link.client import EngineClient

_Processors = list[tuple[LogitsProcessor, bool]]  # each with whether it takes the prompt


class LogitsProcessors:
    def __init__(self, client: EngineClient) -> None:
        self._client = client
        # One thread: a processor that several requests share need not be thread-safe.
        self._thread = ThreadPoolExecutor(1, "tokenmill-logits")
        self._by_sequence: dict[int, _Processors] = {}

    def submit(self, request: Request, sequence_id: int, logits: bytes) -> None:
        processors = self._by_sequence.setdefault(sequence_id, [])
        output_ids = list(request.samples[sequence_id].token_ids)
        self._thread.submit(self._edit, request, sequence_id, processors, output_ids, logits)

    def forget(self, sequence_id: int) -> None:
        self._by_sequence.pop(sequence_id, None)

    def _edit(
        self, request: Request, sequence_id: int, processors: _Processors, output_ids: list[int], data: bytes
    ) -> None:
        import torch

        if sequence_id not in self._by_sequence:  # it ended while it waited for this thread
            return
        try:
            if not processors:  # a processor with state offers clone(), so that each sample gets its own
                given = request.params.logits_processors or ()
                own = [each.clone() if hasattr(each, "clone") else each for each in given]
                processors += [(each, _takes_prompt(each)) for each in own]
            logits = torch.frombuffer(bytearray(data), dtype=torch.float32)
            shape = logits.shape
            for processor, takes_prompt in processors:
                leading = (list(request.prompt_token_ids),) if takes_prompt else ()
                logits = processor(*leading, output_ids, logits)
                if not isinstance(logits, torch.Tensor) or logits.shape != shape:
                    got = list(logits.shape) if isinstance(logits, torch.Tensor) else type(logits).__name__
                    raise TypeError(f"it must return a tensor of shape {list(shape)}, not {got}")
            processed = logits.detach().float().cpu().numpy().tobytes()
            request.see_logits(sequence_id, data, processed)
            self._client.send([EditedLogits(sequence_id, processed)])
        except GrammarError as error:  # a beam's
            request.error = RequestFailedError(str(error), is_callers_fault=True)
            self._client.send([Abort([sequence_id], error=str(error))])
        except BaseException as error:  # nothing else would see it on this thread, and the request would hang
            request.error = RequestFailedError(f"A logits processor failed: {type(error).__name__}: {error}")
            request.error.__cause__ = error
            self._client.send([Abort([sequence_id], error="A logits processor failed.")])


def _takes_prompt(processor: Callable[..., object]) -> bool:
    try:
        inspect.signature(getattr(processor, "forward", processor)).bind("output_ids", "logits")
    except TypeError:
        return True
    return False
