"""A webhook on loopback, built on the standard library's server so that it shares nothing with the sender."""

import json
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SECRET_PATH = "/services/T000/B000/s3cr3tpath"


@dataclass(frozen=True)
class Received:
    path: str
    headers: Message
    body: dict
    status: int


class Receiver:
    def __init__(self, answers):
        self.answers = list(answers)  # (status, headers), each used once; then `usual`
        self.usual, self.received, self.url = 200, [], ""
        self.open = threading.Event()  # while it is clear, no request is answered
        self.open.set()

    @property
    def taken(self):
        return [each.body for each in self.received if each.status < 300]


@contextmanager
def receiver(*answers):
    hook = Receiver(answers)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            hook.open.wait()
            status, headers = hook.answers.pop(0) if hook.answers else (hook.usual, {})
            hook.received.append(Received(self.path, self.headers, body, status))
            echo = f"no such hook: {self.path} {body}".encode()  # as careless servers do
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(echo)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(echo)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.handle_error = lambda *_: None  # a sender that gave up
        hook.url = f"http://127.0.0.1:{server.server_port}{SECRET_PATH}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hook
        finally:
            hook.open.set()
            server.shutdown()
