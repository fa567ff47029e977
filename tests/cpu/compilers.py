"""Compilers that make faulty kernels, to name in CXX."""

import subprocess

from twostroke.cpu_kernels import build

_ENTRY = 'extern "C" void* RegisterCustomOps(void*, void*) {{ {} }}'
STUBS = {
    "illegal": _ENTRY.format("__builtin_trap();"),
    "segfault": "static int read = *(volatile int*)8;",  # as the library is opened
    "hang": _ENTRY.format('for (;;) asm("");'),
    "exit": "#include <stdlib.h>\n" + _ENTRY.format("exit(0);"),
    "unlinked": 'extern "C" void* of_another_libc();' + _ENTRY.format("return of_another_libc();"),
}


def stub(folder, name):
    out = folder / f"{name}.so"
    subprocess.run(["c++", "-shared", "-fPIC", "-xc++", "-", "-o", out], input=STUBS[name], text=True, check=True)
    return out


def compiler(script, libraries):
    """Writes a compiler that gives each instruction set that file, fails for any other, and logs its calls."""
    flags = {instructions: build._flags(instructions)[-1] for instructions in libraries}
    cases = "".join(f'*"{flags[each]} /"*) cp "{file}" "$out";;\n' for each, file in libraries.items())
    script.write_text(
        f'#!/bin/sh\necho >> "{script}.calls"\nfor out; do :; done\n'
        f'case "$*" in\n{cases}*) echo "error: unknown option" >&2; exit 1;;\nesac\n'
    )
    script.chmod(0o755)
    return str(script)
