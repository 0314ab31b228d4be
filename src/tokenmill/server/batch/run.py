"""Runs the lines of a batch file through the same code as the HTTP routes."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, Literal

from tokenmill.core import checks
from tokenmill.core.errors import ConfigError, EngineDeadError, InvalidRequestError
from tokenmill.core.log import configure_logging, logger
from tokenmill.core.progress import progress_bar
from tokenmill.server.batch.files import Line, Results, read_lines
from tokenmill.server.completion import CompletionRequest
from tokenmill.server.conversation import ChatRequest
from tokenmill.server.fields import Body
from tokenmill.server.routes.chat import complete_chat
from tokenmill.server.routes.completions import complete
from tokenmill.server.routes.embeddings import EmbeddingRequest, PoolingRequest, classify, embed, pool_any
from tokenmill.server.routes.scores import RerankRequest, ScoreRequest, rerank, score_pairs
from tokenmill.server.service import Service
from tokenmill.settings.args import EngineArgs
from tokenmill.settings.server import ServerArgs, settle
from tokenmill.web.json_bodies import checked_text
from tokenmill.web.wire import HttpError, Json, error_body

_ROUTES: dict[str, tuple[type[Body], Callable[[Service, Any], Awaitable[Json]]]] = {
    "/v1/chat/completions": (ChatRequest, complete_chat),
    "/v1/completions": (CompletionRequest, complete),
    "/v1/embeddings": (EmbeddingRequest, embed),
    "/classify": (EmbeddingRequest, classify),
    "/pooling": (PoolingRequest, pool_any),
    **dict.fromkeys(("/score", "/v1/score"), (ScoreRequest, score_pairs)),
    **dict.fromkeys(("/rerank", "/v1/rerank", "/v2/rerank"), (RerankRequest, rerank)),
}


class BatchLine(Body):
    custom_id: str | int
    method: Literal["POST", "post", "Post"] = "POST"
    url: str
    body: dict[str, Any]


def run_batch(engine_args: EngineArgs, args: ServerArgs, source: Path, target: Path, overwrite: bool) -> None:
    configure_logging()
    args = settle(args)
    args.max_queued_requests = 1 << 60  # the number of lines in flight is the limit here
    lines = read_lines(source, str(engine_args.model))
    if target.is_file() and source.samefile(target):
        raise ConfigError("The output file is the input file. Name another.")
    with Results(target, lines, overwrite) as results:
        pending = [line for line in lines if line.id not in results.done]
        num_failed = 0
        if pending:
            service = Service(engine_args, args)
            try:
                with progress_bar(desc="Running batch", total=len(lines), initial=len(results.done), unit="req") as bar:
                    num_failed = asyncio.run(_run(service, pending, results, bar.update))
            finally:
                service.engine.shutdown()
    logger.info(
        "%s holds %d results: %d from an earlier run, and %d failed.", target, len(lines), len(results.done), num_failed
    )


async def _run(service: Service, lines: list[Line], results: Results, on_done: Callable[[], object]) -> int:
    """Answer the lines, and return how many failed."""
    remaining = iter(lines)
    num_failed = 0

    async def work() -> None:
        nonlocal num_failed
        for line in remaining:
            # In a task of its own, because the service aborts a task's requests when the task ends.
            result = await asyncio.create_task(_answer(service, line))
            results.add(result)
            if result["error"] is not None:
                num_failed += 1
            on_done()

    num_workers = 2 * service.frontend.info.capacity.num_rows
    await asyncio.gather(*(work() for _ in range(num_workers)))
    return num_failed


async def _answer(service: Service, line: Line) -> Json:
    fields: Any = None
    failure = None
    try:
        fields = _parse(line, service.args)
        body = await _call_route(service, BatchLine.model_validate(fields))
        status = 200
    except EngineDeadError:
        raise  # not this line's fault, so a rerun must try it
    except Exception as error:
        failure = error_body(error)["error"]
        failure["message"] = f"Line {line.number}: {failure['message']}"
        body = {"error": failure}
        status = failure["code"]
    return {
        "id": line.id,
        "custom_id": fields.get("custom_id") if isinstance(fields, dict) else None,
        "response": {"status_code": status, "request_id": body.get("id", line.id), "body": body},
        "error": failure,
    }


def _parse(line: Line, args: ServerArgs) -> Any:
    if len(line.data) > int(args.max_body_bytes):
        raise HttpError(413, "The line is larger than --max-body-bytes.")
    try:
        return json.loads(checked_text(line.data, args))
    except json.JSONDecodeError as error:  # its own text would say "line 1" of every line
        raise InvalidRequestError(f"Each line must be one JSON object: {error.msg}, column {error.colno}") from None
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"Each line must be one JSON object, in UTF-8: {error}") from None


async def _call_route(service: Service, request: BatchLine) -> Json:
    path = "/" + request.url.strip(" /").lower()
    if path not in _ROUTES:
        raise checks.refuse("url", f"one of {', '.join(_ROUTES)}", request.url)
    body_class, handle = _ROUTES[path]
    body = body_class.model_validate(request.body | {"stream": False})
    return await handle(service, body)
