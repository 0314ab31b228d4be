"""Sends a span for each request to an OpenTelemetry collector, under vLLM's names. The SDK is an extra."""

import os
from typing import TYPE_CHECKING, Any

from tokenmill.core.errors import ConfigError
from tokenmill.core.version import VERSION
from tokenmill.frontend.request import Request

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SpanExporter


class Tracer:
    """The SDK exports on a thread of its own, so a slow or absent collector holds up no request."""

    def __init__(self, endpoint: str) -> None:
        try:
            self._provider = _make_provider(endpoint)
        except ImportError as error:
            raise ConfigError(
                f"otlp_traces_endpoint needs OpenTelemetry's SDK ({error}). Install tokenmill[otel]."
            ) from None
        self._tracer = self._provider.get_tracer("tokenmill", VERSION)

    def record(self, request: Request) -> None:
        """Write the span of a request that has ended."""
        from opentelemetry.context import Context
        from opentelemetry.trace import SpanKind, StatusCode
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        times = request.metrics
        span = self._tracer.start_span(
            "llm_request",
            context=TraceContextTextMapPropagator().extract(request.trace_headers or {}, Context()),
            kind=SpanKind.SERVER,
            attributes=_attributes(request),
            start_time=_to_nanoseconds(times.arrival_time),
        )
        if request.error:  # without its message, which may quote the prompt
            span.set_status(StatusCode.ERROR)
        span.end(_to_nanoseconds(times.finished_time or times.arrival_time))

    def close(self) -> None:
        """Send the spans that are left."""
        self._provider.shutdown()


def _make_provider(endpoint: str) -> "TracerProvider":
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    exporter = _make_exporter(endpoint)
    resource = Resource.create()  # from the environment
    if str(resource.attributes["service.name"]).startswith("unknown_service"):
        resource = Resource.create({"service.name": "tokenmill"})
    provider = TracerProvider(resource=resource)  # not the global one, which belongs to the caller's program
    provider.add_span_processor(BatchSpanProcessor(exporter))
    return provider


def _make_exporter(endpoint: str) -> "SpanExporter":
    protocol = _setting("PROTOCOL") or "grpc"
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as GrpcExporter

        # As in vLLM, there is no TLS unless it is asked for. An https address asks for it too.
        return GrpcExporter(endpoint, insecure=_setting("INSECURE") != "false")
    if protocol != "http/protobuf":
        raise ConfigError(f"OTEL_EXPORTER_OTLP_TRACES_PROTOCOL must be grpc or http/protobuf, got {protocol!r}.")
    if not endpoint.startswith(("http://", "https://")):
        raise ConfigError("With http/protobuf, otlp_traces_endpoint is a URL, such as http://localhost:4318/v1/traces.")
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as HttpExporter

    return HttpExporter(endpoint)


def _setting(name: str) -> str:
    """Read one of the exporter's variables, where the one for traces wins over the general one."""
    value = os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}", "")
    return value.strip().lower()


def _attributes(request: Request) -> dict[str, Any]:
    times = request.metrics
    params = request.params
    samples = request.samples.values()
    attributes = {
        "request.id": request.public_id.encode(errors="replace").decode(),  # a lone surrogate would lose the batch
        "request.max_tokens": params.max_tokens,
        "request.temperature": params.temperature,
        "request.top_p": params.top_p,
        "request.n": params.n,
        "response.finish_reasons": [sample.finish_reason or "abort" for sample in samples],
        "usage.prompt_tokens": len(request.prompt_token_ids),
        "usage.completion_tokens": sum(len(sample.token_ids) for sample in samples),
        "latency.e2e": _between(times.arrival_time, times.finished_time),
        "latency.time_in_queue": times.time_in_queue,
        "latency.time_to_first_token": _between(times.arrival_time, times.first_token_time),
        "latency.time_in_model_prefill": _between(times.first_scheduled_time, times.first_token_time),
        "latency.time_in_model_decode": _between(times.first_token_time, times.last_token_time),
        "latency.time_in_model_inference": _between(times.first_scheduled_time, times.last_token_time),
    }
    return {f"gen_ai.{name}": value for name, value in attributes.items() if value is not None}


def _between(start: float | None, end: float | None) -> float | None:
    return None if start is None or end is None else end - start


def _to_nanoseconds(seconds: float) -> int:
    return round(seconds * 1e9)
