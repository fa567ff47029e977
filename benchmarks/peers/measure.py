"""Runs one contest: loads its entrants, checks their answers, and times them in turns."""

import compileall
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import onnx_ir as ir

import twostroke
from benchmarks.engines import THREADS
from benchmarks.harness import Worker, let_threads_settle, prompts, seconds
from benchmarks.peers import results
from benchmarks.peers.plan import ENGINES, LLAMA_CPP, OURS, Cell, Contest, Entrant
from benchmarks.peers.reference import reference_of
from benchmarks.peers.results import PHASES, Loaded, Timed
from benchmarks.store import bundle_of
from twostroke.bench import host_bandwidth
from twostroke.bundle import names

# The most that log-probabilities may be from torch's on average. A wrong model's are several nats away.
ERROR_LIMITS = {"fp32": 0.05, "int8": 1.0, "int4": 2.0}
MARGIN = 1.25  # a peer that is this much slower than the fastest peer, in both phases, gets no more rounds


def run(contest: Contest, cells: Sequence[Cell]) -> None:
    with ExitStack() as stack:
        loaded = Loaded(step_bytes=step_bytes(bundle_of(contest.model.hub_id, contest.precision)))
        workers = {}
        for entrant in contest.entrants:
            worker = stack.enter_context(closing(Worker(contest.load, entrant)))
            failure = worker.failure or _check(contest, entrant, worker, loaded)
            if not failure:
                workers[entrant.name] = worker
            elif entrant.engine == OURS:
                raise SystemExit(f"twostroke failed in {contest.name}: {failure}")
            else:
                loaded.not_run[entrant.name] = failure
        results.save(loaded, contest.name)
        for cell in cells:
            results.save(_time(contest, cell, workers), contest.name, cell.name)
    loaded.start_seconds = _start_seconds(contest, list(workers))
    results.save(loaded, contest.name)


def step_bytes(bundle: Path) -> int:
    """Of the stored weights that a decode step needs: all but the tables in which it only looks up a row."""
    weights = ir.load(bundle / names.DECODE).graph.initializers.values()
    needed = (each for each in weights if not all(node.op_type.startswith("Gather") for node in each.consumers()))
    return sum(each.const_value.nbytes for each in needed)


def still_close(timed: Timed, peers: Sequence[str]) -> list[str]:
    """The peers that may yet turn out to be the fastest in a phase."""
    close = set()
    for phase in PHASES:
        best = {name: min(timed.ms[phase][name]) for name in peers}
        close |= {name for name in peers if best[name] <= MARGIN * min(best.values())}
    return [name for name in peers if name in close]


def _check(contest: Contest, entrant: Entrant, worker: Worker, loaded: Loaded) -> str | None:
    """Records the entrant's memory and error. Gives the reason, if its answers are not the model's."""
    worker.call("generate", prompts(1, 32), 4)
    loaded.peak_mb[entrant.name] = worker.peak_mb()
    ids, expected = reference_of(contest.model.hub_id)
    error = float(np.abs(worker.call("logprobs", ids) - expected).mean())
    limit = ERROR_LIMITS[contest.precision if entrant.counts else "int8"]
    if not error <= limit:
        return f"its log-probabilities are {error:.3f} from torch's, and the limit is {limit}"
    loaded.errors[entrant.name] = error
    return None


def _time(contest: Contest, cell: Cell, workers: dict[str, Worker]) -> Timed:
    timed = Timed(_commit(), {phase: {name: [] for name in workers} for phase in PHASES})
    peers = [each.name for each in contest.entrants if each.counts and each.engine != OURS and each.name in workers]
    running = list(workers)
    for worker in workers.values():
        worker.call("generate", prompts(cell.batch, 2), 2, sample=cell.sampled)
    for round_ in range(contest.rounds):
        let_threads_settle()
        timed.bandwidths.append(host_bandwidth(THREADS))
        for name in running:
            work = prompts(cell.batch, cell.prompt, round_), cell.new_tokens, cell.sampled
            prefill, decode, _ = workers[name].call("timed", *work)
            timed.ms["prefill"][name].append(float(prefill))
            timed.ms["decode"][name].append(decode)
            print(f"{contest.name} {cell.name}, {name}: {prefill:.0f} ms, then {decode:.1f} a step", file=sys.stderr)
        running = [OURS, *still_close(timed, peers)]
    return timed


def _start_seconds(contest: Contest, checked: Sequence[str]) -> dict[str, list[float]]:
    """From the start of a process to its first token, with the files in the page cache."""
    compileall.compile_dir(Path(twostroke.__file__).parent, quiet=1)  # as pip has done for the peer
    programs = {}
    for entrant in contest.entrants:
        if entrant.engine in (OURS, LLAMA_CPP) and entrant.name in checked:
            programs.setdefault(contest.convert(entrant), (entrant.name, _first_token_program(contest, entrant)))
    times: dict[str, list[float]] = {name: [] for name, _ in programs.values()}
    for _ in range(contest.rounds):
        for name, program in programs.values():
            command = [sys.executable, "-c", program]
            times[name].append(seconds(lambda command=command: subprocess.run(command, check=True)))
    return times


def _first_token_program(contest: Contest, entrant: Entrant) -> str:
    engine = ENGINES[entrant.engine]
    return f"""
import os
from {engine.__module__} import {engine.__name__} as Engine
Engine({contest.model.hub_id!r}, {contest.precision!r}, **{entrant.options!r}).generate([[5] * 8], 1)
os._exit(0)
"""


def _commit() -> str:
    described = subprocess.run(["git", "describe", "--always", "--dirty"], capture_output=True, text=True)
    return described.stdout.strip() or "unknown"
