"""What LLM, LLMEngine and AsyncLLMEngine share: an engine, and every open request's state on the caller's side."""

import copy
import dataclasses
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

import msgspec

from tokenmill.admission.adapters import Adapters
from tokenmill.admission.admission import Admission, CheckedParams
from tokenmill.admission.chat_prompt import chat_prompt
from tokenmill.admission.hand_off import hand_off
from tokenmill.admission.pictures import Pictures
from tokenmill.admission.prompts import PromptType, read_prompt
from tokenmill.admission.structured import StructuredOutputs
from tokenmill.core import checks
from tokenmill.core.adapters import LoRARequest
from tokenmill.core.calls import Action, Outcome, Repeatable, ResetPrefixCache, Status
from tokenmill.core.errors import EngineDeadError, InvalidRequestError, RequestFailedError
from tokenmill.core.log import configure_logging, logger
from tokenmill.core.messages import Abort, Command, Died, FinishReason, NewRequest, Pool, Report, Stats, Update
from tokenmill.core.notes import Notes
from tokenmill.core.sampling_params import SamplingParams
from tokenmill.frontend.beams import BeamSearch
from tokenmill.frontend.logits_processors import LogitsProcessors
from tokenmill.frontend.request import Request
from tokenmill.frontend.sample import TextRules
from tokenmill.frontend.tracing import Tracer
from tokenmill.link.client import STOPPED
from tokenmill.link.starting import runs_in_process, start_engine
from tokenmill.settings.args import EngineArgs
from tokenmill.settings.translate import translate
from tokenmill.text.chat.messages import ImageMarkup, Message
from tokenmill.text.chat.templates import ChatTemplates, Rendering
from tokenmill.text.formats.reasoning import ReasoningState
from tokenmill.text.formats.tool_formats import ToolFormat
from tokenmill.text.grammars.calls import OptionalCalls
from tokenmill.text.parsers.choice import has_only_token_markers
from tokenmill.text.tokens.tokenizer import Tokenizer


@dataclasses.dataclass(frozen=True)
class Parsing:
    """Says that a reply will be split into reasoning, content and tool calls."""

    tool_format: ToolFormat | None = None
    is_continued: bool = False  # the prompt ends inside the reply


class Observer(Protocol):
    """Sees what happens to requests, for metrics."""

    def on_report(self, report: Report, token_gaps_s: list[float]) -> None: ...

    def on_first_token(self, request: Request) -> None: ...

    def on_close(self, request: Request) -> None: ...


