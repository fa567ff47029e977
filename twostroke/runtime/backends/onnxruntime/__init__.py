"""The onnxruntime backend, on the CPU and on CUDA."""
