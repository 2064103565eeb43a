"""The CUDA path. It also runs on a CPU, slowly, under the Triton interpreter, for the tests."""
