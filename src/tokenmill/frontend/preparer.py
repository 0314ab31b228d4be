"""Makes a `Request` of a caller's prompt and parameters, without queueing it."""

import copy
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from tokenmill.admission.adapters import Adapters
from tokenmill.admission.admission import Admission, CheckedParams
from tokenmill.admission.chat_prompt import chat_prompt
from tokenmill.admission.hand_off import hand_off
from tokenmill.admission.pictures import Pictures
from tokenmill.admission.prompts import Prompt, PromptType, read_prompt
from tokenmill.admission.structured import StructuredOutputs
from tokenmill.core import checks
from tokenmill.core.messages import NewRequest, Pool
from tokenmill.core.sampling_params import SamplingParams
from tokenmill.frontend.beams import BeamSearch
from tokenmill.frontend.request import Request
from tokenmill.frontend.sample import TextRules
from tokenmill.link.starting import Started
from tokenmill.settings.frontend_config import FrontendConfig
from tokenmill.text.chat.messages import ImageMarkup, Message
from tokenmill.text.chat.templates import ChatTemplates, Rendering
from tokenmill.text.formats.reasoning import ReasoningState
from tokenmill.text.formats.tool_formats import ToolFormat
from tokenmill.text.grammars.calls import OptionalCalls
from tokenmill.text.parsers.choice import has_only_token_markers
from tokenmill.text.tokens.tokenizer import required


@dataclasses.dataclass(frozen=True)
class Parsing:
    """Says that a reply will be split into reasoning, content and tool calls."""

    tool_format: ToolFormat | None = None
    is_continued: bool = False  # the prompt ends inside the reply


class Preparer:
    """Any number of threads may use it at once."""

    def __init__(self, config: FrontendConfig, started: Started, adapters: Adapters, pictures: Pictures) -> None:
        client, info, tokenizer, parsers, _ = started
        self._config = config
        self._info = info
        self._tokenizer = tokenizer
        self._parsers = parsers
        self._reply_format = parsers.reply_format
        self._adapters = adapters
        self._pictures = pictures
        self._templates = ChatTemplates(tokenizer, parsers.reply_format, pictures.has_tower) if tokenizer else None
        self._admission = Admission(config, info, tokenizer, parsers.reply_format)
        self._structured = StructuredOutputs(config, client, tokenizer, info.vocab_size, self._admission.eos_ids)

    def warm_up(self) -> None:
        """Do now what would stall the open streams at the first grammar or the first image."""
        self._structured.share_vocabulary()
        self._pictures.warm_up()

    def chat_prompt(self, messages: Sequence[Message], rendering: Rendering) -> dict[str, Any]:
        tokenizer = required(self._tokenizer)
        assert self._templates
        pieces, images = self._templates.render(messages, rendering, self._image_markup)
        prompt = chat_prompt(pieces, tokenizer, self._info)
        return prompt | {"multi_modal_data": {"image": images}} if images else prompt

    def with_images_read(self, prompt: dict[str, Any], add_special_tokens: bool) -> dict[str, Any]:
        """Return the same prompt with all its token ids, for a caller who counts them."""
        if "multi_modal_data" not in prompt or "prompt_embeds" in prompt:
            return prompt
        tokenization = {"add_special_tokens": add_special_tokens}
        parsed = read_prompt(prompt, self._info, self._tokenizer, self._pictures, tokenization, needs_room=False)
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
        return dataclasses.replace(checked, grammars=self._structured.grammars(structure, calls, self._reply_format))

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
        if not isinstance(request_id, str):
            raise checks.refuse("request_id", "a string", request_id)
        checked = params if isinstance(params, CheckedParams) else self.check_params(params)
        params = checked.params
        tokenization = {"truncate_prompt_tokens": params.truncate_prompt_tokens, **(tokenization or {})}
        adapter = self._adapters.lora(lora_request)
        soft_prompt = self._adapters.soft_prompt(prompt_adapter_request)
        parsed = read_prompt(prompt, self._info, self._tokenizer, self._pictures, tokenization, not pool, soft_prompt)
        rules = self._text_rules(parsed.token_ids, checked, parsing)
        grammar = checked.grammars.get(rules.reasoning)
        if self._reply_format and rules.reasoning_bounds and params.thinking_token_budget is not None:
            grammar = self._structured.with_budget(
                grammar, rules.reasoning_bounds, params.thinking_token_budget, self._reply_format.end
            )
        lora = adapter.lora if adapter else None
        label = self._adapters.label(lora_request)
        sequences = self._admission.sequences(parsed, checked, priority, grammar, pool, lora, label)
        request = self._new_request(request_id, parsed, params, sequences, rules)
        request.hand_off = hand_off(params.extra_args, self._config.engine.kv_transfer)
        request.lora_request = lora_request
        request.adapter = adapter
        return request

    def close(self) -> None:
        self._structured.close()
        if self._templates:
            self._templates.close()

    def _new_request(
        self, request_id: str, prompt: Prompt, params: SamplingParams, sequences: list[NewRequest], rules: TextRules
    ) -> Request:
        if params.use_beam_search:
            return BeamSearch(
                request_id,
                prompt,
                params,
                sequences,
                rules,
                sequence_ids=self._admission.sequence_ids,
                vocab_size=self._info.vocab_size,
                logprobs_mode=self._config.engine.logprobs_mode,
                mask_after=self._structured.mask_after,
            )
        request = Request(request_id, prompt, params, sequences, rules)
        if self._info.route_shape:
            request.expect_routes(self._info.route_shape)
        return request

    def _image_markup(self) -> ImageMarkup:
        processor = self._pictures.processor
        decode = required(self._tokenizer).decode
        tokens = decode([processor.marker_id]), decode([processor.feature_id])
        return ImageMarkup("".join(decode([token]) for token in processor.placeholder_ids), tokens)

    def _text_rules(self, token_ids: list[int], checked: CheckedParams, parsing: Parsing | None) -> TextRules:
        tool_format = parsing.tool_format if parsing else None
        call_markers = tool_format.start_markers if tool_format else ()
        reasoning = ReasoningState.OFF
        bounds = None
        markers: tuple[str, ...] = ()
        if self._reply_format and self._tokenizer:
            is_continued = bool(parsing and parsing.is_continued)
            reasoning = self._reply_format.state_after(self._tokenizer, token_ids, is_continued)
            bounds = self._reply_format.bounds(reasoning, call_markers)
            markers = self._reply_format.markers if parsing else ()
        if parsing and self._parsers.response_template:
            markers = self._parsers.response_template.markers
        return TextRules(
            tokenizer=self._tokenizer if checked.params.detokenize else None,
            primary_eos=self._admission.primary_eos,
            reply_format=self._reply_format,
            reasoning=reasoning,
            reasoning_bounds=bounds,
            is_parsed=parsing is not None,
            markers=markers + tool_format.markers if tool_format else markers,
            call_markers=call_markers,
            masks_spelt=bool(parsing) and has_only_token_markers(self._tokenizer, self._reply_format, tool_format),
        )
