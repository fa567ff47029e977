import ctypes
import subprocess

import pytest

from benchmarks.gpu.cases import check_copies
from twostroke.errors import TwostrokeError
from twostroke.plugins import binding
from twostroke.plugins.compile import KERNELS


def test_the_binding_lays_out_the_headers_structs(tmp_path):
    facts = {"sizeof(TwostrokeChoice)": binding.CHOICE.itemsize, "TWOSTROKE_MAX_BANNED": binding.MAX_BANNED}
    facts["TWOSTROKE_MAX_KEY_SIZE"] = binding.MAX_KEY_SIZE
    facts |= {f"TWOSTROKE_{name.upper()}": code for name, code in (binding.DTYPES | binding.ACTIVATIONS).items()}
    fields = [
        (struct, name, offset, kind.itemsize, kind.kind == "f")
        for struct, dtype in (("Choice", binding.CHOICE), ("Addend", binding.ADDEND))
        for name, (kind, offset) in dtype.fields.items()
    ]
    for struct in binding._FUNCTIONS:
        facts[f"sizeof(Twostroke{struct.__name__})"] = ctypes.sizeof(struct)
        for name, kind in struct._fields_:
            field = getattr(struct, name)
            fields.append((struct.__name__, name, field.offset, field.size, kind is ctypes.c_float))
    for struct, name, offset, size, is_float in fields:
        member = f"((Twostroke{struct}*)0)->{name}"
        facts[f"offsetof(Twostroke{struct}, {name})"] = offset
        facts[f"sizeof({member})"] = size
        facts[f"_Generic({member}, float: 1, default: 0)"] = int(is_float)
    lines = [f'_Static_assert({fact} == {value}, "{fact}");' for fact, value in facts.items()]
    (tmp_path / "layout.c").write_text("\n".join(['#include "twostroke.h"', *lines]))
    subprocess.run(["gcc", "-std=c11", "-fsyntax-only", f"-I{KERNELS}", tmp_path / "layout.c"], check=True)


@pytest.mark.parametrize("skipped_pages", [0, 2**22])
def test_page_copies_move_only_the_leading_tokens(host, skipped_pages):
    check_copies(host, skipped_pages)


def test_no_copies_need_no_tables(host):
    host.launch(binding.Copy(None, None, None, 2, 0, 16))
    with pytest.raises(TwostrokeError, match="null"):
        host.launch(binding.Copy(None, None, None, 2, 1, 16))
