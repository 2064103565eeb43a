"""The Triton compiler needs no GPU."""

import os
import subprocess
import sys


def test_the_kernels_compile_for_sm_90():
    command = [sys.executable, "-m", "tests.runtimes.pytorch.compile_cuda_kernels"]
    environment = {**os.environ, "TRITON_INTERPRET": "0"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    assert len(result.stdout.splitlines()) == 8
