"""Mixed requests to the real command, a tenth cancelled or malformed. Usage: python -m tests.server.soak [REQUESTS]

It fails on a wrong answer or a fault of the server, and reports the server's memory.
"""

import json
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path
from random import Random

import twostroke
from benchmarks.harness import print_table
from tests.families import family, tiny_tokenizer
from tests.sentence_models import export_encoders
from tests.server.mixture import Mixture, malformed
from tests.server.running import command, eventually
from twostroke.export import export_model

CLIENTS = 16
STAGES = 10  # after each, the server is idle and its memory is read
JSON = {"content-type": "application/json"}


class Soak:
    def __init__(self, server, mixture):
        self.server = server
        self.outcomes = Counter()
        self.faults = []
        self._mixture = mixture

    def run(self, seeds):
        """A request for each seed. Returns once the server is idle."""
        with ThreadPoolExecutor(CLIENTS) as pool:
            for outcomes in pool.map(self._client, [seeds[start::CLIENTS] for start in range(CLIENTS)]):
                self.outcomes.update(outcomes)
        for gauge in "queue_size", "sequences_running", "sequences_waiting", "kv_cache_used_tokens":
            eventually(lambda gauge=gauge: self.server.metric(f"twostroke_{gauge}") == 0)

    def _client(self, seeds):
        outcomes = []
        with closing(HTTPConnection("127.0.0.1", self.server.port, timeout=60)) as connection:
            for seed in seeds:
                random = Random(seed)
                question = self._mixture.question(random)
                send = {0: _cancel, 1: _spoil}.get(seed % 20, _ask)
                try:
                    outcomes.append(send(connection, question, random))
                except Exception as error:
                    connection.close()
                    outcomes.append("faulty")
                    self.faults.append(f"seed {seed}, {question.route} {question.body}: {error!r}")
        return outcomes


def _ask(connection, question, _):
    connection.request("POST", question.route, json.dumps(question.body).encode(), JSON)
    response = connection.getresponse()
    answer = response.read()
    assert response.status == 200, answer
    question.check(answer)
    return "right"


def _spoil(connection, question, random):
    connection.request("POST", question.route, malformed(question, random), JSON)
    response = connection.getresponse()
    answer = json.loads(response.read())
    assert response.status in (400, 404), answer
    assert answer["error"]["message"]
    return "refused"


def _cancel(connection, question, random):
    """Leaves before the body's end, before the answer, or within it."""
    longer = {name: 40 for name in question.body if name.startswith("max_")}
    data = json.dumps(question.body | longer).encode()
    moment = random.choice(["body", "wait", "wait", "answer"])
    sent = data[: len(data) // 2] if moment == "body" else data
    connection.request("POST", question.route, sent, JSON | {"content-length": len(data)})
    if moment == "wait":
        time.sleep(random.uniform(0, 0.02))
    if moment == "answer":
        with connection.getresponse() as response:
            assert response.status == 200, response.read()
            response.read(100)
    connection.close()
    return "cancelled"


@contextmanager
def soaking(log, bundles):
    """The bundles are the tiny llama, "embedder" and "reranker"."""
    with ExitStack() as stack:
        server = stack.enter_context(command(log, *bundles, "--threads", 1))
        loaded = [stack.enter_context(twostroke.load(bundle, threads=1)) for bundle in bundles]
        soak = Soak(server, Mixture(*loaded))
        yield soak
        if server.http.get("/health").status_code != 200:
            soak.faults.append("the server is not healthy")
    # Only the log shows the failure of a request whose client has left.
    lines = log.read_text().partition("\nPOST")[2].splitlines()[1:]
    soak.faults += [f"logged: {line}" for line in lines if not _is_ordinary(line)]


def _is_ordinary(line):
    return line.startswith("POST /v1/") and line.split()[2] in ("200", "400", "404", "499")


def main(count):
    rows = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tiny = export_model(family("llama"), folder / "tiny", "cpu", tokenizer=tiny_tokenizer(), progress=False)
        with soaking(folder / "log", [tiny, *export_encoders(folder)]) as soak:
            for stage in range(STAGES):
                soak.run(range(count * stage // STAGES, count * (stage + 1) // STAGES))
                megabytes = soak.server.metric("process_resident_memory_bytes") / 1e6
                rows.append([soak.outcomes.total(), round(megabytes, 1), int(soak.server.metric("process_open_fds"))])
                print(*rows[-1], dict(soak.outcomes), file=sys.stderr)
    print_table(["Requests", "Resident MB", "Open files"], rows)
    halfway = rows[STAGES // 2 - 1][1]
    print(f"In the second half, memory changed by {rows[-1][1] - halfway:+.1f} MB.")
    print(", ".join(f"{number:,} {outcome}" for outcome, number in soak.outcomes.most_common()))
    print(f"{len(soak.faults)} faults.", *soak.faults[:20], sep="\n")
    return 1 if soak.faults else 0


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 20_000))
