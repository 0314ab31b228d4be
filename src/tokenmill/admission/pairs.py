"""Makes one prompt of a query and a document, for a model that reads them together."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from tokenmill.admission.truncation import check_length, read_truncation
from tokenmill.core import checks
from tokenmill.core.config import EngineInfo
from tokenmill.core.errors import InvalidRequestError
from tokenmill.text.chat.template_renderer import apply_template
from tokenmill.text.tokens.tokenizer import Tokenizer

Pair = tuple[str, str]

_AT_ONCE = 64  # pairs, which are tokenized in parallel while the engine runs the ones before
_KEYS = ("truncate_prompt_tokens", "truncation", "max_length", "add_special_tokens")
_ROLES = [re.compile(f"[\"']{role}[\"']") for role in ("query", "document")]


@dataclass(frozen=True)
class PairOptions:
    tokenization: Mapping[str, Any] = field(default_factory=dict)
    template: str | None = None
    template_options: Mapping[str, Any] = field(default_factory=dict)
    instruction: str | None = None
    max_query_tokens: int | None = None
    max_document_tokens: int | None = None


def is_pair_template(template: object) -> bool:
    return isinstance(template, str) and all(role.search(template) for role in _ROLES)


def list_pairs(firsts: Any, seconds: Any) -> list[Pair]:
    """One first text goes with each second one, or each with its own."""
    queries = _list_texts("text_1", firsts)
    documents = _list_texts("text_2", seconds)
    if len(queries) not in (1, len(documents)):
        message = f"There are {len(queries)} queries for {len(documents)} documents. Give one, or one each."
        raise InvalidRequestError(message, "text_1")
    return list(zip(queries * (len(documents) // len(queries)), documents, strict=True))


class PairWriter:
    """A pair that is too long is cut, as sentence-transformers and Cohere do."""

    def __init__(self, tokenizer: Tokenizer, info: EngineInfo, max_length: int | None, options: PairOptions) -> None:
        for key, value in options.tokenization.items():
            if key not in _KEYS and value is not None:
                raise checks.refuse(key, "left out for pairs, whose longer text loses its end", value)
        for name in ("max_query_tokens", "max_document_tokens"):
            checks.integer(name, getattr(options, name) or 0, 0)
        self._tokenizer = tokenizer
        self._info = info
        self._options = options
        usual_limit = min(max_length or info.max_model_len, info.max_model_len)
        truncation = read_truncation(options.tokenization, usual_limit, info)
        self._limit = min(truncation.limit, info.max_model_len) if truncation else usual_limit
        self._may_cut = truncation is not None or options.tokenization.get("truncation") is not False
        own_template = tokenizer.hf.chat_template
        self._template = options.template or (own_template if is_pair_template(own_template) else None)
        if options.template and not is_pair_template(options.template):
            raise checks.refuse("chat_template", "a template that reads the roles query and document", options.template)
        if options.instruction and not self._template:
            raise InvalidRequestError("An instruction needs a chat template for pairs. Leave it out.", "instruction")

    def prompts(self, pairs: list[Pair]) -> Iterator[dict[str, Any]]:
        for first in range(0, len(pairs), _AT_ONCE):
            some = pairs[first : first + _AT_ONCE]
            texts = list(dict.fromkeys(text for pair in some for text in pair))
            starts = dict(zip(texts, self._tokenizer.encode_starts(texts, self._info.max_model_len + 1), strict=True))
            for query, document in some:
                query_ids = starts[query][: self._options.max_query_tokens or None]
                document_ids = starts[document][: self._options.max_document_tokens or None]
                if not self._template:
                    yield self._join(query_ids, document_ids)
                    continue
                texts_of = (query, query_ids), (document, document_ids)
                whole = [text if len(ids) == len(starts[text]) <= self._limit else None for text, ids in texts_of]
                yield self._render(query_ids, document_ids, *whole)

    def _join(self, query: list[int], document: list[int]) -> dict[str, Any]:
        layout = self._tokenizer.pair_layout
        if self._options.tokenization.get("add_special_tokens") is False:
            layout = layout._replace(before=[], between=[], after=[], num_second_between=0)
        query, document = self._cut(query, document, len(layout.before) + len(layout.between) + len(layout.after))
        token_ids = [*layout.before, *query, *layout.between, *document, *layout.after]
        if not layout.has_types or self._info.num_token_types < 2:
            return {"prompt_token_ids": token_ids}
        num_second = layout.num_second_between + len(document) + len(layout.after)
        types = [0] * (len(token_ids) - num_second) + [1] * num_second
        return {"prompt_token_ids": token_ids, "token_type_ids": types}

    def _render(self, query_ids: list[int], ids: list[int], query: str | None, document: str | None) -> dict[str, Any]:
        """The texts are None if they have been cut. It is they that are cut further, and never the template's end."""
        decode = self._tokenizer.decode
        while True:
            query = decode(query_ids) if query is None else query
            document = decode(ids) if document is None else document
            token_ids = self._tokenizer.encode(self._write(query, document))
            if len(token_ids) <= self._limit:
                return {"prompt_token_ids": token_ids}
            num_query, num_document = len(query_ids), len(ids)
            query_ids, ids = self._cut(query_ids, ids, len(token_ids) - num_query - num_document)
            query = query if len(query_ids) == num_query else None
            document = document if len(ids) == num_document else None

    def _write(self, query: str, document: str) -> str:
        instruction = self._options.instruction
        messages = [{"role": "system", "content": instruction}] if instruction else []
        messages += [{"role": "query", "content": query}, {"role": "document", "content": document}]
        options = dict(self._options.template_options) | ({"instruction": instruction} if instruction else {})
        try:
            return apply_template(self._tokenizer.hf, messages, self._template, options)
        except Exception as error:
            raise InvalidRequestError(f"The chat template refused the pair: {error}", "chat_template") from error

    def _cut(self, query: list[int], document: list[int], num_added: int) -> tuple[list[int], list[int]]:
        """The longer text loses its end, until both are equally long. Then both do."""
        room = self._limit - num_added
        if not self._may_cut:
            check_length(self._info, num_tokens=num_added + len(query) + len(document))
        if len(query) + len(document) <= room:
            return query, document
        if room < 2:
            raise checks.refuse("truncate_prompt_tokens", f"at least {num_added + 2} for this model", self._limit)
        num_shorter = min(len(query), len(document), room // 2)
        if len(query) <= len(document):
            return query[:num_shorter], document[: room - num_shorter]
        return query[: room - num_shorter], document[:num_shorter]


def _list_texts(name: str, given: Any) -> list[str]:
    listed = [given] if isinstance(given, str | Mapping) else checks.items(name, given, "texts")
    texts = [each.get("prompt", each.get("text")) if isinstance(each, Mapping) else each for each in listed]
    if not texts or not all(isinstance(text, str) for text in texts):
        raise checks.refuse(name, "a text, or a list of at least one", given)
    return texts
