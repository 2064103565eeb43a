"""`pytest -p tests.simulated_gpu.plugin` runs on the simulated GPU, and a hazard fails its test."""

import pytest

from tests.simulated_gpu.gpu import SimulatedGpu

GPU = SimulatedGpu().install()


@pytest.fixture(autouse=True)
def simulated_gpu():
    yield GPU
    hazards = dict(GPU.hazards)  # those of a wider fixture's set-up too
    GPU.hazards.clear()
    assert not hazards


def pytest_report_header():
    return "device: a simulated GPU; no result below is from real hardware"
