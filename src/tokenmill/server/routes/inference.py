"""POST /inference/v1/generate, which takes token ids and returns token ids."""

from starlette.responses import Response

from tokenmill.core import checks
from tokenmill.core.errors import InvalidRequestError
from tokenmill.server.conversation import ChatRequest
from tokenmill.server.generation import Generation, Piece
from tokenmill.server.replies import logprobs, rollouts
from tokenmill.server.replies.openai_stream import streamed_reply, whole_choices
from tokenmill.server.replies.timings import metrics_field
from tokenmill.server.routing import TheService, make_router
from tokenmill.server.service import Prompts, Service
from tokenmill.server.token_request import TokenRequest
from tokenmill.web.wire import Json, json_response

router = make_router()


class _ChoiceWriter:
    def __init__(self, service: Service, body: TokenRequest, chat: ChatRequest) -> None:
        self._tokenizer = service.frontend.tokenizer
        self._features = body.features
        self._chat = chat
        self.prompt_fields: Json = {}  # they are written with the first choice to arrive

    def chunks(self, piece: Piece) -> list[Json]:
        is_opening = not self.prompt_fields
        chunk = {"choices": [self.choice(piece)]}
        return [chunk | self.prompt_fields if is_opening else chunk]

    def choice(self, piece: Piece) -> Json:
        self.prompt_fields = self.prompt_fields or self._write_prompt(piece)
        new = piece.new
        return {
            "index": piece.index,
            "token_ids": new.token_ids,
            "logprobs": None if new.scores is None else {"content": logprobs.by_token_id(new.scores)},
            "finish_reason": new.finish_reason,
            "stop_reason": new.stop_reason,
            "sampling_mask": rollouts.sampling_mask(new),
            "weight_versions": None,
            "routed_experts": None,
        } | rollouts.closing_fields(new, shows_versions=True)

    def _write_prompt(self, piece: Piece) -> Json:
        fields = logprobs.prompt_fields(piece.request, self._chat, self._tokenizer)
        if not (self._features and self._chat.return_token_ids):
            return fields | {"mm_placeholders": None, "mm_hashes": None}
        placeholders = [
            each.model_dump() | {"offset": piece.request.num_virtual + each.offset}
            for each in self._features.mm_placeholders.get("image", ())
        ]
        return fields | {"mm_placeholders": {"image": placeholders}, "mm_hashes": self._features.mm_hashes}


def _prompts(service: Service, body: TokenRequest) -> Prompts:
    def read() -> list[Json]:
        token_ids = checks.token_ids("token_ids", body.token_ids, service.frontend.info.vocab_size)
        pictures = body.features.read(service, token_ids) if body.features else []
        return [{"prompt_token_ids": token_ids, "multi_modal_data": {"image": pictures} if pictures else None}]

    if not body.token_ids:
        raise InvalidRequestError("token_ids is empty. Give at least one token.", "token_ids")
    return Prompts(1, read, has_images=body.features is not None)


async def _start(service: Service, body: TokenRequest, chat: ChatRequest) -> Generation:
    tools = await chat.tool_plan(service)
    overrides = chat.overrides(tools) | body.overrides(service.frontend.sampling_defaults)
    if chat.max_tokens is not None:  # as in vLLM, a long episode runs to the context's end rather than fail
        _, prompt_adapter = service.adapters_of(body.model)
        overrides["max_tokens"] = min(chat.max_tokens, service.prompt_room(prompt_adapter, len(body.token_ids)))
    parsing = chat.parsing(tools) if body.parse_context else None
    prompts = _prompts(service, body)
    return await service.generate("generate-tokens-", chat, prompts, overrides, calls=tools.calls, parsing=parsing)


@router.post("/inference/v1/generate")
async def generate_tokens(body: TokenRequest, service: TheService) -> Response:
    body.refuse_ignored()
    chat = body.as_chat()
    generation = await _start(service, body, chat)
    writer = _ChoiceWriter(service, body, chat)
    head = {
        "request_id": generation.id,
        "model": generation.model,
        "created": generation.created,
        "output_mode": body.output_mode,
    }
    if body.stream:
        return streamed_reply(service, chat, generation, head, writer.chunks)
    choices = await whole_choices(chat, generation, writer.choice)
    reply = {"choices": choices, "usage": generation.usage(), "kv_transfer_params": generation.requests[0].hand_off}
    return json_response(head | reply | writer.prompt_fields | metrics_field(service, generation))
