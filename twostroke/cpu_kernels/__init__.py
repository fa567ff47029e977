"""twostroke's own CPU kernels, as onnxruntime custom operators. docs/cpu.md describes them."""

DOMAIN = "twostroke.cpu"
PAGE_SIZE = 16  # tokens, as in src/softmax.h
OPERATIONS = ("input", "Add", "Sub", "Mul", "Div", "Relu", "Sigmoid", "Tanh", "Gelu", "Gelu tanh")  # as in formula.h
