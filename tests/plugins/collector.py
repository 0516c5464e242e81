"""A collector on loopback that decodes OTLP over HTTP."""

import contextlib
import http.server
import threading
from urllib.parse import urlsplit

import attrs
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


def _values(attributes):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in attributes}


@attrs.frozen
class Span:
    raw: object

    @property
    def name(self):
        return self.raw.name

    @property
    def attributes(self):
        return _values(self.raw.attributes)

    def events(self, name):
        return [_values(event.attributes) for event in self.raw.events if event.name == name]


@attrs.define
class Collector:
    url: str = ""
    bodies: list = attrs.field(factory=list)
    headers: list = attrs.field(factory=list)
    status: int = 200
    answering: threading.Event = attrs.field(factory=threading.Event)

    @property
    def resources(self):
        return [each for body in self.bodies for each in ExportTraceServiceRequest.FromString(body).resource_spans]

    @property
    def resource(self):
        return _values(self.resources[0].resource.attributes)

    def spans(self, start=""):
        spans = [span for each in self.resources for scope in each.scope_spans for span in scope.spans]
        spans.sort(key=lambda span: span.start_time_unix_nano)
        return [Span(span) for span in spans if span.name.startswith(start)]

    def tree(self, parent=b""):
        """Return the names of the spans, with each one's children in a list after it."""
        spans = [span.raw for span in self.spans() if span.raw.parent_span_id == parent]
        return [part for span in spans for part in (span.name, self.tree(span.span_id)) if part]


@contextlib.contextmanager
def collecting():
    collector = Collector()
    collector.answering.set()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            assert urlsplit(self.path).path == "/v1/traces"  # as a proxy, it gets the whole URL
            collector.bodies.append(self.rfile.read(int(self.headers["content-length"])))
            collector.headers.append(self.headers)
            collector.answering.wait()
            with contextlib.suppress(OSError):
                self.send_response(collector.status)
                self.end_headers()

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        collector.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield collector
        finally:
            collector.answering.set()
            server.shutdown()
