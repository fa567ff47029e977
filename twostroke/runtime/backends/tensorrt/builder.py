"""From a bundle's graph to a serialized engine."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from twostroke.errors import TwostrokeError
from twostroke.plugins import python_shell
from twostroke.progress import Progress
from twostroke.runtime.backends.tensorrt.library import TensorRT, name_the_rtx_library
from twostroke.runtime.backends.tensorrt.spec import AttentionKind, Shape
from twostroke.user_cache import locked, read_entry, write_entry

Profile = Sequence[dict[str, Shape]]  # the least, the usual and the greatest shapes


def build_engine(
    library: TensorRT,
    graph: Path,
    profiles: Sequence[Profile],
    attention: AttentionKind,
    sm: int | None,
    timing_key: str,
    progress: Progress,
) -> memoryview:
    trt = library.api
    model = ir.load(graph)
    if attention == "native":  # from the node's definition in standard ops
        InlinePass(lambda function: function.name in python_shell.NATIVE)(model)
    plugin_layers = sum(node.domain == python_shell.NAMESPACE for node in model.graph)
    if library.is_rtx and plugin_layers:
        name_the_rtx_library()
    builder = library.create("Builder")
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, library.logger)
    if not parser.parse(ir.to_proto(model).SerializeToString(), str(graph)):  # the weights are found by that path
        reasons = "; ".join(parser.get_error(index).desc() for index in range(parser.num_errors))
        raise TwostrokeError(f"TensorRT cannot parse {graph}: {reasons}. Export the model for the cuda or cpu target.")
    # The parser expands the definition, without a word, if it does not find the plugin.
    found = sum(network.get_layer(index).type == trt.LayerType.PLUGIN_V3 for index in range(network.num_layers))
    if found != plugin_layers:
        raise TwostrokeError(f"TensorRT made {found} plugin layers of {graph}, which has {plugin_layers}.")

    config = builder.create_builder_config()
    config.clear_flag(trt.BuilderFlag.TF32)  # on by default, and it keeps 10 bits of an fp32 mantissa
    if library.is_rtx:  # or a layer may allocate as it runs, which a CUDA graph cannot capture
        config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)
    if library.is_rtx and sm is not None:  # tensorrt builds for the current GPU
        config.num_compute_capabilities = 1
        library.require(config.set_compute_capability(getattr(trt.ComputeCapability, f"SM{sm}"), 0), f"target sm_{sm}")
    config.progress_monitor = monitor = _monitor(trt, progress)
    for shapes in profiles:
        profile = builder.create_optimization_profile()
        for tensor in map(network.get_input, range(network.num_inputs)):
            profile.set_shape(tensor.name, *(each[tensor.name] for each in shapes))
        library.require(config.add_optimization_profile(profile) >= 0, "add a profile")

    with locked(f"timing-{timing_key}") as file:
        timings = config.create_timing_cache(read_entry(file.name) or b"")
        if not (timings and config.set_timing_cache(timings, ignore_mismatch=False)):  # another card's
            timings = config.create_timing_cache(b"")
            library.require(config.set_timing_cache(timings, ignore_mismatch=False), "start a timing cache")
        engine = builder.build_serialized_network(network, config)
        if monitor.interrupted:
            raise KeyboardInterrupt
        library.require(engine, f"build an engine from {graph}")
        write_entry(file.name, bytes(timings.serialize()))
    return memoryview(engine)


def _monitor(trt: Any, progress: Progress) -> Any:
    class Monitor(trt.IProgressMonitor):  # type: ignore[misc]
        interrupted = False
        steps: dict[str, int] = {}  # noqa: RUF012 (the class has one instance)

        def phase_start(self, name: str, parent: str | None, steps: int) -> None:
            self.steps[name] = steps

        def phase_finish(self, name: str) -> None:
            self.steps.pop(name, None)

        def step_complete(self, name: str, step: int) -> bool:
            try:
                if progress.silence > 10:
                    progress(f"{name}: {step + 1} of {self.steps.get(name)}")
            except KeyboardInterrupt:  # it cannot pass through TensorRT
                self.interrupted = True
            return not self.interrupted

    return Monitor()
