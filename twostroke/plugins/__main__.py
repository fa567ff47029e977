"""Compiles the kernels ahead of their first use and, given TensorRT's headers, the C++ plugin."""

import argparse
import sys
from pathlib import Path

from twostroke.errors import TwostrokeError
from twostroke.plugins.compile import kernel_library
from twostroke.plugins.cpp_shell import build_cpp_shell
from twostroke.progress import Progress


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m twostroke.plugins", description=__doc__)
    parser.add_argument("out", type=Path, help="the folder for the C++ plugin")
    parser.add_argument("--sm", type=int, required=True, help="the GPU's compute capability, such as 90")
    parser.add_argument("--tensorrt-root", type=Path, help="a folder with include/NvInferRuntime.h")
    arguments = parser.parse_args()
    try:
        kernels = kernel_library(arguments.sm, Progress())
        print(kernels)
        if arguments.tensorrt_root:
            print(build_cpp_shell(kernels, arguments.tensorrt_root, arguments.out))
    except TwostrokeError as error:
        sys.exit(f"error: {error}")


main()
