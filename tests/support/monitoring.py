"""What a daemon tells those who watch it."""

import gzip
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


def metrics_of(daemon):
    lines = daemon.http.get("http://hutch/metrics").raise_for_status().text.splitlines()
    return {line.rpartition(" ")[0]: float(line.rpartition(" ")[2]) for line in lines if not line.startswith("#")}


def log_of(daemon):
    return [
        json.loads(line) for path in sorted(daemon.home.glob("daemon.log*")) for line in path.read_text().splitlines()
    ]


class Collector(ThreadingHTTPServer):
    """Takes OTLP on loopback, unless it is `away`. `spans` are by their ids."""

    def __init__(self):
        self.spans, self.keys, self.away = {}, set(), False
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def of(self, task):
        return [span for span in list(self.spans.values()) if span.trace_id.hex() == task.last_seen.trace]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if taken := self.path == "/v1/traces" and not self.server.away:
            sent = ExportTraceServiceRequest.FromString(
                gzip.decompress(body) if self.headers["Content-Encoding"] else body
            )
            scopes = (scope for resource in sent.resource_spans for scope in resource.scope_spans)
            self.server.spans |= {span.span_id: span for scope in scopes for span in scope.spans}
            self.server.keys.add(self.headers["x-key"])
        self.send_response(200 if taken else 400)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass
