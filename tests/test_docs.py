"""Runs each page's `python` and `sh` examples, in order, in a folder that holds the README's bundle."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import GPT2

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLE = re.compile(r"^```(python|sh)\n(.*?)^```", re.MULTILINE | re.DOTALL)
QUICK = ("README.md", "bundle.md")
WITH_EXAMPLES = [
    pytest.param(page, id=page.name, marks=() if page.name in QUICK else pytest.mark.full)
    for page in PAGES
    if EXAMPLE.search(page.read_text())
]


@pytest.mark.parametrize("page", WITH_EXAMPLES)
def test_examples_run(exported, tmp_path, page):
    (tmp_path / "bundles").mkdir()
    (tmp_path / "bundles/gpt2").symlink_to(exported(GPT2))
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    examples = EXAMPLE.findall(page.read_text())
    for language, command in ("python", [sys.executable, "-c"]), ("sh", ["bash", "-ec"]):
        code = "\n".join(text for kind, text in examples if kind == language)
        run = subprocess.run([*command, code], cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert run.returncode == 0, run.stdout + run.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert not [link for link in links if not (page.parent / link).exists()]
