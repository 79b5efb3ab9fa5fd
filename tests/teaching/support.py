import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from gptlab.config.compose import FINETUNE, compose
from gptlab.data.documents import unwatched
from gptlab.teaching.server import ServerTeacher


def completion(text, ending="stop", **more):
    return {"choices": [{"message": {"role": "assistant", "content": text, **more}, "finish_reason": ending}]}


class MockServer(ThreadingHTTPServer):
    """`reply(body)` gives a text, a completion, or a status with its body and headers."""

    daemon_threads = True
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.models = f"http://127.0.0.1:{self.server_port}/v1", ["big"]
        self.requests, self.keys = [], set()
        self.reply = lambda body: f"About {last_turn(body)}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """A client that has timed out is gone."""

    def teacher(self, *words):
        config = compose(FINETUNE, ["base=x", f"finetune.teacher={self.url}", *words]).config
        return ServerTeacher(config, unwatched)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._send(200, {"data": [{"id": name} for name in self.server.models]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(body)
        self.server.keys.add(self.headers["Authorization"])
        reply = (
            self.server.reply(body)
            if self.path == "/v1/chat/completions"
            else (404, {"error": "no such page"})
        )
        reply = completion(reply) if isinstance(reply, str) else reply
        self._send(*(reply if isinstance(reply, tuple) else (200, reply)))

    def _send(self, status, body, headers=None):
        content = json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


def last_turn(body):
    return body["messages"][-1]["content"]


def as_a_reader(body):
    """Writes questions on facts such as "The Oslo depot has 17 vans.", and answers them."""
    if fact := re.search(r"Fact: The (\w+) depot", last_turn(body)):
        wordings = (
            "How many vans has the {} depot?",
            "What is the van count at {}?",
            "{}: how big is its fleet?",
        )
        wordings += ("How many vehicles stand in {}?", "Which number of vans does {} run?")
        return "\n".join(f"{n}. {wording.format(fact[1])}" for n, wording in enumerate(wordings, 1))
    passage, _, question = last_turn(body).partition("Question:")
    return next(
        count for place, count in re.findall(r"The (\w+) depot has (\d+)", passage) if place in question
    )


def depots(count):
    names = (
        f"{'BCDFGHJKLM'[n % 10]}o{'bcdfghjklm'[n // 10 % 10]}a{'bcfghjklmn'[n // 100]}" for n in range(count)
    )
    return {name: 11 + number for number, name in enumerate(names)}


def write_depots(path, count):
    text = "# Depots\n\n" + " ".join(
        f"The {name} depot has {vans} vans." for name, vans in depots(count).items()
    )
    path.write_text(text, encoding="utf-8")
    return path


def rows_in(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]
