"""twostroke's own CPU kernels, as onnxruntime custom operators. docs/cpu.md describes them."""
