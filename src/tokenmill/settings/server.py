"""The server's own flags. Like EngineArgs, it imports nothing heavy, so that --help is quick."""

import dataclasses
import json
import os
from dataclasses import dataclass
from typing import Any

from tokenmill.core import checks
from tokenmill.core.adapters import AdapterRequest, LoRARequest, PromptAdapterRequest
from tokenmill.core.errors import ConfigError, InvalidRequestError
from tokenmill.core.log import logger
from tokenmill.settings.flags import inert, only, used
from tokenmill.settings.values import check_unused, is_host, read_size
from tokenmill.text.chat.templates import check_content_format

_USED_VARIABLES = {
    "VLLM_ALLOW_LONG_MAX_MODEL_LEN",
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING",
    "VLLM_API_KEY",
    "VLLM_BATCH_INVARIANT",
    "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS",
    "VLLM_HOST_IP",
    "VLLM_IMAGE_FETCH_TIMEOUT",
    "VLLM_KV_EVENTS_USE_INT_BLOCK_HASHES",
    "VLLM_LOGGING_LEVEL",
    "VLLM_MEDIA_URL_ALLOW_REDIRECTS",
    "VLLM_SERVER_DEV_MODE",
    "VLLM_USE_MODELSCOPE",
}
# These have no effect either, but are not worth a warning.
_INERT_VARIABLES = {
    "VLLM_ATTENTION_BACKEND",
    "VLLM_CUDA_MEM_ALIGN_KV_CACHE",
    "VLLM_NO_USAGE_STATS",
    "VLLM_PORT",
    "VLLM_USAGE_SOURCE",
    "VLLM_USE_TRITON_AWQ",
    "VLLM_USE_V1",
    "VLLM_WORKER_MULTIPROC_METHOD",
}


