"""`python -m benchmarks.gpu`: what only a GPU can check. The cases are shared with the tests of the host build."""
