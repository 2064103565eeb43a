import json

import pytest
from typer.testing import CliRunner

from sv_backend.cli.main import app
from tests.serving.triton.harness import flags
from tests.toys import save_model


@pytest.fixture(scope="session")
def sv():
    def run(*words, **options):
        return CliRunner().invoke(app, [*words, *flags(**options)], catch_exceptions=False).stdout

    return run


@pytest.fixture(scope="session")
def prompts(tmp_path_factory):
    path = tmp_path_factory.mktemp("prompts") / "prompts.txt"
    path.write_text("".join(f"{number * 7919} x\n" for number in range(40)))
    return path


@pytest.fixture(scope="session")
def calibrated(sv, triple, prompts, tmp_path_factory):
    """One run with a useless companion, named first, and a good one."""
    folder = tmp_path_factory.mktemp("calibrated")
    useless = save_model(folder / "[bold]useless\x9b", noise=3.0, vocab_size=320)
    files = {"output": folder / "profile.json", "trace": folder / "trace.json"}
    small = {"dtype": "float32", "max_batch_size": 16, "max_tokens": 30}
    printed = sv(
        "calibrate", "--json", f"--companion={useless}", **triple, **files, **small, prompts=prompts
    )
    return {"report": json.loads(printed), "useless": useless, **files}
