"""Tests the library that is on standard input, within the seconds that its argument gives."""

import resource
import signal
import sys

from twostroke.cpu_kernels.loading import pinned_library
from twostroke.cpu_kernels.self_test import (
    FAILED,
    PASSED,
    TESTING,
    attention,
    chain,
    experts,
    linear,
    norm,
    recurrent,
    routing,
)
from twostroke.errors import summary


def main() -> int:
    library = pinned_library(sys.stdin.buffer.read())
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGALRM, signal.SIG_DFL)  # which ends the process, wherever it is stuck
    signal.alarm(int(sys.argv[1]))
    parts = linear, norm, experts, routing, attention, recurrent, chain
    for name, test in (each for part in parts for each in part.tests()):
        print(TESTING + name, flush=True)
        try:
            test(library)
        except Exception as error:  # onnxruntime's errors share no narrower base
            print(FAILED + summary(error), flush=True)
            return 1
    print(PASSED, flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
