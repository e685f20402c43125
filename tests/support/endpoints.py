"""An OpenAI-compatible server on loopback, whose replies a test scripts."""

import json
import re
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def verdict(body, score):
    """The line that the judge's instructions ask for."""
    return re.search(r"Score \w+: ", body["messages"][0]["content"])[0] + str(score)


@contextmanager
def endpoint(answer):
    """`answer(body)` gives a reply's text, or an HTTP status. Gives the URL, and the list of requests so far."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            seen.append(body | {"at": time.monotonic(), "key": self.headers["Authorization"]})
            reply = answer(body) if self.path == "/v1/chat/completions" else 404
            choice = {"message": {"role": "assistant", "content": reply}, "finish_reason": "stop"}
            data = json.dumps({"choices": [choice]} if isinstance(reply, str) else {"error": seen[-1]["key"]}).encode()
            self.send_response(200 if isinstance(reply, str) else reply)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)

        def log_message(self, *_):
            pass

    ThreadingHTTPServer.request_queue_size = 128
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1", seen
        finally:
            server.shutdown()