@dataclass(kw_only=True)
class ServerArgs:
    host: str | None = used(None, "the address to listen on; by default, all")
    port: int = used(8000, "0 lets the system pick one")
    uds: str | None = used(None, "listen on this Unix socket instead")
    headless: bool = used(False, "serve no HTTP, and run this machine's workers for the head at --master-addr")
    root_path: str | None = used(None, "the path that a proxy puts in front")
    api_key: list[str] | None = used(None, "keys that guard every route but health and metrics; or VLLM_API_KEY")
    chat_template: str | None = used(None, "Jinja text or a file, instead of the model's")
    trust_request_chat_template: bool = used(False, "let requests bring a chat template")
    trust_request_mm_kwargs: bool | None = used(False, "let a request set any option of the image processor")
    default_chat_template_kwargs: dict[str, Any] | None = used(None, "JSON: variables for the chat template")
    chat_template_content_format: str = used("auto", "content as a string, as openai parts, or as the template wants")
    prompt_adapters: list[str] | None = used(None, "prompt-tuning adapters to serve, each as name=path")
    response_role: str = used("assistant", "the role of replies")
    return_tokens_as_token_ids: bool = used(False, "write tokens in logprobs as token_id:N")
    enable_force_include_usage: bool = used(False, "put usage on every chunk of every stream")
    enable_prompt_tokens_details: bool = used(False, "in /v1/messages, report cache_creation_input_tokens too")
    enable_per_request_metrics: bool = used(False, "put each request's timings in its reply")
    enable_tokenizer_info_endpoint: bool = used(False, "serve /tokenizer_info, which shows the chat template")
    enable_scale_out: bool | None = used(None, "serve /inference/v1/generate and render; or VLLM_SERVER_DEV_MODE=1")
    enable_request_id_headers: bool = used(False, "send X-Request-Id with each response")
    generate_delimiter: str = used("nul", "what ends each object that /generate streams: nul or newline")
    shutdown_timeout: float = used(30, "seconds that open requests get to finish after SIGTERM")
    uvicorn_log_level: str = used("info", "debug, info, warning, error or critical")
    disable_uvicorn_access_log: bool = used(False, "write no line per request")
    disable_fastapi_docs: bool = used(False, "serve no /docs, /redoc or /openapi.json")

    ssl_certfile: str | None = used(None, "serve HTTPS with this certificate")
    ssl_keyfile: str | None = used(None, "the certificate's key")
    ssl_ca_certs: str | None = used(None, "authorities for clients' certificates")
    ssl_cert_reqs: int = used(0, "clients' certificates are ignored (0), optional (1) or required (2)")
    allowed_origins: Any = used(("*",), "JSON list, for CORS")
    allowed_methods: Any = used(("*",), "JSON list, for CORS")
    allowed_headers: Any = used(("*",), "JSON list, for CORS")
    allow_credentials: bool = used(False, "for CORS")

    max_body_bytes: int | str = used("64M", "larger requests get 413")
    max_json_depth: int = used(64, "more deeply nested requests get 400")
    max_json_values: int = used(8_000_000, "requests with more numbers, other values and escapes get 413")
    max_json_objects: int = used(300_000, "requests with more objects, arrays and strings get 413")
    max_n: int = used(128, "the largest n or best_of")
    max_prompts_per_request: int = used(2048, "prompts or inputs in one request, times n")
    max_queued_requests: int = used(4096, "sequences that may wait beyond max_num_seqs, before requests get 429")

    responses_store_bytes: int | str = used("256M", "memory for stored responses, oldest out first; 0 keeps none")
    responses_store_seconds: float = used(24 * 3600, "how long a stored response is kept")

    middleware: list[str] | None = only(None, [])
    tool_parser_plugin: str | None = only(None, "")
    exclude_tools_when_tool_choice_none: bool = only(False)
    tool_server: str | None = only()
    tool_strict_level: str | None = only(None, "auto", instead="A request can set `strict` on each tool")
    reasoning_effort_map: dict[str, Any] | None = only(None, {})
    anthropic_disabled_thinking_effort: str = only("auto")
    tokens_only: bool = only(False)
    grpc: bool = only(False)
    grpc_port: int | None = only()
    ssl_ciphers: str | None = only()
    max_num_queued_reqs: int | None = only(instead="max_queued_requests limits the queue")
    max_num_queued_tokens: int | None = only(instead="max_queued_requests limits the queue")
    max_tokenize_tokens: int | None = only(instead="max_body_bytes limits the size of a request")
    fingerprint_value: str | None = only()

    enable_server_load_tracking: bool = inert(False)
    enable_ssl_refresh: bool = inert(False)
    enable_log_outputs: bool = inert(False)
    api_server_count: int = inert(1)
    limit_concurrency: int | None = inert()
    log_level: str | None = inert()
    disable_access_log_for_endpoints: str | None = inert()
    log_config_file: str | None = inert()
    log_error_stack: bool | None = inert()
    enable_log_deltas: bool | None = inert()
    enable_offline_docs: bool | None = inert()
    fingerprint_mode: str | None = inert()
    sse_keep_alive_interval: int | None = inert()
    h11_max_header_count: int | None = inert()
    h11_max_incomplete_event_size: int | None = inert()


def settle(args: ServerArgs) -> ServerArgs:
    """Return the arguments checked, and with the environment applied."""
    check_unused(args)
    _warn_of_unknown_variables()
    args = check_values(args)
    keys = _clean_keys(args.api_key or []) or _clean_keys([os.environ.get("VLLM_API_KEY", "")])
    if not keys and (args.api_key is not None or "VLLM_API_KEY" in os.environ):
        logger.warning("The API key is blank, so the server is open to anyone who can reach it.")
    return dataclasses.replace(args, api_key=keys)


def _clean_keys(keys: list[str]) -> list[str]:
    """A secret read from a file often ends in a newline, which no header can carry."""
    return [key.strip() for key in keys if key.strip()]


