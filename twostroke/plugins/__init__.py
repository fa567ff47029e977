"""CUDA kernels behind a C interface, and the TensorRT plugins around them."""