class Frontend:
    """Checking, rendering, preparing and `receive` may run on any thread. The other methods must not overlap."""

    def __init__(self, args: EngineArgs, offline: bool) -> None:
        configure_logging()
        config = translate(args)
        self.config = config
        self._tracer = Tracer(config.traces_endpoint) if config.traces_endpoint else None
        started = start_engine(config, offline)
        self._client, self.info, self.tokenizer, self.parsers, self.sampling_defaults = started
        self.shares_process = runs_in_process(config, offline)  # with the engine
        self.reply_format = self.parsers.reply_format
        self._death: Died | None = None
        self.stats = Stats.at_start(self.info.capacity)
        self.requests: dict[str, Request] = {}
        self.held: list[Request] | None = None  # while the others drain, new requests wait here
        self.update_lock = threading.RLock()  # is held while a whole weight update is sent
        self._by_sequence: dict[int, Request] = {}
        self.num_sequences = 0  # that are open. A beam search counts for its width
        takes_images = self.info.capacity.vision is not None
        self._templates = ChatTemplates(self.tokenizer, self.reply_format, takes_images) if self.tokenizer else None
        self.pictures = Pictures(config, self.info)
        self._admission = Admission(config, self.info, self.tokenizer, self.reply_format)
        self.adapters = Adapters(config, self.info)
        self._processors = LogitsProcessors(self._client)
        eos_ids = self._admission.eos_ids
        self._structured = StructuredOutputs(config, self._client, self.tokenizer, self.info.vocab_size, eos_ids)
        if not offline:  # at the first grammar, this would stall the open streams
            self._structured.share_vocabulary()
        if not offline and takes_images:
            try:
                self.pictures.warm_up()
            except InvalidRequestError as error:
                logger.warning("Images will be refused: %s", error)
        self.observer: Observer | None = None

    def chat_prompt(self, messages: Sequence[Message], rendering: Rendering) -> dict[str, Any]:
        tokenizer = self.require_tokenizer()
        assert self._templates
        pieces, images = self._templates.render(messages, rendering, self._image_markup)
        prompt = chat_prompt(pieces, tokenizer, self.info)
        return prompt | {"multi_modal_data": {"image": images}} if images else prompt

    def with_images_read(self, prompt: dict[str, Any], add_special_tokens: bool) -> dict[str, Any]:
        """Return the same prompt with all its token ids, for a caller who counts them."""
        if "multi_modal_data" not in prompt or "prompt_embeds" in prompt:
            return prompt
        tokenization = {"add_special_tokens": add_special_tokens}
        parsed = read_prompt(prompt, self.info, self.tokenizer, self.pictures, tokenization, needs_room=False)
        return prompt | {"prompt_token_ids": parsed.token_ids, "multi_modal_data": {"image": parsed.pictures}}

    def check_params(self, params: SamplingParams, calls: OptionalCalls | None = None) -> CheckedParams:
        """Do the work that any number of prompts with these parameters can share."""
        if not isinstance(params, SamplingParams):
            raise checks.refuse("sampling_params", "a SamplingParams", params)
        params = copy.copy(params)
        params.__post_init__()  # fields may have been set since; this also copies its lists
        checked = self._admission.check(params)
        structure = params.structured_outputs or params.guided_decoding
        if not structure and not calls:
            return checked
        return dataclasses.replace(checked, grammars=self._structured.grammars(structure, calls, self.reply_format))

    def prepare(
        self,
        request_id: str,
        prompt: PromptType | Mapping[str, Any],
        params: SamplingParams | CheckedParams,
        priority: int = 0,
        tokenization: Mapping[str, Any] | None = None,
        lora_request: object = None,
        prompt_adapter_request: object = None,
        *,
        parsing: Parsing | None = None,
        pool: Pool | None = None,
    ) -> Request:
        """Check and tokenize a request, without queueing it."""
        if not isinstance(request_id, str):
            raise checks.refuse("request_id", "a string", request_id)
        checked = params if isinstance(params, CheckedParams) else self.check_params(params)
        params = checked.params
        tokenization = {"truncate_prompt_tokens": params.truncate_prompt_tokens, **(tokenization or {})}
        adapter = self.adapters.lora(lora_request)
        soft_prompt = self.adapters.soft_prompt(prompt_adapter_request)
        parsed = read_prompt(prompt, self.info, self.tokenizer, self.pictures, tokenization, not pool, soft_prompt)
        rules = self._text_rules(parsed.token_ids, checked, parsing)
        grammar = checked.grammars.get(rules.reasoning)
        if self.reply_format and rules.reasoning_bounds and params.thinking_token_budget is not None:
            grammar = self._structured.with_budget(
                grammar, rules.reasoning_bounds, params.thinking_token_budget, self.reply_format.end
            )
        lora = adapter.lora if adapter else None
        sequences = self._admission.sequences(parsed, checked, priority, grammar, pool, lora)
        if isinstance(lora_request, LoRARequest) and self.config.engine.watching.cache_events:
            sequences = [msgspec.structs.replace(each, lora_label=_label_of(lora_request)) for each in sequences]

        kind = BeamSearch if params.use_beam_search else Request
        request = kind(request_id, parsed, params, sequences, rules)
        request.hand_off = hand_off(params.extra_args, self.config.engine.kv_transfer)
        request.lora_request = lora_request
        request.adapter = adapter
        if isinstance(request, BeamSearch):
            request.start(
                sequence_ids=self._admission.sequence_ids,
                vocab_size=self.info.vocab_size,
                logprobs_mode=self.config.engine.logprobs_mode,
                mask_after=self._structured.mask_after,
            )
        elif self.info.route_shape:
            request.expect_routes(self.info.route_shape)
        return request

    def submit(self, requests: list[Request]) -> None:
        self.check_alive()
        for request in requests:
            if request.id in self.requests:
                raise InvalidRequestError(f"The request id {request.id!r} is in use. Give a new one.", "request_id")
        for request in requests:
            self.requests[request.id] = request
            self.num_sequences += request.num_places
            self._by_sequence.update(dict.fromkeys(request.samples, request))
        if self.held is None:
            self._send(requests)
        else:
            self.held += requests

    def release_held(self) -> None:
        held = self.held or []
        self.held = None
        self._send([request for request in held if not request.finished])

    @property
    def num_draining(self) -> int:
        """The open requests that are not held."""
        return len(self.requests) - sum(not request.finished for request in self.held or ())

    def _send(self, requests: list[Request]) -> None:
        sequences = [sequence for request in requests for sequence in request.sequences]
        lora_commands = self.adapters.introduce(request.adapter for request in requests)
        image_commands = self.pictures.introduce(picture for request in requests for picture in request.pictures)
        self._client.send([*lora_commands, *image_commands, *sequences])

    def abort(self, request_ids: Iterable[str]) -> list[Request]:
        """End these requests, and return those that were open."""
        requests = [self.requests[request_id] for request_id in set(request_ids) if request_id in self.requests]
        commands: list[Command] = []
        for request in requests:
            self._close(request, "abort")
            commands.append(Abort(list(request.samples)))
        if commands:
            self._client.send(commands)
        return requests

    def reset_prefix_cache(self, restarts_requests: bool = False) -> None:
        """Wait until it is done. Any thread may call this."""
        self.call(ResetPrefixCache(bool(restarts_requests)))

    def call(self, action: Action) -> Outcome:
        """Wait until the engine has carried it out. Any thread may call this."""
        outcome = self._client.call(action)
        if outcome.is_lost and isinstance(action, Repeatable):
            outcome = self._client.call(action)
        if outcome.error is None:
            return outcome
        raise InvalidRequestError(outcome.error) if outcome.is_callers_fault else RequestFailedError(outcome.error)

    @property
    def status(self) -> Status:
        return self._client.status

    def receive_or_refuse(self) -> Report:
        """For a caller who would wait for ever, since nobody else is there to wake the engine or to send weights."""
        with self.update_lock:
            reason = self.status.why_held
        if reason and not self.has_report:
            raise RequestFailedError(reason)
        return self.receive()

    def receive(self) -> Report:
        """Wait for the engine's next report."""
        self.check_alive()
        event = self._client.events.get()
        if isinstance(event, Died):
            self._death = self._death or event
            self.check_alive()
        assert isinstance(event, Report)
        return event

    def absorb(self, report: Report) -> list[Request]:
        """Apply a report, and return the requests that have an output to show."""
        self.stats = report.stats
        if report.notes:
            self._absorb_notes(report.notes)
        now = time.time()
        changed: dict[str, Request] = {}
        commands: list[Command] = []
        token_gaps_s = []
        for update in report.updates:
            request = self._by_sequence.get(update.id)
            if request is None:
                continue  # it ended here while the engine ran ahead
            if update.logits is not None:
                self._processors.submit(request, update.id, update.logits)
                continue
            if update.token_ids:
                last_token_time = request.samples[update.id].last_token_time
                if last_token_time:
                    token_gaps_s.append(now - last_token_time)
            if update.error is not None:
                commands += self._fail(request, RequestFailedError(update.error, update.is_callers_fault))
            elif isinstance(request, BeamSearch):
                commands += self._advance_search(request, update, now)
            else:
                sample = request.extend(update, now, report.weight_version)
                if sample.finish_reason:
                    commands += self._end_sample(request, update)
            if self.observer and update.prefilled and update.id == request.first_id:
                self.observer.on_first_token(request)
            if request.finished or request.streams:
                changed[request.id] = request
        if commands:
            self._client.send(commands)
        if self.observer:
            self.observer.on_report(report, token_gaps_s)
        return list(changed.values())

    @property
    def has_report(self) -> bool:
        return not self._client.events.empty()

    @property
    def is_ready(self) -> bool:
        """Whether a request would start now, rather than wait for a restart or a trainer."""
        is_up = self.is_alive and self.stats.num_restarting < self.config.engine.parallelism.data
        return is_up and not self.status.why_held

    @property
    def is_alive(self) -> bool:
        return self._death is None

    def require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise InvalidRequestError("There is no tokenizer, because skip_tokenizer_init is set.")
        return self.tokenizer

    def check_alive(self) -> None:
        if self._death:
            raise EngineDeadError(self._death.message)

    def shut_down(self) -> None:
        self._death = self._death or STOPPED
        self._client.close()
        self._structured.close()
        if self._templates:
            self._templates.close()
        if self._tracer:
            self._tracer.close()

    def _image_markup(self) -> ImageMarkup:
        processor = self.pictures.processor
        decode = self.require_tokenizer().decode
        tokens = decode([processor.marker_id]), decode([processor.feature_id])
        return ImageMarkup("".join(decode([token]) for token in processor.placeholder_ids), tokens)

    def _absorb_notes(self, notes: Notes) -> None:
        for sequence_id in notes.preempted:
            if request := self._by_sequence.get(sequence_id):
                request.num_preemptions += 1
        for run in notes.draft_runs:
            if request := self._by_sequence.get(run.id):
                request.draft_runs.append(run)

    def _text_rules(self, token_ids: list[int], checked: CheckedParams, parsing: Parsing | None) -> TextRules:
        tool_format = parsing.tool_format if parsing else None
        call_markers = tool_format.start_markers if tool_format else ()
        reasoning = ReasoningState.OFF
        bounds = None
        markers: tuple[str, ...] = ()
        if self.reply_format and self.tokenizer:
            is_continued = bool(parsing and parsing.is_continued)
            reasoning = self.reply_format.state_after(self.tokenizer, token_ids, is_continued)
            bounds = self.reply_format.bounds(reasoning, call_markers)
            markers = self.reply_format.markers if parsing else ()
        if parsing and self.parsers.response_template:
            markers = self.parsers.response_template.markers
        return TextRules(
            tokenizer=self.tokenizer if checked.params.detokenize else None,
            primary_eos=self._admission.primary_eos,
            reply_format=self.reply_format,
            reasoning=reasoning,
            reasoning_bounds=bounds,
            is_parsed=parsing is not None,
            markers=markers + tool_format.markers if tool_format else markers,
            call_markers=call_markers,
            masks_spelt=bool(parsing) and has_only_token_markers(self.tokenizer, self.reply_format, tool_format),
        )

    def _fail(self, request: Request, error: RequestFailedError) -> list[Abort]:
        request.error = request.error or error  # a logits processor's own error says more than the engine's
        logger.error("Request %r failed: %r", request.id, str(request.error))
        self._close(request, "error")
        return [Abort(list(request.samples))]

    def _end_sample(self, request: Request, update: Update) -> list[Abort]:
        self._forget(update.id)
        request.num_places -= 1
        self.num_sequences -= 1
        if request.finished:
            self._close(request, "stop")
        if update.finish_reason:
            return []
        return [Abort([update.id])]  # a stop string ended it, which the engine cannot see

    def _advance_search(self, search: BeamSearch, update: Update, now: float) -> list[NewRequest]:
        self._forget(update.id)
        next_round = search.advance(update, now)
        self._by_sequence.update({sequence.id: search for sequence in next_round})
        if search.finished:
            self._close(search, "error" if search.error else "stop")
        return next_round

    def _close(self, request: Request, reason: FinishReason) -> None:
        """Let go of a request on this side. The engine is not told."""
        request.close(reason)
        for sequence_id in request.samples:
            self._forget(sequence_id)
        del self.requests[request.id]
        self.num_sequences -= request.num_places
        if self.observer:
            self.observer.on_close(request)
        if self._tracer and not request.is_probe:
            self._tracer.record(request)

    def _forget(self, sequence_id: int) -> None:
        self._by_sequence.pop(sequence_id, None)
        self._processors.forget(sequence_id)


def _label_of(lora: LoRARequest) -> tuple[str, int]:
    """Return a name and an id that a message can carry, whatever the caller gave."""
    return str(lora.name).encode(errors="replace").decode(), checks.integer("lora_int_id", lora.adapter_id, 0, 1 << 62)
