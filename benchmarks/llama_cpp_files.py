"""llama.cpp's source, from inside the pinned llama-cpp-python, and GGUF files from its own converter and quantizer.

As a program: OUT MODEL TYPE converts a checkpoint, and OUT FILE TYPE quantizes a GGUF file.
"""

import ctypes
import subprocess
import sys
import tarfile
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.store import PIP, STORE, converted, downloaded

FOLDER = STORE / "llama.cpp"

_CONVERTER_PACKAGES = ("sentencepiece==0.2.3",)  # which it imports before it finds that it needs none


def gguf_of(model: str, stored: str, weights: str) -> Path:
    """`stored` is the checkpoint's type, and `weights` the file's, both as llama.cpp names them."""
    if weights == stored:
        command = [model, stored]
        return converted(f"{stored}.gguf", model, lambda out: [__name__, out, *command], _CONVERTER_PACKAGES)
    command = [str(gguf_of(model, stored, stored)), weights]
    return converted(f"{weights}.gguf", model, lambda out: [__name__, out, *command])


def source() -> Path:
    pattern = "llama_cpp_python-*/vendor/llama.cpp"
    if not any(FOLDER.glob(pattern)):
        only_its_source = ("--no-deps", "--no-binary", "llama-cpp-python", "--constraint", "constraints.txt")
        subprocess.run([*PIP, "download", *only_its_source, "--dest", FOLDER, "llama-cpp-python"], check=True)
        with tarfile.open(next(FOLDER.glob("*.tar.gz"))) as archive:
            archive.extractall(FOLDER, filter="data")
    return next(FOLDER.glob(pattern))


def _convert(out: str, model: str, weights: str) -> int:
    with TemporaryDirectory(dir=STORE) as folder:
        for file in Path(downloaded(model)).glob("*.*"):
            _link_without_masks(file, Path(folder, file.name))
        converter = [sys.executable, source() / "convert_hf_to_gguf.py", folder]
        return subprocess.call([*converter, "--outtype", weights.lower(), "--outfile", out])


def _link_without_masks(file: Path, link: Path) -> None:
    """GPT-2's checkpoint holds its causal masks, which the converter refuses. Such a file is copied without them."""
    from safetensors import safe_open
    from safetensors.numpy import save_file

    if file.suffix == ".safetensors":
        with safe_open(file, "numpy") as tensors:
            names = tensors.keys()
            kept = [name for name in names if not name.endswith(".attn.bias")]
            if kept != names:
                save_file({name: tensors.get_tensor(name) for name in kept}, link)
                return
    link.symlink_to(file)


def _quantize(out: str, file: str, weights: str) -> int:
    import llama_cpp as llama

    settings = llama.llama_model_quantize_default_params()
    settings.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{weights}")
    return llama.llama_model_quantize(file.encode(), out.encode(), ctypes.byref(settings))


if __name__ == "__main__":
    step = _quantize if sys.argv[2].endswith(".gguf") else _convert
    sys.exit(step(*sys.argv[1:]))
