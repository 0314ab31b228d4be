"""Chooses how a model's replies set their reasoning apart, from its tokenizer and the parsers that the flags name."""

from collections.abc import Mapping

from tokenmill.core.errors import ConfigError
from tokenmill.text.harmony.channels import Harmony
from tokenmill.text.harmony.markers import CHANNEL
from tokenmill.text.harmony.parser import HarmonyParser
from tokenmill.text.reasoning import GEMMA_THOUGHT, THINK, ReasoningState, ReasoningTags
from tokenmill.text.reply_parser import ReplyParser
from tokenmill.text.schemas import Schema
from tokenmill.text.stream_parser import StreamParser
from tokenmill.text.tokenizer import Tokenizer
from tokenmill.text.tool_formats import HARMONY_PARSER, ToolFormat

ReplyFormat = ReasoningTags | Harmony

HARMONY = Harmony()
# The keys are vLLM's names for --reasoning-parser. Two behave alike here, since the prompt shows how the reply starts.
REPLY_FORMATS: dict[str, ReplyFormat] = {
    "deepseek_r1": THINK,
    "qwen3": THINK,
    "gemma4": GEMMA_THOUGHT,
    "openai_gptoss": HARMONY,
}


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
