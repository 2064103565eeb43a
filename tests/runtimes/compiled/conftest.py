import shutil
from pathlib import Path

import pytest

from tests.runtimes.compiled.building import build


@pytest.fixture(scope="session")
def engines(triple, tmp_path_factory):
    """The toy triple as onnxruntime engines. Tests that change it take `copy`."""
    return build(tmp_path_factory.mktemp("built") / "my engines", **triple)


@pytest.fixture
def copy(engines, tmp_path):
    return Path(shutil.copytree(engines, tmp_path / "moved"))
