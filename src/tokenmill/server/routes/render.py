"""The routes that turn a chat or a completion into requests for /inference/v1/generate, and generate nothing."""

from dataclasses import dataclass

from starlette.responses import Response

from tokenmill.admission.prompts import read_prompt
from tokenmill.core.errors import InvalidRequestError
from tokenmill.core.threads import stop_if_abandoned
from tokenmill.server.completion import DEFAULT_MAX_TOKENS, CompletionRequest, completion_overrides, list_prompts
from tokenmill.server.conversation import ChatRequest
from tokenmill.server.fields import SamplingFields
from tokenmill.server.image_features import read_files, write_features
from tokenmill.server.routing import TheService, make_router
from tokenmill.server.service import Prompts, Service, Settings, needs_grammar, reply_id
from tokenmill.server.token_request import write_parse_context, write_sampling
from tokenmill.text.grammars.calls import OptionalCalls
from tokenmill.web.encoding import LongArray, LongObject
from tokenmill.web.off_loop import body_bytes, off_loop
from tokenmill.web.wire import Json, json_response

router = make_router()


@dataclass(frozen=True)
class _Rendered:
    token_ids: LongArray
    num_tokens: int
    features: Json | None


def _render_prompt(service: Service, prompt: Json, settings: Settings) -> _Rendered:
    stop_if_abandoned()
    if "prompt_embeds" in prompt:
        message = "Embeddings have no token ids to render. Send them to the route that generates."
        raise InvalidRequestError(message, "prompt_embeds")
    files = []
    if "multi_modal_data" in prompt:
        files = read_files(service, prompt["multi_modal_data"]["image"])
        prompt = prompt | {"multi_modal_data": {"image": files}}
    frontend = service.frontend
    parsed = read_prompt(prompt, frontend.info, frontend.tokenizer, frontend.pictures, settings.tokenization, True)
    service.check_context_length(len(parsed.token_ids), settings.num_promised)
    features = None
    if files:
        features = write_features(service, parsed.token_ids, parsed.pictures, files, prompt["mm_processor_kwargs"])
    return _Rendered(LongArray.of(parsed.token_ids, run_length=1 << 16), len(parsed.token_ids), features)


async def _render(
    service: Service,
    body: SamplingFields,
    prompts: Prompts,
    overrides: Json,
    *,
    default_max_tokens: int | None = None,
    calls: OptionalCalls | None = None,
) -> list[Json]:
    """Return a request for each prompt, without its id. What they share is encoded once."""
    if body.echo:
        raise InvalidRequestError("echo needs text, and a rendered request returns none. Leave it out.", "echo")
    _, prompt_adapter = service.adapters_of(body.model)
    service.check_count(prompts.num_prompts * service.num_samples(body))

    def write() -> list[Json]:
        settings = service.settings_of(body, overrides, default_max_tokens, prompt_adapter)
        service.frontend.preparer.check_params(settings.params, calls)
        rendered = [_render_prompt(service, prompt, settings) for prompt in prompts.read()]
        room = service.prompt_room(prompt_adapter, max(each.num_tokens for each in rendered))
        shared = body.model_dump(include={"model", "priority", "cache_salt", "stream", "return_token_ids"}) | {
            "sampling_params": LongObject.of({"max_tokens": room} | write_sampling(settings.params)),
            "stream_options": body.stream_options.model_dump() if body.stream else None,
            "kv_transfer_params": LongObject.of(body.kv_transfer_params) if body.kv_transfer_params else None,
        }
        return [{"token_ids": each.token_ids, "features": each.features, **shared} for each in rendered]

    return await service.on_thread(write, prompts.lane(needs_grammar(body, overrides, calls)))


@router.post("/v1/chat/completions/render")
async def render_chat(body: ChatRequest, service: TheService) -> Response:
    tools = await body.tool_plan(service)
    prompts = body.prompts(service)._replace(read=lambda: [body.render(service)])  # with the images still unread
    [request] = await _render(service, body, prompts, body.overrides(tools), calls=tools.calls)
    request["parse_context"] = await off_loop(lambda: LongObject.of(write_parse_context(body)), body_bytes.get())
    request["request_id"] = reply_id("chatcmpl-", body)
    return json_response(request)


@router.post("/v1/completions/render")
async def render_completion(body: CompletionRequest, service: TheService) -> Response:
    prompts = list_prompts(body.prompt, body.prompt_embeds)
    requests = await _render(service, body, prompts, completion_overrides(body), default_max_tokens=DEFAULT_MAX_TOKENS)
    shared_id = reply_id("cmpl-", body)
    for index, request in enumerate(requests):
        request["request_id"] = f"{shared_id}-{index}" if len(requests) > 1 else shared_id
    return json_response(requests)
