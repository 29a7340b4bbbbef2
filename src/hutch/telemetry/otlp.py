"""OpenTelemetry's side of traces, which is loaded only if they are turned on."""

from collections.abc import Mapping

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExportResult
from opentelemetry.sdk.trace.sampling import Decision, TraceIdRatioBased
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanContext, Status, StatusCode, TraceFlags

from ..models.errors import UnavailableError
from .spool import Entry

_ROUTE = "/v1/traces"
_SECONDS = 5


class Exporter:
    def __init__(self, endpoint: str, headers: Mapping[str, str], sample: float, node: str) -> None:
        url = endpoint.rstrip("/").removesuffix(_ROUTE) + _ROUTE
        self._exporter = OTLPSpanExporter(url, headers=dict(headers), timeout=_SECONDS)
        self._sampler = TraceIdRatioBased(sample)
        self._resource = Resource({"service.name": "hutch", "service.instance.id": node})

    def samples(self, trace: str) -> bool:
        return self._sampler.should_sample(None, int(trace, 16), "").decision is Decision.RECORD_AND_SAMPLE

    def send(self, entries: list[Entry]) -> None:
        if self._exporter.export(list(map(self._span, entries))) != SpanExportResult.SUCCESS:
            raise UnavailableError("The collector did not take the spans.")

    def _span(self, entry: Entry) -> ReadableSpan:
        (trace, own, parent), (began, ended) = entry["ids"], entry["period"]

        def context(span: str) -> SpanContext:
            return SpanContext(int(trace, 16), int(span, 16), False, TraceFlags(TraceFlags.SAMPLED))

        return ReadableSpan(
            entry["name"],
            context(own),
            context(parent) if parent else None,
            self._resource,
            entry["attributes"],
            status=Status(StatusCode.ERROR, entry["error"]) if entry["error"] else Status(),
            start_time=int(began * 1e9),
            end_time=int(ended * 1e9),
            instrumentation_scope=InstrumentationScope("hutch"),
        )
