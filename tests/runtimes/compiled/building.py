"""Builds, opens and edits toy engines."""

import json

import pytest
import torch
from typer.testing import CliRunner

from sv_backend import SetupError
from sv_backend.build.recipe import Recipe
from sv_backend.build.run import build_engines
from sv_backend.cli.main import app
from sv_backend.runtimes.compiled.folder import EngineFolder
from tests.runtimes.contract import BLOCKS

SMALL = {"runtime": "onnxruntime", "max_batch_size": 6, "max_model_len": 122, "draft_length": 5}


def build(output, **recipe):
    build_engines(Recipe(**SMALL | recipe), output)
    return output


def open_runtime(folder, role="target"):
    runtime = EngineFolder(folder).open(role, torch.device("cpu"))
    runtime.allocate(BLOCKS)
    return runtime


def sv(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def refusal(function, /, *arguments, **options):
    with pytest.raises(SetupError) as caught:
        function(*arguments, **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def edit_manifest(folder, change):
    manifest = json.loads((folder / "manifest.json").read_text())
    change(manifest)
    (folder / "manifest.json").write_text(json.dumps(manifest))
