"""Gathers the headers and libraries that the C++ library is built with into one folder, for CMAKE_PREFIX_PATH.

onnxruntime's library is the one in its wheel, which needs no Python, so that C++ and Python run the same code.
"""

import argparse
import asyncio
import shutil
import sys
from importlib.metadata import files
from pathlib import Path

import rattler

CHANNEL = "conda-forge"
# Each is C or only headers, so none needs the channel's own C++ runtime, and what they depend on is left out.
PACKAGES = (
    "libutf8proc 2.11.*",  # Unicode 17. cpp/src/text/normalizer.cpp lists the characters that `tokenizers` lacks.
    "miniz 3.*",  # for the CPU kernels' known answers, and reference.npz
    "nlohmann_json 3.12.*",
    "oniguruma 6.9.*",  # the version inside `tokenizers`
    "onnxruntime-cpp 1.24.* *_cpu",  # for the headers, which the wheel lacks. A newer library serves older headers.
    "openssl 3.5.*",
)


async def install_packages(prefix: Path) -> None:
    gateway = rattler.Gateway()
    records = []
    for package in PACKAGES:
        by_platform = await gateway.query([CHANNEL], [rattler.Platform.current()], [package], recursive=False)
        found = [record for each in by_platform for record in each]
        if not found:
            sys.exit(f"error: {CHANNEL} has no {package} for this machine. See docs/cpp.md for building without it.")
        records.append(max(found, key=lambda record: (record.version, record.build_number)))
    await rattler.install(records, prefix, show_progress=False)


def copy_onnxruntime(prefix: Path) -> None:
    for older in prefix.glob("lib/libonnxruntime*"):
        older.unlink()
    (library,) = (file for file in files("onnxruntime") or () if file.match("libonnxruntime.so.*"))
    shutil.copy(str(library.locate()), prefix / "lib/libonnxruntime.so.1")
    (prefix / "lib/libonnxruntime.so").symlink_to("libonnxruntime.so.1")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefix", type=Path, metavar="DIR")
    prefix = parser.parse_args().prefix.absolute()
    asyncio.run(install_packages(prefix))
    copy_onnxruntime(prefix)


if __name__ == "__main__":
    main()
