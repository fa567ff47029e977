"""Puts the stand-ins in place of a GPU."""

import math
import sys
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import onnxruntime as ort
import pytest
import tensorrt_rtx as trt
from cuda.bindings import driver as bindings

from tests.gpu import engine
from tests.gpu.driver import Driver
from tests.kernels.host import host_library
from twostroke import user_cache
from twostroke.plugins.binding import Kernels
from twostroke.runtime.backends.onnxruntime.session import CPU, CUDA
from twostroke.runtime.backends.tensorrt import library, shipping


class Machine:
    """The patches that last for good are those which only a loaded model reaches. `plugged_in` adds the rest."""

    def __init__(self, patch, cache):
        self.driver = driver = Driver()
        self.builds = engine.watch_builder(patch)
        self.cache = cache
        self.provider_of = lambda _op_type: CUDA

        class HostKernels(Kernels):
            def launch(self, call, stream):
                driver.submit(stream, partial(super().launch, type(call).from_buffer_copy(call), 0))

        built = cache / "kernels-host-cuda13.0-.so"  # a library's name gives its CUDA
        built.symlink_to(host_library())
        patch.setenv("TWOSTROKE_TENSORRT", "tensorrt_rtx")
        patch.setattr(library, "kernel_library", lambda *_: built)
        patch.setattr(shipping, "kernel_library", lambda *_: built)
        patch.setattr(library, "Kernels", HostKernels)
        patch.setattr(trt, "Runtime", partial(engine.Runtime, driver, self.builds))
        for name, function in driver.bindings().items():
            patch.setattr(bindings, name, function)

    @contextmanager
    def own_cache(self):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(user_cache, "cache_root", lambda: self.cache)
            yield patch

    @contextmanager
    def plugged_in(self):
        with self.own_cache() as patch:
            patch.setitem(sys.modules, "pycuda.driver", self.driver)
            patch.setattr(ort, "get_available_providers", lambda: [CUDA, CPU])
            patch.setattr(ort, "preload_dlls", lambda: None)
            patch.setattr(ort, "InferenceSession", partial(_session, self, ort.InferenceSession))
            yield self


def _session(machine, real, model, options, providers, **settings):
    """onnxruntime-gpu, played by the CPU provider's 16-bit kernels over the stand-in's memory."""
    session = real(model, options, [CPU], **settings)
    if providers == [CPU]:
        return session
    assert providers == [(CUDA, {"device_id": 0, "use_tf32": 0})]
    nodes = [node for part in session.get_provider_graph_assignment_info() for node in part.get_nodes()]
    parts = [SimpleNamespace(ep_name=machine.provider_of(n.op_type), get_nodes=lambda n=n: [n]) for n in nodes]
    session.get_providers, session.get_provider_graph_assignment_info = lambda: [CUDA, CPU], lambda: parts
    binding = session.io_binding()
    session.io_binding = lambda: binding

    def on_the_device(bind):
        def call(name, device, index, kind, shape, address):
            assert (device, index) == ("cuda", 0)
            machine.driver.view(address, 2 * math.prod(shape))
            bind(name, "cpu", 0, kind, shape, address)

        return call

    def copied(bind):
        return lambda name, value: bind(name, ort.OrtValue.ortvalue_from_numpy(value.numpy().copy()))

    binding.bind_input, binding.bind_output = on_the_device(binding.bind_input), on_the_device(binding.bind_output)
    binding.bind_ortvalue_input = copied(binding.bind_ortvalue_input)
    return session
