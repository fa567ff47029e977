"""CUDA kernels behind a C interface, and the TensorRT plugin around them."""
