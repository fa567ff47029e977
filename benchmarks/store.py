"""The files that the engines run from. Each is made on first use, and kept between runs."""

import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

STORE = Path("build/bench")
PIP = (sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check")

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"  # or importing OpenVINO or its converter sends a report


class NotRunError(Exception):
    """The engine cannot run this model, in this precision, here."""


def converted(name: str, model: str, command: Callable[[str], Sequence[str]], packages: Sequence[str] = ()) -> Path:
    """Runs `python -m` on `command(out)`, so that the converter's memory is not counted as the engine's.

    `packages` are pinned requirements that the converter gets in place of this environment's.
    """
    out = STORE / f"{Path(model).name}-{name}"
    if not out.exists():
        print(f"making {out}", file=sys.stderr)
        STORE.mkdir(parents=True, exist_ok=True)
        partial = out.with_name(f"partial-{out.name}")
        paths = [*map(_installed, packages), *filter(None, [os.environ.get("PYTHONPATH")])]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
        arguments = [sys.executable, "-m", *command(str(partial))]
        run = subprocess.run(arguments, capture_output=True, text=True, env=environment)
        if run.returncode:
            last_line = run.stderr.strip().rpartition("\n")[2]
            raise NotRunError(f"its converter ended with status {run.returncode}: {last_line}")
        partial.rename(out)
    return out


def bundle_of(model: str, precision: str = "fp32") -> Path:
    flags = ["--target", "cpu", *(["--quantize", precision] if precision != "fp32" else [])]
    return converted(f"twostroke-{precision}", model, lambda out: ["twostroke", "export", model, "-o", out, *flags])


def downloaded(model: str) -> str:
    """The folder of a hub model's checkpoint."""
    from huggingface_hub import snapshot_download

    files = ["*.json", "*.txt", "model*.safetensors"]
    return snapshot_download(model, allow_patterns=files, ignore_patterns=["*/*"])


def _installed(requirement: str) -> str:
    """A folder that holds that package alone."""
    folder = STORE / "packages" / requirement.replace("==", "-")
    if not folder.exists():
        partial = folder.with_name(f"partial-{folder.name}")
        subprocess.run([*PIP, "install", "--no-deps", "--upgrade", "--target", partial, requirement], check=True)
        partial.rename(folder)
    return str(folder)
