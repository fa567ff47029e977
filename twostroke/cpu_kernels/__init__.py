"""twostroke's own CPU kernels, as onnxruntime custom operators. docs/cpu.md describes them."""

DOMAIN = "twostroke.cpu"
PAGE_SIZE = 16  # tokens, as in src/kv_pages.h
OPERATIONS = ("input", "Add", "Sub", "Mul", "Div", "Relu", "Sigmoid", "Tanh", "Gelu", "Gelu tanh")  # as in formula.h


def page_words(head_size: int, bits: int) -> int:
    """The 32-bit words of one head in a page of the KV cache, by which the kernel tells the cache's format."""
    scales = PAGE_SIZE if bits == 16 else 0
    return PAGE_SIZE * head_size * bits // 32 + scales
