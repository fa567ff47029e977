"""Stands in for the `tensorrt` module, so that the real backend and plugin can run on a GPU that has no TensorRT."""
