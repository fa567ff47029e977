"""A bundle and engines for a Llama, made without the exporter, which needs newer packages than a machine may have."""

from pathlib import Path
from typing import NoReturn

from transformers import LlamaForCausalLM

from benchmarks.gpu.machine import Machine
from benchmarks.gpu.stand_in import engine
from benchmarks.gpu.stand_in.llama import Llama
from twostroke.bundle import names
from twostroke.bundle.integrity import seal
from twostroke.bundle.manifest import (
    FORMAT,
    FORMAT_VERSION,
    AttentionLayer,
    Bundle,
    DecoderManifest,
    DType,
    StateTensor,
    write_json,
)
from twostroke.bundle.targets import TENSORRT
from twostroke.runtime.backends.tensorrt.library import load_tensorrt
from twostroke.runtime.backends.tensorrt.store import Engines, choose_spec
from twostroke.runtime.batch import Limits
from twostroke.runtime.model import Model
from twostroke.runtime.placement import Placement


class Deployment:
    def __init__(self, machine: Machine, model: LlamaForCausalLM, dtype: DType, limits: Limits, folder: Path) -> None:
        self._limits = limits
        manifest = _manifest(model, dtype)
        for name in (*manifest.graphs, names.WEIGHTS):
            (folder / name).touch()
        write_json(folder / names.GENERATION_CONFIG, {})
        seal(folder, manifest)
        bundle = Bundle.open(folder)

        engine.install()
        load_tensorrt().use_kernels(machine.gpu.sm)
        spec = choose_spec(bundle, machine.gpu, limits, "split")
        outputs = [names.LOGITS, *(tensor.output for tensor in manifest.state)]
        for file, (_, (is_decode,)) in spec.engines.items():
            absent = [names.WINDOW_PAGE_TABLE, names.READ_SLOTS, names.WRITE_SLOTS]
            if is_decode:
                absent += [names.QUERY_OFFSETS, names.LOGIT_INDICES]
            profile = spec.profile(manifest, is_decode)
            profile = [{name: shape for name, shape in each.items() if name not in absent} for each in profile]
            graph = Llama(machine, model, manifest, engine.REGISTRY, profile[2])
            (folder / file).write_text(file)
            engine.BUILT[file.encode()] = engine.Engine(machine, graph, profile, outputs)
        self.decode_engine = engine.BUILT[b"decode.engine"]
        self._placement = Placement(bundle, machine.gpu, Engines(folder, spec, "stand-in"))

    def open(self) -> Model:
        """On a new backend. `load` would want the reference outputs that export saves."""
        placement = self._placement
        self.backend = placement.open(self._limits)
        return Model(placement.bundle, self.backend, self._limits, _no_draft, placement.gpu)


def _no_draft(path: str) -> NoReturn:
    raise NotImplementedError(path)


def _manifest(model: LlamaForCausalLM, dtype: DType) -> DecoderManifest:
    config = model.config
    count = config.num_hidden_layers
    entry = (config.num_key_value_heads, config.head_dim)
    return DecoderManifest(
        format=FORMAT,
        format_version=FORMAT_VERSION,
        model_type=config.model_type,
        target=TENSORRT.name,
        dtype=dtype,
        versions={},
        vocab_size=config.vocab_size,
        max_length=config.max_position_embeddings,
        layers=(AttentionLayer(config.num_attention_heads, *entry, scale=config.head_dim**-0.5),) * count,
        state=tuple(
            StateTensor(f"past_{part}.{layer}", f"present_{part}.{layer}", layer, "paged", dtype, entry)
            for layer in range(count)
            for part in ("key", "value")
        ),
        page_size=TENSORRT.page_size,
        chat_templates={},
        special_tokens={},
    )
