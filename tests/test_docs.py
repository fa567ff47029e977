"""The docs' examples run, their commands exist, and their links lead somewhere.

A page's `python` blocks run as one program, and then its `sh` blocks as one script. Each line of an `output` block must
be among what they print. `console` and `py` blocks do not run.
"""

import os
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.helpers import GPT2, SMOLLM2
from tests.server.running import command
from tests.test_encoders import MINILM
from twostroke.cli.arguments import parse
from twostroke.runtime.options import Options

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
QUICK = ("README.md", "bundle.md")
BUNDLES = {"gpt2": GPT2, "smol": SMOLLM2, "minilm": MINILM, "reranker": "cross-encoder/ms-marco-MiniLM-L6-v2"}
SERVER = "127.0.0.1:8000"  # in an example, it stands for a server of the test's own, with the page's bundles
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, *languages):
    return "\n".join(text for language, text in BLOCK.findall(page.read_text()) if language in languages)


def prose(page):
    return BLOCK.sub("", page.read_text())


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def run(arguments, folder):
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "no_proxy": "127.0.0.1",
    }
    done = subprocess.run(arguments, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=() if page.name in QUICK else pytest.mark.full)
        for page in PAGES
        if blocks(page, "python", "sh")
    ],
)
def test_examples_run_and_print_what_the_page_shows(exported, tmp_path, page):
    program = blocks(page, "python")
    script = blocks(page, "sh")
    is_served = SERVER in program + script
    named = re.findall(r"bundles/([\w-]+)", page.read_text() if is_served else program + script)
    links = {tmp_path / "bundles" / name: source for name, source in BUNDLES.items() if name in named}
    (tmp_path / "bundles").mkdir()
    for link, source in links.items():
        link.symlink_to(exported(source))
    (tmp_path / "examples").symlink_to(ROOT / "examples")

    with ExitStack() as stack:
        if is_served:
            server = stack.enter_context(command(tmp_path / "server.log", *links))
            program = program.replace(SERVER, f"127.0.0.1:{server.port}")
            script = script.replace(SERVER, f"127.0.0.1:{server.port}")
        printed = run([sys.executable, "-c", program], tmp_path) + run(["bash", "-ec", script], tmp_path)

    for line in blocks(page, "output").splitlines():
        for part in line.split("..."):
            assert part.strip() in printed


@every_page
def test_links_lead_to_a_file_and_a_heading(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


@every_page
def test_the_commands_that_do_not_run_here_exist(page):
    lines = blocks(page, "console").replace("\\\n", " ")
    for line in re.findall(r"^\$ (?:\w+=\S+ )?twostroke ([^\[|>\n]*)$", lines, re.MULTILINE):
        parse(shlex.split(line, comments=True))  # it exits on a command or a flag that is unknown
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert set(re.findall(r"(?:`|\$ )make ([a-z][\w-]*)", page.read_text())) <= set(targets)


def test_the_api_page_has_every_generation_option():
    documented = re.findall(r"`(\w+)`", (ROOT / "docs/api.md").read_text())
    assert set(Options.__struct_fields__) <= set(documented)


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[[^]]+\]\((docs/[^)#]+)\)", (ROOT / "README.md").read_text(), re.MULTILINE)
    assert {ROOT / path for path in listed} == set(ROOT.glob("docs/*.md"))
