"""A Llama's graph: attention by the plugin, and the other nodes by torch.

torch knows nothing of the backend's CUDA graphs, and might give a temporary's memory to something else while a graph
still uses it. So nothing here allocates: as in an engine, every intermediate lies in the context's scratch memory.
"""

import math
from collections.abc import Mapping
from types import SimpleNamespace

import torch
from transformers import LlamaForCausalLM

from benchmarks.gpu.machine import Machine
from benchmarks.gpu.stand_in.plugin_api import DTYPES, Bound, PluginLayer, PluginTensorDesc, Registry
from twostroke.bundle import names
from twostroke.bundle.manifest import DecoderManifest
from twostroke.runtime.backends.tensorrt.spec import Shape

ALIGNMENT = 256
_TABLES = (names.CACHED_LENGTHS, names.PAGE_TABLE)


class Llama:
    def __init__(
        self,
        machine: Machine,
        model: LlamaForCausalLM,
        manifest: DecoderManifest,
        registry: Registry,
        largest: Mapping[str, Shape],
    ) -> None:
        """`largest` is each input's shape at the top of the engine's profile."""
        self._machine = machine
        self._model = model
        self._state = manifest.state
        self._type = DTYPES[str(model.dtype).removeprefix("torch.")]
        attributes = {"scale": manifest.layers[0].scale, "window": 0, "softcap": 0.0, "causal": 1, "cached": 1}
        self._plugins = [PluginLayer.create(registry, "TwostrokeAttention", attributes) for _ in manifest.layers]
        positions = torch.arange(manifest.max_length, device=model.device)
        (self._cosines,), (self._sines,) = model.model.rotary_emb(model.lm_head.weight, positions[None])
        self._counting = positions[: largest[names.CACHED_LENGTHS][0] + 1].int()
        self._counting.cpu()  # waits for torch's stream, which the backend's will not do

        layout = self._layout(largest)
        described = [PluginTensorDesc(layout[name][0], self._type) for name in ("query", "key", "value")]
        offsets = PluginTensorDesc(tuple(self._counting.shape), DTYPES["int32"])
        caches = [PluginTensorDesc(largest[tensor.input], self._type) for tensor in self._state[:2]]
        tables = [PluginTensorDesc(largest[name], DTYPES["int32"]) for name in _TABLES]
        inputs = [*described, offsets, *caches, *tables]
        self.scratch_bytes = self._plugins[0].workspace_bytes(inputs, [described[0], *caches])  # which comes first
        self._starts = {}
        for name, (shape, dtype) in layout.items():
            self._starts[name] = -(-self.scratch_bytes // ALIGNMENT) * ALIGNMENT
            self.scratch_bytes = self._starts[name] + math.prod(shape) * dtype.itemsize

    @torch.no_grad()
    def enqueue(self, shapes: Mapping[str, Shape], addresses: Mapping[str, int], scratch: int, stream: int) -> None:
        """torch's current stream must be `stream`. The decode graph has no query offsets and no logit indices."""
        body = self._model.model
        memory = self._machine.bytes_at(scratch, self.scratch_bytes)
        at = SimpleNamespace()
        for name, (shape, dtype) in self._layout(shapes).items():
            setattr(at, name, memory[self._starts[name] :][: math.prod(shape) * dtype.itemsize].view(dtype).view(shape))

        def integers(name: str, otherwise: int = 0) -> torch.Tensor:
            if name not in shapes:
                return self._counting[:otherwise]
            return self._machine.bytes_at(addresses[name], 4 * shapes[name][0]).view(torch.int32)

        offsets = integers(names.QUERY_OFFSETS, otherwise=len(at.hidden) + 1)
        tables = [Bound(addresses[name], PluginTensorDesc(shapes[name], DTYPES["int32"])) for name in _TABLES]
        torch.index_select(body.embed_tokens.weight, 0, integers(names.INPUT_IDS), out=at.hidden)
        torch.index_select(self._cosines, 0, integers(names.POSITION_IDS), out=at.cosines)
        torch.index_select(self._sines, 0, integers(names.POSITION_IDS), out=at.sines)

        for index, layer in enumerate(body.layers):
            _normalize(at, layer.input_layernorm)
            _project_and_rotate(at, layer.self_attn.q_proj, at.query)
            _project_and_rotate(at, layer.self_attn.k_proj, at.key)
            _project(at.normed, layer.self_attn.v_proj, at.value.flatten(1))
            cache = [tensor for tensor in self._state if tensor.layer == index]
            past = [Bound(addresses[each.input], PluginTensorDesc(shapes[each.input], self._type)) for each in cache]
            present = [Bound(addresses[each.output], bound.desc) for each, bound in zip(cache, past, strict=True)]
            inputs = [*map(_bound, (at.query, at.key, at.value, offsets)), *past, *tables]
            self._plugins[index].enqueue(inputs, [_bound(at.attended), *present], scratch, stream)
            at.hidden.add_(_project(at.attended.flatten(1), layer.self_attn.o_proj, at.normed))

            _normalize(at, layer.post_attention_layernorm)
            torch.nn.functional.silu(_project(at.normed, layer.mlp.gate_proj, at.gate), inplace=True)
            at.gate.mul_(_project(at.normed, layer.mlp.up_proj, at.up))
            at.hidden.add_(_project(at.gate, layer.mlp.down_proj, at.normed))

        _normalize(at, body.norm)
        torch.index_select(at.normed, 0, integers(names.LOGIT_INDICES, otherwise=len(at.hidden)), out=at.wanted)
        _project(at.wanted, self._model.lm_head, at.logits)
        logits = self._machine.bytes_at(addresses[names.LOGITS], 4 * at.logits.numel())
        logits.view(torch.float32).copy_(at.logits.flatten())

    def _layout(self, shapes: Mapping[str, Shape]) -> dict[str, tuple[Shape, torch.dtype]]:
        """The intermediates."""
        config = self._model.config
        (tokens,) = shapes[names.INPUT_IDS]
        (rows,) = shapes.get(names.LOGIT_INDICES, (tokens,))
        narrow = {
            **dict.fromkeys(("hidden", "normed"), (tokens, config.hidden_size)),
            **dict.fromkeys(("cosines", "sines"), (tokens, config.head_dim)),
            **dict.fromkeys(("unrotated", "query", "attended"), (tokens, config.num_attention_heads, config.head_dim)),
            **dict.fromkeys(("key", "value"), (tokens, config.num_key_value_heads, config.head_dim)),
            **dict.fromkeys(("gate", "up"), (tokens, config.intermediate_size)),
            "wanted": (rows, config.hidden_size),
            "logits": (rows, config.vocab_size),
        }
        wide = {"wide": (tokens, config.hidden_size), "squares": (tokens, config.hidden_size), "mean": (tokens, 1)}
        layout = {name: (shape, self._model.dtype) for name, shape in narrow.items()}
        return layout | {name: (shape, torch.float32) for name, shape in wide.items()}


def _bound(tensor: torch.Tensor) -> Bound:
    kind = DTYPES[str(tensor.dtype).removeprefix("torch.")]
    return Bound(tensor.data_ptr(), PluginTensorDesc(tuple(tensor.shape), kind))


def _project(rows: torch.Tensor, linear: torch.nn.Linear, out: torch.Tensor) -> torch.Tensor:
    return torch.mm(rows, linear.weight.T, out=out)


def _normalize(at: SimpleNamespace, norm: torch.nn.Module) -> None:
    """From `hidden` to `normed`."""
    at.wide.copy_(at.hidden)
    torch.mul(at.wide, at.wide, out=at.squares)
    torch.mean(at.squares, -1, keepdim=True, out=at.mean)
    at.wide.mul_(at.mean.add_(norm.variance_epsilon).rsqrt_())
    at.normed.copy_(at.wide).mul_(norm.weight)


def _project_and_rotate(at: SimpleNamespace, linear: torch.nn.Linear, out: torch.Tensor) -> None:
    heads = at.unrotated.flatten()[: out.numel()].view(out.shape)
    _project(at.normed, linear, heads.flatten(1))
    torch.mul(heads, at.cosines[:, None], out=out)
    half = out.shape[2] // 2
    sines = at.sines[:, None, :half]
    out[..., :half].addcmul_(heads[..., half:], sines, value=-1)
    out[..., half:].addcmul_(heads[..., :half], sines)
