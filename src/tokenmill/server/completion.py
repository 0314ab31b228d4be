"""From plain prompts to a generation, as `conversation.py` does it for chats. Several routes take such prompts."""

from typing import Annotated, Any

from pydantic import Field

from tokenmill.core import checks
from tokenmill.core.errors import InvalidRequestError
from tokenmill.server.fields import SamplingFields, Strings, TokenIds
from tokenmill.server.generation import Generation
from tokenmill.server.service import Prompts, Service
from tokenmill.server.tensors import read_embeds, split_embeds
from tokenmill.web.wire import Json

DEFAULT_MAX_TOKENS = 16
OneOrMorePrompts = str | Strings | TokenIds | Annotated[list[TokenIds], Field(fail_fast=True)]


class CompletionRequest(SamplingFields):
    prompt: OneOrMorePrompts | None = None
    prompt_embeds: str | list[Any] | None = None
    logprobs: int | None = None
    suffix: str | None = None

    def only_echoes(self) -> bool:
        return (self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens) == 0

    def scores_echo(self) -> bool:
        return self.echo and (self.logprobs is not None or bool(self.logprob_token_ids))


def list_prompts(prompt: OneOrMorePrompts | None, prompt_embeds: Any = None) -> Prompts:
    """The embeddings come first, and then the texts or ids."""
    embeds = split_embeds(prompt_embeds)
    texts_or_ids: list[Any]
    if prompt is None or (embeds and not prompt):  # clients that require a prompt send an empty one beside embeddings
        texts_or_ids = []
    elif isinstance(prompt, str) or (prompt and isinstance(prompt[0], int)):
        texts_or_ids = [prompt]
    else:
        texts_or_ids = prompt

    def read() -> list[dict[str, Any]]:
        prompts = [{"prompt_embeds": read_embeds(each)} for each in embeds]
        for each in texts_or_ids:
            key = "prompt" if isinstance(each, str) else "prompt_token_ids"
            prompts.append({key: each})
        return prompts

    return Prompts(len(embeds) + len(texts_or_ids), read)


def completion_overrides(body: CompletionRequest) -> Json:
    """Return the fields of SamplingParams that a completion spells in its own way."""
    if body.suffix:
        raise InvalidRequestError(
            "suffix is not supported. Write the model's fill-in tokens into the prompt.", "suffix"
        )
    overrides: Json = {"logprobs": body.logprobs}
    if body.scores_echo():
        if body.prompt_embeds:
            raise InvalidRequestError("Embeddings have no tokens to echo with logprobs. Use prompt_logprobs.", "echo")
        counts = [body.logprobs or 0, body.prompt_logprobs or 0]
        overrides["prompt_logprobs"] = -1 if -1 in counts else max(counts)  # -1 asks for all tokens
    if body.only_echoes():
        if not body.echo:
            raise checks.refuse("max_tokens", "at least 1, unless echo is set", 0)
        overrides["max_tokens"] = 1  # the token is dropped
    return overrides


async def start_completion(service: Service, body: CompletionRequest) -> Generation:
    overrides = completion_overrides(body)
    prompts = list_prompts(body.prompt, body.prompt_embeds)
    return await service.generate("cmpl-", body, prompts, overrides, default_max_tokens=DEFAULT_MAX_TOKENS)
