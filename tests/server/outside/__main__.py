"""Other people's clients against our server on loopback. Usage: python -m tests.server.outside [TOOL ...]

lm-eval and guidellm must pass. llm-comply's findings are reported, since some of what it asks is refused on purpose.
"""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks.harness import MODELS
from benchmarks.store import bundle_of
from tests.helpers import edit_json, reseal
from tests.server.running import command

MODEL = MODELS[1]
NAME = "smollm2"
FOLDER = Path("build/serve-proof").absolute()
ENVIRONMENT = FOLDER / "env"
REQUIREMENTS = Path(__file__).with_name("requirements.txt")
REQUESTS = 8  # of guidellm's, on each route
NEW_TOKENS = 16
# The tools reach nothing but our server, and get no real key.
VARIABLES = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "HF_DATASETS_CACHE": str(FOLDER / "datasets"),
    "DO_NOT_TRACK": "1",
    "OPENAI_API_KEY": "none",
    "no_proxy": "*",
    "GUIDELLM__MAX_WORKER_PROCESSES": "1",
}


def install():
    """The environment sees this one's packages behind its own, so torch and transformers are not installed again."""
    installed = ENVIRONMENT / REQUIREMENTS.name
    if installed.exists() and installed.read_text() == REQUIREMENTS.read_text():
        return
    venv.create(ENVIRONMENT, clear=True, symlinks=True)
    packages = sysconfig.get_path("purelib", "venv", {"base": str(ENVIRONMENT)})
    Path(packages, "development.pth").write_text(sysconfig.get_path("purelib"))
    pip = [ENVIRONMENT / "bin/python", "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    subprocess.run([*pip, "--no-deps", "--no-compile", "--requirement", REQUIREMENTS], check=True)
    installed.write_text(REQUIREMENTS.read_text())


def bundle_with_tools():
    """So that llm-comply sees tool calls too."""
    bundle = FOLDER / NAME
    shutil.rmtree(bundle, ignore_errors=True)
    shutil.copytree(bundle_of(MODEL), bundle)
    template = (Path(__file__).parents[3] / "examples/smollm2_tools.jinja").read_text()
    edit_json(bundle / "manifest.json", chat_templates={"default": template})
    reseal(bundle)
    return bundle


def run(log_name, module, *arguments):
    """Its progress and warnings go to a log."""
    with (FOLDER / f"{log_name}.log").open("w") as log:
        argv = [ENVIRONMENT / "bin/python", "-m", module, *arguments]
        return subprocess.run(argv, stdout=subprocess.PIPE, stderr=log, text=True, env=os.environ | VARIABLES)


def lm_eval(url, checkpoint):
    done = run("lm-eval", "tests.server.outside.scores", url, NAME, checkpoint)
    print(done.stdout, end="")
    return done.returncode == 0


def guidellm(url, checkpoint):
    verdicts = [_guidellm_on(route, url, checkpoint) for route in ("chat/completions", "completions", "responses")]
    return all(verdicts)


def _guidellm_on(route, url, checkpoint):
    report = FOLDER / f"guidellm-{route.partition('/')[0]}.json"
    done = run(
        report.stem,
        *("guidellm", "run", "--disable-console"),
        *("--backend", f"kind=openai_http,target={url},model={NAME},request_format=/v1/{route}"),
        *("--tokenizer", f"kind=huggingface_auto,model={checkpoint}"),
        *("--data", f"kind=synthetic_text,prompt_tokens=32,output_tokens={NEW_TOKENS}"),
        *("--profile", "kind=concurrent,streams=4"),
        *("--constraint", f"kind=max_requests,count={REQUESTS}"),
        *("--output", f"kind=json,path={report}"),
    )
    if done.returncode:
        print(f"/v1/{route}: guidellm exited with {done.returncode}. {done.stdout}")
        return False
    (benchmark,) = json.loads(report.read_text())["benchmarks"]
    totals = benchmark["metrics"]["request_totals"]
    lengths = [request["output_tokens"] for request in benchmark["requests"]["successful"]]
    print(f"/v1/{route}: {totals}, with answers of {sorted(set(lengths))} tokens")
    return totals["total"] == REQUESTS and lengths == [NEW_TOKENS] * REQUESTS


def llm_comply(url, _):
    """True if it ran to its end."""
    for form in "openai-chat", "open-responses":
        where = ("--base-url", f"{url}/v1", "--model", NAME, "--api-key", "none")
        done = run(f"llm-comply-{form}", "llm_comply.cli", *where, "--format", form, "--timeout", "300", "--json")
        if not done.stdout:
            return False
        report = json.loads(done.stdout)
        print(f"{form}: {report['summary']}")
        for result in report["results"]:
            notes = [*result.get("errors", []), *result.get("warnings", [])]
            print(f"  {result['status']} {result['id']}", *(f"      {note[:300]}" for note in notes), sep="\n")
    return True


TOOLS = {"lm-eval": lm_eval, "guidellm": guidellm, "llm-comply": llm_comply}


def main(names):
    install()
    checkpoint = snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    failed = []
    # llm-comply sets no limit on an answer, so a short context bounds its time.
    with command(FOLDER / "server.log", bundle_with_tools(), "--max-length", 1024) as server:
        for name in names:
            print(f"\n## {name}", flush=True)
            if not TOOLS[name](server.url, checkpoint):
                failed.append(name)
        if server.metric("twostroke_requests_total", status="500"):
            failed.append("the server, with a 500")
    print(f"\nFailed: {', '.join(failed) or 'nothing'}. The logs are in {FOLDER}.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or list(TOOLS)))
