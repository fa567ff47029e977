"""A host with the stand-in GPU of tests/cpp/stand_in, and engines for it."""

import json
import re
from contextlib import contextmanager

import onnx
import pytest

from tests.cpp.programs import flags
from tests.kernels.host import host_library
from twostroke.runtime.backends.tensorrt import builder, library, shipping
from twostroke.runtime.backends.tensorrt.spec import EngineSpec
from twostroke.runtime.batch import Limits

STEP_TOKENS = 16  # so that a tiny model's prompts take several steps, and outgrow its window's pages


def _serialize(_library, graph, profiles, *_):
    """In the builder's place."""
    model = onnx.load(graph)
    del model.functions[:]
    for index, (least, _, most) in enumerate(profiles):
        for which, shapes in ("least", least), ("most", most):
            for name, shape in shapes.items():
                model.metadata_props.add(key=f"{index} {name} {which}", value=" ".join(map(str, shape)))
    return model.SerializeToString()


class GpuHost:
    def __init__(self, build, cache_folder):
        self._build = build
        self._libraries = build.folder / "tests/stand_in"
        self._cache = cache_folder
        self.counts = {}  # the stand-in's, of the last run

    @contextmanager
    def building(self):
        """Makes `twostroke.build` give what the stand-in takes for engines, with the kernels for its stream."""
        (tensorrt,) = self._libraries.glob("libnvinfer.so.*")
        kernels = self._cache / "kernels-cuda13.0-.so"  # a library's name gives its CUDA
        kernels.write_bytes((self._libraries / "libstand_in_kernels.so").read_bytes())
        limits = property(lambda spec: Limits(spec.max_batch, spec.max_length, step_tokens=STEP_TOKENS))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(library.load_tensorrt(), "version", f"tensorrt {tensorrt.suffix[1:]}.99.2.3")
            patch.setattr(builder, "build_engine", _serialize)
            patch.setattr(shipping, "kernel_library", lambda *_: kernels)
            patch.setattr(EngineSpec, "limits", limits)
            yield

    def environment(self, **settings):
        """`settings` are those of stand_in.h, as in fault="no GPU"."""
        settings |= {"kernels": host_library(), "counts": self._cache / "counts"}
        variables = {f"STAND_IN_{name.upper()}": str(value) for name, value in settings.items()}
        return variables | {"LD_LIBRARY_PATH": str(self._libraries), "TWOSTROKE_CACHE": str(self._cache)}

    def run(self, bundle, engines, prompts, options, **settings):
        prompts = [" ".join(map(str, prompt)) for prompt in prompts]
        arguments = [bundle, "--engines", engines, "--json", "--token-ids", *flags(**options), *prompts]
        run = self._build.run(*arguments, **self.environment(**settings))
        counts = re.findall(r"(.*): (\d+)", (self._cache / "counts").read_text())
        self.counts = {event: int(number) for event, number in counts}
        return run

    def generate(self, bundle, engines, prompts, options, **settings):
        run = self.run(bundle, engines, prompts, options, **settings)
        assert run.returncode == 0, run.stderr
        return [row["token_ids"] for row in json.loads(run.stdout)]

    def error(self, bundle, engines, *arguments, **settings):
        arguments = [bundle, "--engines", engines, "--json", "--token-ids", "5 6", *arguments]
        return self._build.error(*arguments, **self.environment(**settings))
