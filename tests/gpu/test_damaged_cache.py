"""What the GPU backends keep in the per-user cache is made again when it is damaged."""

from unittest import mock

import pytest
import tensorrt_rtx as trt

import twostroke
from tests.damage import DAMAGES
from tests.kernels.host import host_library
from tests.kernels.test_compile import bare  # noqa: F401
from twostroke.plugins import compile as compiler
from twostroke.plugins.binding import Kernels
from twostroke.progress import Progress
from twostroke.runtime.backends.tensorrt import library
from twostroke.user_cache import read_entry


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_cuda_library_is_compiled_again(bare, damage):  # noqa: F811
    bare("home")
    file = compiler.kernel_library(90)
    file.write_bytes(DAMAGES[damage](file.read_bytes()))
    assert compiler.kernel_library(90).read_text() == "library\n"


def test_a_cuda_library_that_cannot_be_opened_is_compiled_again(request, monkeypatch):
    sound = host_library()
    install = request.getfixturevalue("bare")
    monkeypatch.setattr(library, "kernel_library", compiler.kernel_library)
    monkeypatch.setattr(library, "Kernels", Kernels)
    install("home")
    with pytest.raises(twostroke.TwostrokeError, match="cannot be loaded"):
        library.load_kernels(90, Progress(shown=False))
    install("home", f'while [ "$1" != -o ]; do shift; done; /bin/cp "{sound}" "$2"')
    assert library.load_kernels(90, Progress(shown=False)).kernels.sample_workspace(1, 100) > 0


def test_tensorrt_gets_no_damaged_timings_and_a_changed_index_is_not_believed(machine, exported, monkeypatch):
    create, given = trt.IBuilderConfig.create_timing_cache, mock.Mock()
    monkeypatch.setattr(trt.IBuilderConfig, "create_timing_cache", lambda *both: (given(both[1]), create(*both))[1])
    path, options = exported("llama", "tensorrt"), {"engines": "shared", "max_batch": 2, "max_length": 23}
    with machine.own_cache():
        index = twostroke.build(path, **options) / "engines.json"
        sound = index.read_text()
        index.write_text(sound.replace('"max_length": 23', '"max_length": 33'))
        timings = list(machine.cache.glob("timing-*"))
        for file in timings:
            file.write_bytes(b"damaged")
        given.reset_mock()
        twostroke.build(path, **options)
        given.assert_called_once_with(b"")
        assert '"max_length": 23' in index.read_text()
        assert any(read_entry(file.name) is not None for file in timings)
