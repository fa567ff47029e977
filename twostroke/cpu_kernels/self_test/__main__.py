"""Tests the library that is on standard input, within the seconds that its argument gives."""

import resource
import signal
import sys

from twostroke.cpu_kernels.loading import pinned_library
from twostroke.cpu_kernels.self_test import FAILED, PASSED, TESTING
from twostroke.cpu_kernels.self_test.harness import all_tests, run_case
from twostroke.errors import summary


def main() -> int:
    library = pinned_library(sys.stdin.buffer.read())
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGALRM, signal.SIG_DFL)  # which ends the process, wherever it is stuck
    signal.alarm(int(sys.argv[1]))
    for name, cases in all_tests():
        print(TESTING + name, flush=True)
        try:
            for case in cases():
                run_case(library, case)
        except Exception as error:  # onnxruntime's errors share no narrower base
            print(FAILED + summary(error), flush=True)
            return 1
    print(PASSED, flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
