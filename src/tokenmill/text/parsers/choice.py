"""Chooses how a model's replies are read, from its tokenizer and the parsers that the flags name."""

from collections.abc import Mapping
from dataclasses import dataclass

from tokenmill.core.errors import ConfigError
from tokenmill.core.log import logger
from tokenmill.text.formats.harmony import CHANNEL, Harmony
from tokenmill.text.formats.reasoning import GEMMA_THOUGHT, THINK, ReasoningState
from tokenmill.text.formats.reply_formats import HARMONY, K2_HORIZON_THINK, MISTRAL_THINK, REPLY_FORMATS, ReplyFormat
from tokenmill.text.formats.tool_detection import detect_tool_format, template_for_tools
from tokenmill.text.formats.tool_formats import HARMONY_PARSER, RESPONSE_TEMPLATE_PARSER, TOOL_FORMATS, ToolFormat
from tokenmill.text.parsers.harmony import HarmonyParser
from tokenmill.text.parsers.reply import ReplyParser
from tokenmill.text.parsers.response_template import ResponseTemplate, has_response_template
from tokenmill.text.parsers.stream import StreamParser
from tokenmill.text.schemas import Schema
from tokenmill.text.tokens.tokenizer import Tokenizer

_TEMPLATE_NAMES = (RESPONSE_TEMPLATE_PARSER, "beam")  # for either flag


@dataclass(frozen=True)
class Parsers:
    reply_format: ReplyFormat | None = None
    tool_call_parser: str | None = None  # a key in TOOL_FORMATS. Without one, each request's chat template decides
    response_template: ResponseTemplate | None = None  # if given, it reads the replies

    def for_reply(
        self, prompt_ids: list[int], reasoning: ReasoningState, tools: ToolFormat | None, schemas: Mapping[str, Schema]
    ) -> StreamParser:
        """Return a parser for one reply to a prompt that ends in this state."""
        is_bare_json = tools is not None and tools.forced_form is not None  # which a template does not know
        if self.response_template and not is_bare_json:
            return self.response_template.new_parser(prompt_ids, schemas if tools else {})
        return new_parser(self.reply_format, reasoning, tools, schemas)


def choose_parsers(tokenizer: Tokenizer, reasoning_parser: str | None, tool_call_parser: str | None) -> Parsers:
    """The format that the model itself shows stands in for a name that is not known."""
    if reasoning_parser in _TEMPLATE_NAMES or tool_call_parser in _TEMPLATE_NAMES:
        return _by_response_template(tokenizer, reasoning_parser, tool_call_parser)
    _check_hunyuan(tokenizer, {reasoning_parser, tool_call_parser})
    known_reasoning = reasoning_parser if reasoning_parser in REPLY_FORMATS else None
    known_tools = tool_call_parser if tool_call_parser in TOOL_FORMATS else None
    reply_format = choose_reply_format(tokenizer, known_reasoning, known_tools)
    template = template_for_tools(tokenizer.hf.chat_template)
    shown_tools = HARMONY_PARSER if reply_format is HARMONY else detect_tool_format(template)
    shown_reasoning = _shown_reasoning(template, reply_format)
    lacks_reasoning = reasoning_parser != known_reasoning
    needs_template = not shown_tools or (lacks_reasoning and not shown_reasoning)
    if needs_template and not reply_format and not known_tools and has_response_template(tokenizer):
        logger.info("Replies are read with the tokenizer's response_template, for lack of another known format.")
        return _by_response_template(tokenizer, None, None)
    if tool_call_parser != known_tools:
        _stand_in("tool_call_parser", tool_call_parser, shown_tools, TOOL_FORMATS)
    if lacks_reasoning:
        reply_format = REPLY_FORMATS[_stand_in("reasoning_parser", reasoning_parser, shown_reasoning, REPLY_FORMATS)]
    return Parsers(reply_format, HARMONY_PARSER if reply_format is HARMONY else known_tools)


