from sv_backend.serving.triton.unary import TritonPythonModel

__all__ = ["TritonPythonModel"]
