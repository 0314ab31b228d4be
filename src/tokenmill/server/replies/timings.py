"""The `metrics` object of a reply: how long its request took, and what came of its drafts."""

from collections import Counter

from tokenmill.core.notes import DraftRun
from tokenmill.frontend.request import Request
from tokenmill.server.generation import Generation
from tokenmill.server.service import Service
from tokenmill.web.wire import Json

_TIMINGS = (
    "queue_time_ms", "time_to_first_token_ms", "time_to_first_content_token_ms", "generation_time_ms", "mean_itl_ms",
    "tokens_per_second",
)  # fmt: skip


def metrics_field(service: Service, generation: Generation, first_content_time: float | None = None) -> Json:
    """Return what to add to a finished reply. The figures describe one sequence, so a reply with more has none."""
    frontend = service.frontend
    drafting = frontend.info.capacity.drafting if frontend.config.draft_detail else None
    if not service.args.enable_per_request_metrics and not drafting:
        return {}
    request = generation.requests[0]
    if len(generation.requests) > 1 or len(request.samples) > 1:
        return {"metrics": None}
    metrics: Json = dict.fromkeys((*_TIMINGS, "speculative_decoding"))
    if service.args.enable_per_request_metrics:
        metrics |= _timings(request, sum(generation.num_generated.values()), first_content_time)
    if drafting:
        metrics["speculative_decoding"] = _draft_summary(request.draft_runs, drafting.max_drafts)
        if frontend.config.draft_detail == "detailed":
            metrics["speculative_decoding"] |= _draft_details(request.draft_runs)
    return {"metrics": metrics}


def _timings(request: Request, num_tokens: int, first_content_time: float | None) -> Json:
    times = request.metrics
    started = times.first_scheduled_time
    if started is None or times.first_token_time is None or times.last_token_time is None:
        return {}
    decode_ms = 1000 * (times.last_token_time - times.first_token_time)
    inference_s = times.last_token_time - started
    return {
        "queue_time_ms": 1000 * (times.time_in_queue or 0),
        "time_to_first_token_ms": 1000 * (times.first_token_time - started),
        "time_to_first_content_token_ms": 1000 * (first_content_time - started) if first_content_time else None,
        "generation_time_ms": decode_ms,
        "mean_itl_ms": decode_ms / (num_tokens - 1) if num_tokens > 1 else None,
        "tokens_per_second": num_tokens / inference_s if inference_s > 0 else None,
    }


def _draft_summary(runs: list[DraftRun], max_drafts: int) -> Json:
    num_drafted = sum(run.num_drafted for run in runs)
    num_accepted = sum(run.num_accepted for run in runs)
    runs_by_accepted = Counter(run.num_accepted for run in runs)
    return {
        "mean_acceptance_length": 1 + num_accepted / max(len(runs), 1),  # a run also yields a token of the model's own
        "draft_acceptance_rate": num_accepted / max(num_drafted, 1),
        "acceptance_histogram": [runs_by_accepted[count] for count in range(max_drafts + 1)],
        "num_spec_steps": len(runs),
        "num_spec_tokens": max_drafts,
        "num_draft_tokens": num_drafted,
        "num_verified_draft_tokens": num_drafted,
        "num_accepted_draft_tokens": num_accepted,
    }


def _draft_details(runs: list[DraftRun]) -> Json:
    drafted = [run.num_drafted for run in runs]
    accepted = [run.num_accepted for run in runs]
    return {"per_step_drafted": drafted, "per_step_verified": drafted, "per_step_accepted": accepted}