def check_values(args: ServerArgs) -> ServerArgs:
    """Return the arguments checked, with sizes as numbers."""
    try:
        _check_numbers(args)
        _check_json_values(args)
        _check_texts(args)
        max_body_bytes = read_size("max_body_bytes", args.max_body_bytes)
        store_bytes = read_size("responses_store_bytes", args.responses_store_bytes, low=0)
    except InvalidRequestError as error:
        raise ConfigError(str(error)) from None
    if (args.ssl_keyfile or args.ssl_ca_certs or args.ssl_cert_reqs) and not args.ssl_certfile:
        raise ConfigError("The TLS flags need --ssl-certfile.")
    return dataclasses.replace(args, max_body_bytes=max_body_bytes or 1, responses_store_bytes=store_bytes or 0)


def _check_numbers(args: ServerArgs) -> None:
    checks.integer("port", args.port, 0, 65535)
    checks.integer("ssl_cert_reqs", args.ssl_cert_reqs, 0, 2)
    checks.integer("max_json_depth", args.max_json_depth, 1, 200)
    checks.number("shutdown_timeout", args.shutdown_timeout, 0)
    checks.number("responses_store_seconds", args.responses_store_seconds, 0, above=True)
    for name in ("max_json_values", "max_json_objects", "max_n", "max_prompts_per_request", "max_queued_requests"):
        checks.integer(name, getattr(args, name), 1)


def _check_json_values(args: ServerArgs) -> None:
    for name in ("allowed_origins", "allowed_methods", "allowed_headers"):
        value = getattr(args, name)
        items = checks.items(name, value, "strings, in JSON")
        if not all(isinstance(item, str) for item in items):
            raise checks.refuse(name, "a list of strings, in JSON", value)
    if not isinstance(args.default_chat_template_kwargs, dict | None):
        raise checks.refuse("default_chat_template_kwargs", "a JSON object", args.default_chat_template_kwargs)


def _check_texts(args: ServerArgs) -> None:
    if args.host and not is_host(args.host):
        raise checks.refuse("host", "a host's name or address", args.host)
    check_content_format(args.chat_template_content_format)
    if args.generate_delimiter not in ("nul", "newline"):
        raise checks.refuse("generate_delimiter", "nul or newline", args.generate_delimiter)
    if args.uvicorn_log_level.lower() not in ("trace", "debug", "info", "warning", "error", "critical"):
        raise checks.refuse("uvicorn_log_level", "debug, info, warning, error or critical", args.uvicorn_log_level)


def named_adapters(lora_modules: list[str] | None, prompt_adapters: list[str] | None) -> list[AdapterRequest]:
    """Return the adapters that the flags name, with ids from 1."""
    adapters: list[AdapterRequest] = []
    for kind, texts in ((LoRARequest, lora_modules), (PromptAdapterRequest, prompt_adapters)):
        for text in texts or ():
            if text:
                name, path = _name_and_path(text)
                adapters.append(kind(name, len(adapters) + 1, path))
    return adapters


def _name_and_path(text: str) -> tuple[str, str]:
    if text.lstrip().startswith("{"):
        try:
            fields = json.loads(text)
        except (ValueError, RecursionError):
            fields = {}
        name = fields.get("name")
        path = fields.get("path")
    else:
        name, _, path = text.partition("=")
    if not (name and path and isinstance(name, str)):
        raise ConfigError(f'Give an adapter as name=path or as {{"name": ..., "path": ...}}, not as {text!r}.')
    return name, path


def _warn_of_unknown_variables() -> None:
    names = {name for name in os.environ if name.startswith("VLLM_")}
    # Kubernetes adds VLLM_PORT_8000_TCP, VLLM_SERVICE_HOST and the like for a Service named vllm.
    injected = {name for name in names if {"PORT", "SERVICE"} & set(name.split("_"))}
    unknown = sorted(names - injected - _USED_VARIABLES - _INERT_VARIABLES)
    if unknown:
        logger.warning("These variables have no effect here: %s.", ", ".join(unknown))
