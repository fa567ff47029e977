"""twostroke's own CPU kernels, as onnxruntime custom operators. docs/cpu.md describes them."""

NEVER_PADS = "twostroke.never_pads"  # in the metadata of a graph whose attention is all ours
