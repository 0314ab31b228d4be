"""What LLM, LLMEngine and AsyncLLMEngine share: an engine, and every open request's state on the caller's side."""

import copy
import time
from collections.abc import Iterable, Mapping
from typing import Any

from tokenmill.api.admission import Admission
from tokenmill.api.args import EngineArgs
from tokenmill.api.client import EngineClient, ProcessClient, ThreadClient, has_gpu
from tokenmill.api.logits_processors import LogitsProcessors
from tokenmill.api.prompts import PromptType, read_prompt
from tokenmill.api.request import Request
from tokenmill.api.sampling_defaults import read_sampling_defaults
from tokenmill.api.translate import translate
from tokenmill.core import checks
from tokenmill.core.errors import ConfigError, EngineDeadError, InvalidRequestError, RequestFailedError
from tokenmill.core.log import configure_logging, logger
from tokenmill.core.messages import Abort, Command, Died, FinishReason, Ready, Report, ResetPrefixCache, Start, Stats
from tokenmill.core.model_files import fetch
from tokenmill.core.sampling_params import SamplingParams
from tokenmill.text.tokenizer import Tokenizer


class Frontend:
    """`prepare` and `receive` may run on any thread. The other methods must not overlap."""

    def __init__(self, args: EngineArgs, offline: bool) -> None:
        configure_logging()
        config = translate(args)
        in_process = config.engine_in_process
        if in_process is None:
            in_process = offline and (config.engine.device == "cpu" or not has_gpu())
        self._client: EngineClient = ThreadClient() if in_process else ProcessClient()
        self._death: Died | None = None
        try:
            self.sampling_defaults = read_sampling_defaults(config)
            # A child starts while the tokenizer loads. A thread would gain nothing, and could not be interrupted.
            if not in_process:
                self._client.send([Start(config.engine)])
            source = config.tokenizer
            self.tokenizer = Tokenizer.load(fetch(source), config.trust_remote_code) if source else None
            if in_process:
                self._client.send([Start(config.engine)])
            ready = self._client.receive()
            if not isinstance(ready, Ready):
                raise self._record_death(ready)
        except BaseException:
            self._client.close()
            raise
        self.info = ready.info
        self.stats = Stats()
        self.requests: dict[str, Request] = {}
        self._by_sequence: dict[int, Request] = {}
        self._admission = Admission(config, self.info, self.tokenizer)
        self._processors = LogitsProcessors(self._client)

    def prepare(
        self,
        request_id: str,
        prompt: PromptType,
        params: SamplingParams,
        priority: int = 0,
        tokenization: Mapping[str, Any] | None = None,
        lora_request: object = None,
    ) -> Request:
        """Check and tokenize a request, without queueing it."""
        if lora_request is not None:
            raise InvalidRequestError(
                "LoRA adapters are not supported. Merge the adapter into the model.", "lora_request"
            )
        if not isinstance(params, SamplingParams):
            raise checks.refuse("sampling_params", "a SamplingParams", params)
        params = copy.copy(params)
        params.__post_init__()  # fields may have been set since; this also copies its lists
        tokenization = {"truncate_prompt_tokens": params.truncate_prompt_tokens, **(tokenization or {})}
        parsed = read_prompt(prompt, self.info, self.tokenizer, tokenization)
        sequences = self._admission.sequences(parsed, params, priority)
        return Request(request_id, parsed, params, sequences, self.tokenizer, self._admission.primary_eos)

    def submit(self, requests: list[Request]) -> None:
        self.check_alive()
        for request in requests:
            if request.id in self.requests:
                raise InvalidRequestError(f"The request id {request.id!r} is in use. Give a new one.", "request_id")
        for request in requests:
            self.requests[request.id] = request
            self._by_sequence.update(dict.fromkeys(request.samples, request))
        self._client.send([sequence for request in requests for sequence in request.sequences])

    def abort(self, request_ids: Iterable[str]) -> list[Request]:
        """End these requests, and return those that were open."""
        requests = [self.requests[request_id] for request_id in set(request_ids) if request_id in self.requests]
        if requests:
            self._client.send([self._close(request, "abort") for request in requests])
        return requests

    def reset_prefix_cache(self) -> None:
        self._client.send([ResetPrefixCache()])

    def receive(self) -> Report:
        """Wait for the engine's next report."""
        self.check_alive()
        event = self._client.receive()
        if not isinstance(event, Report):
            raise self._record_death(event)
        return event

    def absorb(self, report: Report) -> list[Request]:
        """Apply a report, and return the requests that have an output to show."""
        self.stats, now = report.stats, time.time()
        changed: dict[str, Request] = {}
        commands: list[Command] = []
        for update in report.updates:
            if (request := self._by_sequence.get(update.id)) is None:
                continue  # it ended here while the engine ran ahead
            if update.logits is not None:
                self._processors.submit(request, update.id, update.logits)
                continue
            if update.error is not None:
                request.error = request.error or RequestFailedError(update.error)
                logger.error("Request %r failed: %r", request.id, str(request.error))
                commands.append(self._close(request, "error"))
            elif request.extend(update, now).finish_reason:
                self._forget(update.id)
                if not update.finish_reason:
                    commands.append(Abort([update.id]))
                if request.finished:
                    self._close(request, "stop")
            if request.finished or request.streams:
                changed[request.id] = request
        if commands:
            self._client.send(commands)
        return list(changed.values())

    def require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise InvalidRequestError("There is no tokenizer, because skip_tokenizer_init is set.")
        return self.tokenizer

    def check_alive(self) -> None:
        if self._death:
            raise EngineDeadError(self._death.message)

    def shut_down(self) -> None:
        self._death = self._death or Died("The engine was shut down.")
        self._client.close()

    def _close(self, request: Request, reason: FinishReason) -> Abort:
        """Let go of a request, and return the command that makes the engine do the same."""
        request.cut_short(reason)
        request.sequences = []  # they may hold large embeddings
        for sequence_id in request.samples:
            self._forget(sequence_id)
        del self.requests[request.id]
        return Abort(list(request.samples))

    def _forget(self, sequence_id: int) -> None:
        self._by_sequence.pop(sequence_id, None)
        self._processors.forget(sequence_id)

    def _record_death(self, event: object) -> Exception:
        assert isinstance(event, Died)
        self._death = self._death or event
        return (ConfigError if event.bad_config else EngineDeadError)(self._death.message)
