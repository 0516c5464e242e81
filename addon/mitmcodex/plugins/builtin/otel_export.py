"""Set up the OpenTelemetry SDK from its standard variables, so that the collector's headers reach no log or flow."""

import contextlib
import ipaddress
import logging
import os
import socket
from collections.abc import Sequence
from pathlib import Path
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
                "Check OTEL_EXPORTER_OTLP_ENDPOINT and OTEL_EXPORTER_OTLP_HEADERS, and `proxy` under [otel]."
            )
        return result


def provider(proxy: str | None) -> TracerProvider:
    """Return a provider of our own, which leaves the process's global one to other addons. Raises `PluginError`."""
    logging.getLogger("opentelemetry").setLevel(logging.CRITICAL)
    defaults = Resource({"service.name": "mitmcodex", "host.name": socket.gethostname()})
    resource = Resource.create(defaults.merge(OTELResourceDetector().detect()).attributes)
    tracing = TracerProvider(resource=resource, shutdown_on_exit=False)  # that would wait for a dead collector
    if _is_switched_on():
        _check_variables()
        session = requests.Session()
        session.trust_env = False  # it would take any proxy, and put a login from .netrc in place of the headers
        if through := proxy_for(_variable("ENDPOINT")[1], proxy):
            session.proxies = {"all": through}
        tracing.add_span_processor(BatchSpanProcessor(_Exporter(session=session)))
    return tracing


def proxy_for(endpoint: str, setting: str | None) -> str | None:
    """Return the proxy through which to reach the collector: the setting's, or else the environment's.

    The environment's is passed over if it is on this machine. It may be mitmcodex, whose flows would hold the headers.
    """
    if setting is not None:
        if setting and not _is_http(setting):
            raise PluginError('proxy is not an http:// or https:// URL. Give one, or "" to connect directly.')
        return setting or None
    if not endpoint or _is_local(endpoint):
        return None
    found = requests.utils.select_proxy(endpoint, requests.utils.get_environ_proxies(endpoint))
    return None if not found or _is_local(found) else found


def _is_local(url: str) -> bool:
    host = urlsplit(url if "://" in url else f"//{url}").hostname or ""
    with contextlib.suppress(ValueError):
        address = ipaddress.ip_address(host)
        return address.is_loopback or address.is_unspecified
    return host in ("localhost", socket.gethostname().lower())


def _is_http(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


def _is_switched_on() -> bool:
    """Whether the variables ask for spans. Raises `PluginError` if they ask only for another exporter."""
    exporters = {each.strip() for each in os.environ.get("OTEL_TRACES_EXPORTER", "").lower().split(",")} - {""}
    if os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true" or exporters == {"none"}:
        logger.warning("mitmcodex: otel sends no spans, since OTEL_SDK_DISABLED or OTEL_TRACES_EXPORTER turns it off.")
        return False
    if exporters and not any(each.startswith("otlp") for each in exporters):
        raise PluginError("it sends only OTLP. Set OTEL_TRACES_EXPORTER=otlp, or leave that variable out.")
    return True


def _check_variables() -> None:
    """Refuse settings with which every span would be lost. No message quotes a value, which may be a credential."""
    name, protocol = _variable("PROTOCOL")
    if protocol.lower() == "grpc":
        raise PluginError(f"it sends OTLP over HTTP. Set {name}=http/protobuf, and use the collector's port 4318.")
    name, endpoint = _variable("ENDPOINT")
    if endpoint and not _is_http(endpoint):
        raise PluginError(f"{name} is not an http:// or https:// URL. Give one such as http://127.0.0.1:4318.")
    name, headers = _variable("HEADERS")
    if not all(parse_env_headers(header, liberal=True) for header in headers.split(",") if header.strip()):
        raise PluginError(f"{name} cannot be read. Write it as name=value,name=value.")
    for name, path in map(_variable, ("CERTIFICATE", "CLIENT_CERTIFICATE", "CLIENT_KEY")):
        if path and not Path(path).exists():
            raise PluginError(f"{name} names no file. Give the whole path of a PEM file.")


def _variable(setting: str) -> tuple[str, str]:
    """Return the name and value of the variable that decides a setting of the exporter."""
    specific = f"OTEL_EXPORTER_OTLP_TRACES_{setting}"
    name = specific if os.environ.get(specific) else f"OTEL_EXPORTER_OTLP_{setting}"
    return name, os.environ.get(name, "").strip()
