"""The TensorRT backend and its engine builder."""
