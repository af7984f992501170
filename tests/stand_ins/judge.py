"""A judge on loopback, which speaks OpenAI's chat API and Bedrock's Converse."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from .model import check, service


class JudgeServer(ThreadingHTTPServer):
    def __init__(self, verdict_of):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.verdict_of, self.url = verdict_of, f"http://127.0.0.1:{self.server_port}"
        self.asked, self.refusals = [], []
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        (message,) = request["messages"]
        if self.server.refusals:
            status, answer = self.server.refusals.pop(0), {"error": "not now"}
        elif self.path == "/v1/chat/completions":
            self.server.asked.append((request["model"], self.headers["Authorization"]))
            status, answer = 200, {"choices": [{"message": {"content": self.server.verdict_of(message["content"])}}]}
        else:
            _, _, model, operation = self.path.split("/")
            check(
                service("bedrock-runtime").operation_model(operation.title()).input_shape, request | {"modelId": model}
            )
            self.server.asked.append((model, self.headers["Authorization"].split("/")[2:4]))
            content = [{"text": self.server.verdict_of(message["content"][0]["text"])}]
            status, answer = 200, {"output": {"message": {"role": "assistant", "content": content}}}
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *_):
        pass
