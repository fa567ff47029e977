"""Known-answer tests of a compiled library. They run in a process of their own, which the library may crash or hang."""

import os
import signal
import subprocess
import sys

from twostroke.errors import TwostrokeError, summary

TIME_LIMIT = 20  # seconds for the tests, which take less than one
_START_LIMIT = 100  # seconds for Python to start and import onnxruntime
TESTING, FAILED, PASSED = "testing ", "failed: ", "passed"  # how the process's lines begin


class NotTestedError(TwostrokeError):
    """The tests could not run, which is no fault of the library's."""


def find_fault(library: bytes) -> str | None:
    """What the library did wrong, or None if it passed."""
    lines, status, errors = _run(library)
    if status == 0 and PASSED in lines:
        return None
    started = [line.removeprefix(TESTING) for line in lines if line.startswith(TESTING)]
    if not started or status == -signal.SIGKILL:  # as when memory runs out
        cause = errors.strip().rpartition("\n")[2] or f"status {status}"
        raise _not_tested(cause)
    failures = [line.removeprefix(FAILED) for line in lines if line.startswith(FAILED)]
    if failures:
        outcome = failures[0]
    elif status == -signal.SIGALRM:
        outcome = f"it did not finish in {TIME_LIMIT} seconds"
    elif status < 0:
        outcome = f"it crashed: {signal.strsignal(-status)}"
    else:
        outcome = f"it ended the process with status {status}"
    return f"failed its test of {started[-1]} ({outcome})"


def _run(library: bytes) -> tuple[list[str], int, str]:
    """The lines that the process printed, its status, and its standard error."""
    if not sys.executable or getattr(sys, "frozen", False):
        raise _not_tested("this program has no Python interpreter to start")
    command = [sys.executable, "-P", "-m", __name__, str(TIME_LIMIT)]
    # It must find the packages that this process found.
    settings = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "OPENBLAS_NUM_THREADS": "1"}
    try:
        run = subprocess.run(
            command, input=library, capture_output=True, env=settings, timeout=_START_LIMIT + TIME_LIMIT
        )
    except subprocess.TimeoutExpired as error:
        return (error.stdout or b"").decode(errors="replace").splitlines(), -signal.SIGALRM, "Python did not start"
    except OSError as error:
        raise _not_tested(summary(error)) from error
    return run.stdout.decode(errors="replace").splitlines(), run.returncode, run.stderr.decode(errors="replace")


def _not_tested(cause: str) -> NotTestedError:
    return NotTestedError(
        f"their tests could not be run ({cause}). Run `twostroke doctor` once on this machine, with the same cache."
    )
