"""How a module's graph reports an index that torch would reject.

On the CPU a node fails, and onnxruntime quotes its name. A GPU's kernels report nothing, so there the graph counts such
indices in an output. The node's or the output's name says which lookup it was.
"""

import re

_PREFIX = "index_check."


def check_name(number: int, lookup: str) -> str:
    return f"{_PREFIX}{number} <{lookup}>"


def is_check(name: str) -> bool:
    return lookup_in(name) is not None


def lookup_in(text: str) -> str | None:
    """The lookup of the check that this name or error message mentions."""
    found = re.search(rf"{re.escape(_PREFIX)}\d+ <(.*?)>", text)
    return found[1] if found else None
