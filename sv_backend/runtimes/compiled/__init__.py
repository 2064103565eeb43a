"""Runtimes over compiled engines: TensorRT, TensorRT-LLM, and their graph on onnxruntime."""
