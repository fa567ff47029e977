"""twostroke's own CPU kernels, as onnxruntime custom operators. docs/cpu.md describes them."""

DOMAIN = "twostroke.cpu"
NEVER_PADS = "twostroke.never_pads"  # in the metadata of a graph whose attention is all ours
OPERATIONS = ("input", "Add", "Sub", "Mul", "Div", "Relu", "Sigmoid", "Tanh", "Gelu", "Gelu tanh")  # as in formula.h
