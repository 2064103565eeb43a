"""As a Triton model's `model.py`, puts the server's engine on the simulated GPU."""

import sys

from tests.simulated_gpu.gpu import SimulatedGpu

GPU = SimulatedGpu(memory=2**34).install()

from sv_backend.serving.triton import model  # noqa: E402


class TritonPythonModel(model.TritonPythonModel):
    def initialize(self, args):
        super().initialize(args)
        self.compiled = +GPU.compilers.compiled

    def finalize(self):
        super().finalize()
        late = dict(GPU.compilers.compiled - self.compiled)
        print(f"Hazards: {dict(GPU.hazards)}. Compiled late: {late}.", file=sys.stderr, flush=True)
