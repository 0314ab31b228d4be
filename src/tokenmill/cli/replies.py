"""What `generate` and `chat` share: the sampling flags, and replies that are printed as they come."""

import argparse
import dataclasses
import sys
import uuid
from collections.abc import Iterator
from typing import Any

from tokenmill.cli import shared
from tokenmill.core.outputs import RequestOutput
from tokenmill.core.sampling_params import RequestOutputKind, SamplingParams
from tokenmill.settings import flags
from tokenmill.text.chat.messages import Message
from tokenmill.text.chat.templates import Rendering, read_chat_template
from tokenmill.text.formats.reasoning import ReasoningState
from tokenmill.text.parsers.parts import Content, Part, Reasoning
from tokenmill.text.parsers.stream import StreamParser

SAMPLING_FLAGS = {
    "max_tokens": "the most tokens to generate",
    "temperature": "0 is greedy; like the other settings, the model's own by default",
    "top_p": "keep the likeliest tokens that make up this probability",
    "top_k": "keep this many of the likeliest tokens",
    "min_p": "drop tokens less likely than this share of the likeliest",
    "repetition_penalty": "above 1, discourages tokens that have appeared",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("sampling")
    types = {field.name: field.type for field in dataclasses.fields(SamplingParams)}
    for name, description in SAMPLING_FLAGS.items():
        flags.add_flag(group, name, types[name], None, description)
    group.add_argument("--stop", action="append", metavar="TEXT", help="end at this text; may be repeated")
    group.add_argument("--chat-template", "--chat_template", metavar="FILE", help="instead of the model's")
    shared.add_model_arguments(parser)


class Replies:
    def __init__(self, args: argparse.Namespace) -> None:
        given = {name: getattr(args, name) for name in (*SAMPLING_FLAGS, "stop") if getattr(args, name) is not None}
        SamplingParams(**given)  # checked before a model takes its time to load
        self.finish_reason: str | None = None  # of the last reply
        self._template = read_chat_template(args.chat_template)
        self._llm = shared.start_llm(args)
        self._tokenizer = self._llm.frontend.require_tokenizer()
        self.can_chat = bool(self._template or self._tokenizer.hf.chat_template)
        settings = {"max_tokens": 512, **self._llm.frontend.sampling_defaults, **given}
        self._params = SamplingParams(**settings, output_kind=RequestOutputKind.DELTA)

    def render(self, messages: list[Message]) -> dict[str, Any]:
        rendering = Rendering(self._template, {"add_generation_prompt": True})
        return self._llm.frontend.preparer.chat_prompt(messages, rendering)

    def show(self, prompt: str | list[Message]) -> str:
        """Continue a text or answer a conversation. Print the reply as it comes, and return it."""
        engine = self._llm.llm_engine
        request_id = uuid.uuid4().hex
        if not isinstance(prompt, str) and self._has_hidden_markers():
            params = dataclasses.replace(self._params, skip_special_tokens=False)
            parts = self._parsed_parts()
        else:
            params = self._params
            parts = (Content(output.outputs[0].text) for output in self._outputs())
        rendered: Any = prompt if isinstance(prompt, str) else self.render(prompt)
        tokenization = {"add_special_tokens": isinstance(prompt, str)}  # a template has written them
        engine.add_request(request_id, rendered, params, tokenization_kwargs=tokenization)
        printer = Printer()
        try:
            for part in parts:
                printer.write(part)
        finally:
            engine.abort_request(request_id)
        print()
        return printer.answer

    def _has_hidden_markers(self) -> bool:
        """Without markers that are special tokens, the reasoning would run into the answer. So it is parsed."""
        parsers = self._llm.frontend.parsers
        reply_format = parsers.reply_format
        if reply_format is None or parsers.response_template:
            return parsers.response_template is not None
        end_id = self._tokenizer.added_ids.get(reply_format.end)
        return reply_format.is_reserved or end_id in self._tokenizer.special_ids

    def _new_parser(self, prompt_ids: list[int]) -> StreamParser:
        parsers = self._llm.frontend.parsers
        state = ReasoningState.OFF
        if parsers.reply_format:
            state = parsers.reply_format.state_after(self._tokenizer, prompt_ids, is_continued=False)
        return parsers.for_reply(prompt_ids, state, tools=None, schemas={})

    def _outputs(self) -> Iterator[RequestOutput]:
        engine = self._llm.llm_engine
        while engine.has_unfinished_requests():
            for output in engine.step():
                self.finish_reason = output.outputs[0].finish_reason
                yield output
                if output.error:
                    raise output.error

    def _parsed_parts(self) -> Iterator[Part]:
        parser = None
        for output in self._outputs():
            if parser is None:
                parser = self._new_parser(output.prompt_token_ids)
            yield from parser.feed(output.outputs[0].text)
            if output.outputs[0].finish_reason == "stop":
                yield from parser.finish()


class Printer:
    """Reasoning goes to standard error, so that the output holds only the answer."""

    def __init__(self) -> None:
        self.answer = ""
        self._is_reasoning = False

    def write(self, part: Part) -> None:
        if isinstance(part, Reasoning):
            print(part.text, end="", file=sys.stderr, flush=True)
            self._is_reasoning = True
        elif isinstance(part, Content):
            self.end_reasoning()
            print(part.text, end="", flush=True)
            self.answer += part.text

    def end_reasoning(self) -> None:
        if self._is_reasoning:
            print(file=sys.stderr)
        self._is_reasoning = False
