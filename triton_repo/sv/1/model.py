from sv_backend.serving.triton.model import TritonPythonModel

__all__ = ["TritonPythonModel"]
