"""Sends two events to the URL that it is given, and prints each that it receives on $PORT."""

import os
import sys
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from cloudevents.core.bindings import http
from cloudevents.core.v1.event import CloudEvent


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        event = http.from_http_event(http.HTTPMessage(dict(self.headers), body))
        words = [event.get_id(), event.get_source(), event.get_extension("region"), event.get_data()["text"]]
        os.write(1, f"got {' '.join(words)}\n".encode())
        self.send_response(202)
        self.end_headers()


server = ThreadingHTTPServer(("127.0.0.1", int(os.environ["PORT"])), Receiver)
for name, encode in [("binary", http.to_binary_event), ("structured", http.to_structured_event)]:
    attributes = {"id": f"python-{name}", "source": "/sdk", "type": "t", "region": "eu"}
    attributes["datacontenttype"] = "application/json"
    message = encode(CloudEvent(attributes, {"text": "grüße"}))
    urllib.request.urlopen(urllib.request.Request(sys.argv[1], message.body, message.headers))
server.serve_forever()