def choose_reply_format(
    tokenizer: Tokenizer, reasoning_parser: str | None, tool_call_parser: str | None
) -> ReplyFormat | None:
    """<think> is plain text to many models, so it takes a flag. The other formats have tokens of their own."""
    named = REPLY_FORMATS[reasoning_parser] if reasoning_parser else None
    template = tokenizer.hf.chat_template
    shows_harmony = _has_tokens(tokenizer, HARMONY) and (not template or CHANNEL in str(template))
    if shows_harmony or named is HARMONY or tool_call_parser == HARMONY_PARSER:
        if not _has_tokens(tokenizer, HARMONY):
            raise ConfigError(
                f"The parsers openai and openai_gptoss are for gpt-oss, but this tokenizer lacks tokens such as "
                f"{CHANNEL}. Leave them out, or name the model's own."
            )
        if named not in (None, HARMONY) or tool_call_parser not in (None, HARMONY_PARSER):
            raise ConfigError(
                "This model replies in harmony, which other parsers cannot read. Leave out reasoning_parser and "
                "tool_call_parser, or set them to openai_gptoss and openai."
            )
        return HARMONY
    if named is None and _has_tokens(tokenizer, GEMMA_THOUGHT):
        return GEMMA_THOUGHT
    if named is MISTRAL_THINK and not _has_tokens(tokenizer, MISTRAL_THINK) and named.end not in str(template):
        return THINK  # the first Magistral has no tokens for it
    return named


def new_parser(
    reply_format: ReplyFormat | None, reasoning: ReasoningState, tools: ToolFormat | None, schemas: Mapping[str, Schema]
) -> StreamParser:
    if isinstance(reply_format, Harmony):
        return HarmonyParser(reasoning, tool_names=schemas if tools else ())
    return ReplyParser(reasoning, tools, schemas, reply_format or THINK)


def has_only_token_markers(
    tokenizer: Tokenizer | None, reply_format: ReplyFormat | None, tools: ToolFormat | None
) -> bool:
    """Whether a marker that the model spells in several tokens is sure to be mere text."""
    if tokenizer is None or reply_format is None:
        return False
    formats: list[ReplyFormat | ToolFormat] = [reply_format, tools] if tools else [reply_format]
    return all(each.is_reserved and _has_tokens(tokenizer, each) for each in formats)


def _has_tokens(tokenizer: Tokenizer, marked: ReplyFormat | ToolFormat) -> bool:
    return all(marker in tokenizer.added_ids for marker in marked.markers)


def _shown_reasoning(template: str, reserved: ReplyFormat | None) -> str | None:
    """Return the name of the format that the tokenizer has reserved, or of one whose end a template writes or cuts."""
    if reserved:
        return next((name for name, each in REPLY_FORMATS.items() if each is reserved), None)
    if K2_HORIZON_THINK.end in template:  # its template may also cut </think> from earlier replies
        return "k2_horizon"
    return next((name for name, each in REPLY_FORMATS.items() if each is not HARMONY and each.end in template), None)


def _stand_in(flag: str, unknown: str | None, shown: str | None, known: Mapping[str, object]) -> str:
    if shown is None:
        raise ConfigError(
            f"{flag} must be one of {', '.join(known)}, got {unknown!r}. "
            "The model's chat template shows none of these formats, so name the one that the model writes."
        )
    logger.warning("The %s %r is not known, so the chat template's format is used. It shows %s.", flag, unknown, shown)
    return shown


def _by_response_template(tokenizer: Tokenizer, reasoning_parser: str | None, tool_call_parser: str | None) -> Parsers:
    if not {reasoning_parser, tool_call_parser} <= {None, *_TEMPLATE_NAMES}:
        raise ConfigError(
            "A response_template reads the whole reply, so hf and beam go with no other parser. "
            "Set both reasoning_parser and tool_call_parser to hf, or neither."
        )
    if not has_response_template(tokenizer):
        raise ConfigError(
            "The parsers hf and beam need a response_template in tokenizer_config.json, and a release of transformers "
            "that reads it. Name the model's own parsers, or leave them out."
        )
    template = ResponseTemplate(tokenizer)
    return Parsers(template.tags, RESPONSE_TEMPLATE_PARSER, template)


def _check_hunyuan(tokenizer: Tokenizer, names: set[str | None]) -> None:
    """Some of these checkpoints add a suffix to each marker, and the plain ones would never be found."""
    suffixed = [text for text in tokenizer.added_ids if text.startswith(("<think:", "<tool_calls:"))]
    if suffixed and names & {"hy_v3", "hy_v4"}:
        raise ConfigError(
            f"The parsers hy_v3 and hy_v4 cannot read markers with a suffix, such as {suffixed[0]}. Leave them out."
        )
