"""POST /tokenize and /detokenize."""

from starlette.responses import Response

from tokenmill.core import checks
from tokenmill.core.errors import InvalidRequestError
from tokenmill.server.conversation import ConversationFields
from tokenmill.server.fields import Body, TokenIds
from tokenmill.server.routing import make_router
from tokenmill.server.service import Service, TheService
from tokenmill.web.wire import json_response

router = make_router()


class TokenizeRequest(ConversationFields):
    prompt: str | None = None
    return_token_strs: bool = False


class DetokenizeRequest(Body):
    model: str | None = None
    tokens: TokenIds


async def tokenize_conversation(service: Service, body: ConversationFields) -> list[int]:
    def tokenize() -> list[int]:
        prompt = body.render(service)
        tokenizer = service.frontend.require_tokenizer()
        return prompt.get("prompt_token_ids") or tokenizer.encode(prompt["prompt"], body.add_special_tokens)

    service.check_model(body.model)
    return await service.on_thread(tokenize)


@router.post("/tokenize")
async def tokenize(body: TokenizeRequest, service: TheService) -> Response:
    service.check_model(body.model)
    tokenizer = service.frontend.require_tokenizer()
    if (body.prompt is None) == (body.messages is None):
        raise InvalidRequestError("Give either prompt or messages.", "prompt")
    text = body.prompt
    if text is None:
        tokens = await tokenize_conversation(service, body)
    else:
        # The field's default of false is for conversations. For a prompt, the default is true.
        adds_special = body.add_special_tokens or "add_special_tokens" not in body.model_fields_set
        tokens = await service.on_thread(lambda: tokenizer.encode(text, adds_special))
    strings = None
    if body.return_token_strs:
        strings = await service.on_thread(lambda: tokenizer.hf.convert_ids_to_tokens(tokens))
    length = service.frontend.info.max_model_len
    return json_response({"count": len(tokens), "max_model_len": length, "tokens": tokens, "token_strs": strings})


@router.post("/detokenize")
async def detokenize(body: DetokenizeRequest, service: TheService) -> Response:
    service.check_model(body.model)
    tokenizer = service.frontend.require_tokenizer()

    def decode() -> str:
        token_ids = checks.token_ids("tokens", body.tokens, service.frontend.info.vocab_size)
        return tokenizer.decode_long(token_ids)

    text = await service.on_thread(decode)
    return json_response({"prompt": text})
