"""What a bundle is made for, and everything that follows from that choice."""

from dataclasses import dataclass
from typing import Literal

TargetName = Literal["cpu", "cuda", "tensorrt"]
BackendName = Literal["onnxruntime", "tensorrt"]

# A node of a cuda graph with this metadata is one that onnxruntime is asked to run on the CPU.
PLACEMENT_KEY = "layer_ann"
ON_THE_HOST = "host"


@dataclass(frozen=True, kw_only=True)
class Target:
    name: TargetName
    backend: BackendName  # what runs its graphs at full speed
    on_gpu: bool  # if not, its graphs compute in fp32, whatever the dtype of their weights
    opset: int
    fused_operators: bool  # whether its graphs use onnxruntime's own operators for attention, experts and quantizing
    merges_in_encoders: bool  # whether export makes one product of Q, K and V there, as it does in every decoder
    may_sum_in_fp16: bool  # whether its fp16 products do, unless the graph asks for fp32
    rotates_in_attention: bool  # whether a decoder's attention node applies RoPE
    ragged: bool  # whether one run takes sequences with unequal numbers of new tokens
    fp32_attention: bool
    page_size: int | None  # tokens. None: the graphs take a dense cache.
    head_sizes: tuple[int, ...] | None  # those that its attention takes. None: any.


CPU = Target(
    name="cpu",
    backend="onnxruntime",
    on_gpu=False,
    opset=23,  # it has RMS norm and RoPE as single operators, which onnxruntime has kernels for
    fused_operators=True,
    merges_in_encoders=False,
    may_sum_in_fp16=False,
    rotates_in_attention=True,
    ragged=True,
    fp32_attention=True,
    page_size=None,
    head_sizes=None,
)
CUDA = Target(
    name="cuda",
    backend="onnxruntime",
    on_gpu=True,
    opset=23,
    fused_operators=True,
    merges_in_encoders=True,
    may_sum_in_fp16=False,
    rotates_in_attention=False,
    ragged=False,  # only the CPU's GroupQueryAttention is known to take unequal lengths
    fp32_attention=False,
    page_size=None,
    head_sizes=None,
)
TENSORRT = Target(
    name="tensorrt",
    backend="tensorrt",
    on_gpu=True,
    opset=22,  # TensorRT fuses the plain operators by itself
    fused_operators=False,
    merges_in_encoders=True,  # TensorRT merges plain products by itself, but not quantized ones
    may_sum_in_fp16=True,
    rotates_in_attention=False,
    ragged=True,
    fp32_attention=True,
    page_size=16,
    head_sizes=(32, 64, 80, 96, 128, 256),  # those that the plugin's kernels are compiled for
)
TARGETS: dict[TargetName, Target] = {target.name: target for target in (CPU, CUDA, TENSORRT)}
