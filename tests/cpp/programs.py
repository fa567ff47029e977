"""Runs the C++ programs that `make test` has built, with no Python in reach."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from twostroke.user_cache import cache_root

ROOT = Path(__file__).parents[2]
SANITIZER_STATUS = 99


def without_python(**settings):
    """An environment with no PATH, and nothing else of this process's but the cache and the number of threads."""
    return {
        "PATH": "/nonexistent",
        "TWOSTROKE_CACHE": str(cache_root()),
        "TWOSTROKE_THREADS": os.environ["TWOSTROKE_THREADS"],
        # GCC 12 may misjudge where a loaded library keeps its thread-local storage, and then crash in the leak check.
        "ASAN_OPTIONS": f"exitcode={SANITIZER_STATUS}:intercept_tls_get_addr=0",
        "UBSAN_OPTIONS": f"exitcode={SANITIZER_STATUS}",
        **settings,
    }


def flags(**options):
    """Generation options, as both command lines take them."""
    words = []
    for name, value in options.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        elif isinstance(value, dict):
            words.append(f"--{flag}={json.dumps(value)}")
        else:
            words += [f"--{flag}={each}" for each in (value if isinstance(value, list) else [value])]
    return words


class Build:
    def __init__(self, name):
        self.folder = ROOT / "build" / name
        self.program = self.folder / "twostroke-generate"
        if not self.program.exists():
            pytest.fail(f"{self.program} is not built. Run `make cpp-tests`.")

    def run(self, *arguments, program=None, stdin=None, **settings):
        """`program` names one of tests/cpp/CMakeLists.txt's, and `settings` are environment variables."""
        command = [self.folder / "tests" / program if program else self.program, *arguments]
        run = subprocess.run(
            command, input=stdin, env=without_python(**settings), capture_output=True, encoding="utf-8", timeout=300
        )
        assert 0 <= run.returncode != SANITIZER_STATUS, run.stderr
        return run

    def generate(self, bundle, prompts, *arguments, **options):
        """The rows of --json. The prompts are all texts, or all lists of token ids."""
        if not isinstance(prompts[0], str):
            prompts = [" ".join(map(str, prompt)) for prompt in prompts]
            arguments = (*arguments, "--token-ids")
        run = self.run(bundle, "--json", *arguments, *flags(**options), "--", *prompts)
        assert run.returncode == 0, run.stderr
        return json.loads(run.stdout)

    def error(self, *arguments, **settings):
        """The one line with which it refuses."""
        run = self.run(*arguments, **settings)
        assert run.returncode
        assert not run.stdout
        (line,) = run.stderr.splitlines()
        assert line.startswith("error: ")
        return line
