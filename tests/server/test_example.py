import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import SMOLLM2
from tests.server.running import serving
from tests.test_encoders import MINILM

EXAMPLE = Path(__file__).parents[2] / "examples/retrieve_and_answer.py"
SOURCES = {"embedder": MINILM, "reranker": "cross-encoder/ms-marco-MiniLM-L6-v2", "smol": SMOLLM2}


@pytest.mark.full
def test_the_example_retrieves_reranks_and_answers(exported, tmp_path):
    for name, source in SOURCES.items():
        (tmp_path / name).symlink_to(exported(source))
    with serving(*(tmp_path / name for name in SOURCES)) as server:
        command = [sys.executable, EXAMPLE, "How long is the warranty?", "--url", f"{server.url}/v1"]
        found, answer = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split("\n", 1)
    assert found == "From the note: The warranty lasts two years from the day of purchase."
    assert "two years" in answer
