"""Our server, beside the Python API and llama.cpp's own server, on SmolLM2 in int8."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from http.client import HTTPConnection
from pathlib import Path

import numpy as np

from benchmarks import llama_server
from benchmarks.engines import THREADS
from benchmarks.harness import SMOLLM2, Worker, let_threads_settle, print_table, spread
from benchmarks.load import InProcess, Timing, Work, new_work, over_http
from benchmarks.store import STORE, bundle_of

ROUNDS = int(os.environ.get("ROUNDS", "7"))
REQUESTS = {1: 8, 16: 3}  # by the number of clients, how many each sends in a round
IN_PROCESS, OURS, THEIRS = "Python API", "twostroke serve", "llama-server"

Runner = Callable[[Work], list[Timing]]


class Figures:
    """Of one engine at one number of clients. The latencies of all rounds are pooled."""

    def __init__(self) -> None:
        self.rates: list[float] = []  # tokens a second, in each round
        self.first_ms: list[float] = []
        self.between_ms: list[float] = []

    def add_round(self, work: Work, timings: list[Timing]) -> None:
        self.rates.append(tokens_a_second(work, timings))
        for timing in timings:
            self.first_ms.append(1e3 * (timing.arrivals[0] - timing.asked))
            self.between_ms.extend(1e3 * np.diff(timing.arrivals))

    def cells(self) -> list[str]:
        first = [f"{ms:.0f}" for ms in np.percentile(self.first_ms, [50, 99])]
        between = [f"{ms:.1f}" for ms in np.percentile(self.between_ms, [50, 99])]
        return [spread(self.rates, 0), *first, *between]


def tokens_a_second(work: Work, timings: list[Timing]) -> float:
    tokens = sum(question.new_tokens for questions in work for question in questions)
    start = min(timing.asked for timing in timings)
    end = max(timing.arrivals[-1] for timing in timings)
    return tokens / (end - start)


@contextmanager
def serving(command: list[str]) -> Iterator[Runner]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    log = STORE / f"{Path(command[0]).name}.log"
    with log.open("w") as output, subprocess.Popen([*command, "--port", str(port)], stderr=output) as process:
        try:
            while not _is_ready(port):
                if process.poll() is not None:
                    raise RuntimeError(f"a server did not start:\n{log.read_text()}")
                time.sleep(0.1)
            yield partial(over_http, port)
        finally:
            process.kill()


def _is_ready(port: int) -> bool:
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        try:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        except ConnectionError:
            return False


def warm_up(run: Runner, clients: int) -> None:
    work = new_work(clients, 1, seed=1000)
    run([[question._replace(new_tokens=8) for question in questions] for questions in work])


def fastest_llama_server(clients: int) -> list[str]:
    work = new_work(clients, 1 if clients > 1 else 3, seed=1001)
    rates = {}
    for candidate in llama_server.CANDIDATES:
        with serving(llama_server.command(SMOLLM2, candidate)) as run:
            warm_up(run, 1)
            rates[candidate] = tokens_a_second(work, run(work))
        print(f"{THEIRS}, {clients} at a time, {candidate}: {rates[candidate]:.0f} tokens/s", file=sys.stderr)
    best = max(rates, key=rates.__getitem__)
    print(f"{THEIRS} runs {clients} at a time with {best}.")
    return llama_server.command(SMOLLM2, best)


def measure(runners: dict[str, Runner], clients: int) -> dict[str, Figures]:
    figures = {name: Figures() for name in runners}
    for run in runners.values():
        warm_up(run, clients)
    for round_ in range(ROUNDS):
        work = new_work(clients, REQUESTS[clients], round_)
        for name in np.roll(list(runners), round_):  # so that none always follows the same one
            let_threads_settle()
            figures[name].add_round(work, runners[name](work))
    return figures


def verdicts(figures: dict[int, dict[str, Figures]]) -> list[list[str]]:
    def speed_over(name: str, clients: int) -> float:
        return float(np.median(np.divide(figures[clients][OURS].rates, figures[clients][name].rates)))

    def row(what: str, ratio: float, target: str, is_met: bool) -> list[str]:
        return [what, f"{ratio:.3f}", target, "met" if is_met else "missed"]

    rows = []
    for clients in figures:
        kept = speed_over(IN_PROCESS, clients)
        rows.append(row(f"Tokens/s over the Python API's, {clients} at a time", kept, "at least 0.93", kept >= 0.93))
    lead = speed_over(THEIRS, 16)
    rows.append(row("Tokens/s over llama-server's, 16 at a time", lead, "at least 1.5", lead >= 1.5))
    wait = np.percentile(figures[16][OURS].first_ms, 99) / np.percentile(figures[16][THEIRS].first_ms, 99)
    rows.append(row("99th-percentile first token over llama-server's, 16 at a time", wait, "at most 1", wait <= 1))
    return rows


def main() -> None:
    bundle = str(bundle_of(SMOLLM2, "int8"))
    command = [sys.executable, "-m", "twostroke", "serve", bundle, "--threads", str(THREADS)]
    figures = {}
    with closing(Worker(InProcess, bundle)) as worker, serving(command) as ours:
        for clients in REQUESTS:
            with serving(fastest_llama_server(clients)) as theirs:
                runners = {IN_PROCESS: worker.call, OURS: ours, THEIRS: theirs}
                figures[clients] = measure(runners, clients)
    print()
    latencies = ["First token ms, median", "99th", "Between tokens ms, median", "99th"]
    rows = [[clients, name, *own.cells()] for clients, by_name in figures.items() for name, own in by_name.items()]
    print_table(["Clients", "Engine", "Tokens/s", *latencies], rows)
    print_table(["Our server's", "Ratio", "Target", "Verdict"], verdicts(figures))


if __name__ == "__main__":
    main()
