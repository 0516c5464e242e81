"""Set up the OpenTelemetry SDK from its standard variables, so that the collector's headers reach no log or flow."""

import logging
import os
import socket
from collections.abc import Sequence
from urllib.parse import urlsplit

import requests
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExportResult
from opentelemetry.util.re import parse_env_headers

from mitmcodex.plugins import PluginError

logger = logging.getLogger(__name__)


class _Exporter(OTLPSpanExporter):
    """Warns once for each outage. The SDK's own messages are off, since they quote headers and URLs."""

    _is_failing = False

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        result = super().export(spans)
        was_failing, self._is_failing = self._is_failing, result is not SpanExportResult.SUCCESS
        if self._is_failing and not was_failing:
            logger.warning(
                "mitmcodex: the collector does not take otel's spans, so they are dropped until it does. "
                "Check OTEL_EXPORTER_OTLP_ENDPOINT and OTEL_EXPORTER_OTLP_HEADERS."
            )
        return result


def provider() -> TracerProvider:
    """Return a provider of our own, which leaves the process's global one to other addons. Raises `PluginError`."""
    logging.getLogger("opentelemetry").setLevel(logging.CRITICAL)
    defaults = Resource({"service.name": "mitmcodex", "host.name": socket.gethostname()})
    resource = Resource.create(defaults.merge(OTELResourceDetector().detect()).attributes)
    tracing = TracerProvider(resource=resource, shutdown_on_exit=False)  # that would wait for a dead collector
    if os.environ.get("OTEL_TRACES_EXPORTER", "").strip().lower() != "none":
        _check_variables()
        session = requests.Session()
        session.trust_env = False  # HTTP_PROXY may name this very proxy, whose flows would then hold the headers
        tracing.add_span_processor(BatchSpanProcessor(_Exporter(session=session)))
    return tracing


def _check_variables() -> None:
    """Refuse settings with which every span would be lost. No message quotes a value, which may be a credential."""
    name, protocol = _variable("PROTOCOL")
    if protocol.lower() == "grpc":
        raise PluginError(f"it sends OTLP over HTTP. Set {name}=http/protobuf, and use the collector's port 4318.")
    name, endpoint = _variable("ENDPOINT")
    if endpoint and urlsplit(endpoint).scheme not in ("http", "https"):
        raise PluginError(f"{name} is not an http:// or https:// URL. Give one such as http://127.0.0.1:4318.")
    name, headers = _variable("HEADERS")
    if not all(parse_env_headers(header, liberal=True) for header in headers.split(",") if header.strip()):
        raise PluginError(f"{name} cannot be read. Write it as name=value,name=value.")


def _variable(setting: str) -> tuple[str, str]:
    """Return the name and value of the variable that decides a setting of the exporter."""
    specific = f"OTEL_EXPORTER_OTLP_TRACES_{setting}"
    name = specific if os.environ.get(specific) else f"OTEL_EXPORTER_OTLP_{setting}"
    return name, os.environ.get(name, "").strip()
