"""The forms that a prompt may take, and the one form that they all become."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NotRequired, TypedDict

from tokenmill.admission import embeds
from tokenmill.admission.pictures import Pictures
from tokenmill.admission.spans import expand_markers, find_spans
from tokenmill.admission.truncation import Tokenized, Truncation, check_length, padding_for, read_truncation, tokenize
from tokenmill.core import checks
from tokenmill.core.config import EngineInfo
from tokenmill.core.errors import InvalidRequestError, suggestion
from tokenmill.core.images import Span
from tokenmill.core.messages import EMBEDDED, SECOND_SEGMENT
from tokenmill.images.processors import Picture
from tokenmill.text.tokens.tokenizer import Tokenizer


class _AnyPrompt(TypedDict, total=False):
    cache_salt: str
    multi_modal_data: Mapping[str, Any]  # {"image": one or a list of PIL images, arrays, files' bytes or URLs}
    mm_processor_kwargs: Mapping[str, Any]
    multi_modal_uuids: Any  # not needed: an image is known by its contents


class TextPrompt(_AnyPrompt):
    prompt: str


class TokensPrompt(_AnyPrompt):
    prompt_token_ids: list[int]
    token_type_ids: NotRequired[list[int]]  # for a cross-encoder: 0 in the first text of a pair, and 1 in the second
    prompt: NotRequired[str]  # only reported back


class EmbedsPrompt(_AnyPrompt):
    prompt_embeds: Any  # a torch tensor, [num_tokens, hidden_size]
    prompt_token_ids: NotRequired[list[int]]
    prompt_is_token_ids: NotRequired[list[bool]]  # where True, the id is used instead of the embedding
    prompt: NotRequired[str]


PromptType = str | list[int] | TextPrompt | TokensPrompt | EmbedsPrompt

_MAX_SALT_CHARACTERS = 4096
_KEYS = EmbedsPrompt.__annotations__.keys() | TokensPrompt.__annotations__.keys()
_TOKENIZATION_KEYS = (
    "add_special_tokens", "truncate_prompt_tokens", "truncation_side", "truncation", "max_length", "padding",
)  # fmt: skip


@dataclass(frozen=True)
class Prompt:
    text: str | None
    token_ids: list[int]  # EMBEDDED where the next row of `embeds` stands in
    embeds: memoryview | None
    cache_salt: str
    num_virtual: int  # how many of the first tokens are a prompt adapter's
    written: slice  # the tokens that stand for what the caller wrote
    is_truncated: bool
    pictures: list[Picture]
    spans: list[Span]
    typed_ids: list[int] | None  # with SECOND_SEGMENT added, if it has token types


@dataclass(frozen=True)
class SoftPrompt:
    num_tokens: int
    embeds: memoryview


def read_prompt(
    given: Any,
    info: EngineInfo,
    tokenizer: Tokenizer | None,
    images: Pictures,
    tokenization: Mapping[str, Any],
    needs_room: bool,
    soft_prompt: SoftPrompt | None = None,
) -> Prompt:
    """With `needs_room`, the prompt must leave at least one position of the context for output."""
    fields = _fields(given)
    for key in tokenization:
        if key not in _TOKENIZATION_KEYS:
            raise checks.refuse("tokenization_kwargs", f"any of {', '.join(_TOKENIZATION_KEYS)}", key)
    num_virtual = soft_prompt.num_tokens if soft_prompt else 0
    num_reserved = 1 if needs_room else 0
    max_length = max(info.max_model_len - num_reserved - num_virtual, 1)
    truncation = read_truncation(tokenization, max_length, info)
    if truncation and truncation.limit > info.max_model_len:  # what it would cut is too long anyway
        truncation = None
    pictures = []
    if fields.get("multi_modal_data"):
        pictures = images.read(fields["multi_modal_data"], fields.get("mm_processor_kwargs"))
    limit_with_images = None
    if pictures and truncation:
        limit_with_images = truncation.limit
        truncation = None
    kept = truncation.kept() if truncation else slice(None)

    data = None
    if "prompt_embeds" in fields or "prompt_token_ids" in fields:
        tokens, data = _from_ids_or_embeds(fields, kept, info)
    elif "prompt" in fields:
        tokens = _from_text(fields["prompt"], tokenizer, tokenization, truncation, info)
    else:
        raise checks.refuse("prompt", "a dict with prompt, prompt_token_ids or prompt_embeds", given)
    token_ids, written, is_truncated = tokens
    if not token_ids:
        raise InvalidRequestError("The prompt is empty. Give at least one token.", "prompt")
    if pictures:
        num_given = len(token_ids)
        token_ids = expand_markers(token_ids, pictures, images.processor, tokenizer)
        written = slice(written.start, written.stop + len(token_ids) - num_given)
    if limit_with_images and len(token_ids) > limit_with_images:
        message = f"A prompt with images cannot be truncated, and this one has {len(token_ids)} tokens. Shorten it."
        raise InvalidRequestError(message, "truncate_prompt_tokens")
    check_length(info, num_tokens=num_virtual + len(token_ids), num_reserved=num_reserved)
    padding = padding_for(len(token_ids), tokenization, max_length, tokenizer)
    checks.token_ids("padding", padding[:1], info.vocab_size)
    if soft_prompt:
        data = memoryview(b"".join([soft_prompt.embeds, data])) if data else soft_prompt.embeds
    typed_ids = None
    if "token_type_ids" in fields:
        typed_ids = [EMBEDDED] * num_virtual + _with_types(token_ids, fields, kept, info) + padding
    token_ids = [EMBEDDED] * num_virtual + token_ids + padding
    return Prompt(
        text=fields.get("prompt"),
        token_ids=token_ids,
        embeds=data,
        cache_salt=fields.get("cache_salt", ""),
        num_virtual=num_virtual,
        written=slice(num_virtual + written.start, num_virtual + written.stop),
        is_truncated=is_truncated,
        typed_ids=typed_ids,
        pictures=pictures,
        spans=find_spans(token_ids, pictures, images.processor.feature_id, info.capacity) if pictures else [],
    )


def _fields(given: Any) -> dict[str, Any]:
    if isinstance(given, str):
        return {"prompt": given}
    if isinstance(given, list):
        return {"prompt_token_ids": given}
    if not isinstance(given, Mapping):
        raise checks.refuse("prompt", "a string, or a dict with prompt, prompt_token_ids or prompt_embeds", given)
    fields = {key: value for key, value in given.items() if value is not None}
    for key in fields:
        if key not in _KEYS:
            raise InvalidRequestError(f"A prompt has no key {key!r}.{suggestion(str(key), _KEYS)}", "prompt")
    for key in ("prompt", "cache_salt"):
        if not isinstance(fields.get(key, ""), str):
            raise checks.refuse(key, "a string", fields[key])
    if len(fields.get("cache_salt", "")) > _MAX_SALT_CHARACTERS:
        raise checks.refuse("cache_salt", f"at most {_MAX_SALT_CHARACTERS} characters long", fields["cache_salt"])
    return fields


def _from_text(
    text: str,
    tokenizer: Tokenizer | None,
    tokenization: Mapping[str, Any],
    truncation: Truncation | None,
    info: EngineInfo,
) -> Tokenized:
    if tokenizer is None:
        raise InvalidRequestError("With skip_tokenizer_init, give prompt_token_ids instead of text.", "prompt")
    tokens = tokenize(text, tokenizer, tokenization.get("add_special_tokens", True), truncation, info)
    checks.token_ids("prompt", tokens.token_ids, info.vocab_size)
    return tokens


def _from_ids_or_embeds(fields: dict[str, Any], kept: slice, info: EngineInfo) -> tuple[Tokenized, memoryview | None]:
    """Return the tokens that are kept, and the embeddings of those that have no id."""
    rows = None
    if "prompt_embeds" in fields:
        rows = embeds.check_shape(fields["prompt_embeds"], info)
        all_ids = _interleaved_ids(fields, len(rows), info)
    else:
        all_ids = checks.token_ids("prompt_token_ids", fields["prompt_token_ids"], info.vocab_size)
    token_ids = all_ids if kept == slice(None) else all_ids[kept]  # there may be millions
    check_length(info, num_tokens=len(token_ids))
    tokens = Tokenized(token_ids, written=slice(0, len(token_ids)), is_truncated=len(token_ids) < len(all_ids))
    return tokens, None if rows is None else _used_embeds(rows[kept], token_ids, info)


def _with_types(token_ids: list[int], fields: dict[str, Any], kept: slice, info: EngineInfo) -> list[int]:
    types = checks.token_ids("token_type_ids", fields["token_type_ids"], min(max(info.num_token_types, 1), 2))[kept]
    if len(types) != len(token_ids) or "prompt_embeds" in fields:
        raise checks.refuse("token_type_ids", "as long as prompt_token_ids, and without prompt_embeds", len(types))
    return [token + SECOND_SEGMENT if kind else token for token, kind in zip(token_ids, types, strict=True)]


def _used_embeds(rows: Any, token_ids: list[int], info: EngineInfo) -> memoryview | None:
    """Return the rows at the positions that have no token id."""
    if EMBEDDED not in token_ids:
        return None
    is_mixed = max(token_ids) != EMBEDDED
    if is_mixed:
        rows = rows[[token == EMBEDDED for token in token_ids]]
    return embeds.to_bytes(rows, info)


def _interleaved_ids(fields: dict[str, Any], length: int, info: EngineInfo) -> list[int]:
    """Return the ids of a prompt with `length` rows of embeddings: EMBEDDED, except where the caller wants an id."""
    if "prompt_is_token_ids" not in fields:
        return [EMBEDDED] * length
    uses_id = checks.items("prompt_is_token_ids", fields["prompt_is_token_ids"], "booleans")
    ids = checks.items("prompt_token_ids", fields.get("prompt_token_ids"), "token ids")
    if not len(uses_id) == len(ids) == length:
        rule = f"as long as prompt_token_ids ({len(ids)}) and prompt_embeds ({length})"
        raise checks.refuse("prompt_is_token_ids", rule, len(uses_id))
    used = [token if use else 0 for token, use in zip(ids, uses_id, strict=True)]
    used = checks.token_ids("prompt_token_ids", used, info.vocab_size)
    return [token if use else EMBEDDED for token, use in zip(used, uses_id, strict=True)]
