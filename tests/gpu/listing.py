"""Reads the matrix products out of real engines, from the builder's list of their layers."""

import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest
import tensorrt_rtx as trt

import twostroke
from twostroke import user_cache
from twostroke.runtime.backends.tensorrt import library

_LAYER = re.compile(r"^Name: (\S+), LayerType: (\w+), Inputs: (.*), Constants: (.*), Outputs: ", re.MULTILINE)
_FP32 = b"2"  # where the graph does not ask, it is 0


@dataclass(frozen=True)
class Product:
    name: str
    inputs: set  # TensorRT's names for their dtypes
    constants: set  # likewise, of those that are matrices
    sums_in_fp32: bool


def built_products(machine, bundle):
    """Builds the bundle's engines afresh, and gives each one's products. `machine` stands in for the kernels."""
    log = []
    engines = []
    build = trt.Builder.build_serialized_network

    def build_in_detail(builder, network, config):
        config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
        log.clear()
        engine = build(builder, network, config)
        engines.append(_products("\n".join(log), bytes(engine)))
        return engine

    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory(dir=machine.cache) as cache:
        patch.setattr(user_cache, "cache_root", lambda: Path(cache))
        patch.setattr(type(library.load_tensorrt().logger), "log", lambda *call: log.append(call[-1]))
        patch.setattr(trt.Builder, "build_serialized_network", build_in_detail)
        twostroke.build(bundle)
    return engines


def _products(listing, engine):
    layers = [each for each in _LAYER.findall(listing) if each[1] == "gemm" or "Fc" in each[0]]
    sums = re.findall(rb"accumulation_type=(\d+)", engine)  # the listing leaves these out
    return [
        Product(name, _matrix_dtypes(inputs), _matrix_dtypes(constants), kind == _FP32)
        for (name, _, inputs, constants), kind in zip(layers, sums, strict=True)
    ]


def _matrix_dtypes(tensors):
    return set(re.findall(r"Dimensions: \[[-\d]+,[-\d,]+\].*?Datatype: (\w+)", tensors))
