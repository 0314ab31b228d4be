"""POST /tokenize and /detokenize, and GET /tokenizer_info."""

import itertools
from collections.abc import Iterable
from typing import Any

from starlette.responses import Response

from tokenmill.admission.truncation import read_truncation, tokenize
from tokenmill.core import checks
from tokenmill.core.errors import InvalidRequestError
from tokenmill.server.conversation import ConversationFields
from tokenmill.server.fields import Body, TokenIds
from tokenmill.server.routing import TheService, make_router
from tokenmill.server.service import Prompts, Service
from tokenmill.web.encoding import LongArray, LongString
from tokenmill.web.wire import Json, json_response

router = make_router()
info_router = make_router()

# transformers keeps these beside a tokenizer's settings. They say where it came from, or hold its whole vocabulary.
_LOADING_KEYS = frozenset(
    {"name_or_path", "is_local", "local_files_only", "cache_dir", "token", "vocab", "merges", "tokenizer_object"}
)


class TokenizeRequest(ConversationFields):
    prompt: str | None = None
    return_token_strs: bool = False


class DetokenizeRequest(Body):
    model: str | None = None
    tokens: TokenIds


async def count_tokens(service: Service, body: ConversationFields) -> int:
    prompts = body.prompts(service)
    service.check_model(body.model)
    return await service.on_thread(lambda: sum(map(len, _runs_of_tokens(service, body, prompts))), prompts.lane())


def _runs_of_tokens(service: Service, body: ConversationFields, prompts: Prompts) -> Iterable[list[int]]:
    """Unlike a prompt that is to be run, this one may be of any length, so its tokens are never held all at once."""
    info = service.frontend.info
    tokenizer = service.frontend.require_tokenizer()
    [prompt] = prompts.read()
    truncation = read_truncation(body.tokenization(), info.max_model_len, info)
    if token_ids := prompt.get("prompt_token_ids"):
        return [token_ids[truncation.kept()] if truncation else token_ids]
    if truncation:
        return [tokenize(prompt["prompt"], tokenizer, body.add_special_tokens, truncation, info).token_ids]
    before, after = tokenizer.added_around if body.add_special_tokens else ([], [])
    return itertools.chain([before], tokenizer.encode_in_runs(prompt["prompt"]), [after])


@router.post("/tokenize")
async def tokenize_prompt(body: TokenizeRequest, service: TheService) -> Response:
    service.check_model(body.model)
    tokenizer = service.frontend.require_tokenizer()
    if (body.prompt is None) == (body.messages is None):
        raise InvalidRequestError("Give either prompt or messages.", "prompt")
    prompts = body.prompts(service)
    if body.prompt is not None:
        prompts = Prompts(1, lambda: [{"prompt": body.prompt}])
        if "add_special_tokens" not in body.model_fields_set:  # the default of false is for conversations
            body.add_special_tokens = True

    def write() -> Json:
        count = 0
        tokens = []
        strings = []
        for run in _runs_of_tokens(service, body, prompts):
            count += len(run)
            tokens.append(_to_array(run))
            if body.return_token_strs:
                strings.append(_to_array(tokenizer.hf.convert_ids_to_tokens(run)))
        return {
            "count": count,
            "max_model_len": service.frontend.info.max_model_len,
            "tokens": LongArray.joined(tokens),
            "token_strs": LongArray.joined(strings) if body.return_token_strs else None,
        }

    return json_response(await service.on_thread(write, prompts.lane()))


def _to_array(items: list[Any]) -> LongArray:
    return LongArray.of(items, run_length=1 << 16)


@router.post("/detokenize")
async def detokenize(body: DetokenizeRequest, service: TheService) -> Response:
    service.check_model(body.model)
    tokenizer = service.frontend.require_tokenizer()

    def decode() -> LongString:
        token_ids = checks.token_ids("tokens", body.tokens, service.frontend.info.vocab_size)
        return LongString.of(tokenizer.decode_in_runs(token_ids))

    text = await service.on_thread(decode)
    return json_response({"prompt": text})


@info_router.get("/tokenizer_info")
async def tokenizer_info(service: TheService) -> Response:
    """Show what tokenizer_config.json would hold, with the chat template that is in use."""
    hf = service.frontend.require_tokenizer().hf
    settings = {key: value for key, value in hf.init_kwargs.items() if key not in _LOADING_KEYS}
    info = {key: _to_json(value) for key, value in settings.items() if not key.endswith("_file")}
    info["tokenizer_class"] = type(hf).__name__
    if template := service.chat_template or hf.chat_template:
        info["chat_template"] = template
    return json_response(info)


def _to_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json(item) for item in value]
    if isinstance(value, str | int | float | None):
        return value
    return getattr(value, "content", None)  # an added token is shown as its text
