"""`sv build`."""

import json
import logging
import os
import resource
import shlex
import signal
from os.path import expanduser
from pathlib import Path
from typing import Annotated, Any

import typer

from sv_backend.build.recipe import Recipe, read_recipe
from sv_backend.cli.options import Json, options
from sv_backend.config import Settings
from sv_backend.errors import SetupError
from sv_backend.formats.manifest import Manifest
from sv_backend.serving.triton.repository import quote, write_repository

log = logging.getLogger(__name__)


@options("overrides", Recipe, "Recipe")
def build(
    recipe_file: Annotated[
        Path | None, typer.Argument(metavar="RECIPE", help="A TOML file; options override it.")
    ] = None,
    *,
    output: Annotated[
        Path | None, typer.Option(help="Folder for the engines. Default: RECIPE, less .toml.")
    ] = None,
    model_repository: Annotated[
        Path | None, typer.Option(help="Also write a Triton model repository that serves them.")
    ] = None,
    as_json: Json = False,
    overrides: dict[str, Any],
) -> None:
    """Compile the models into engines. Those that have not changed are kept."""
    recipe = Recipe(**(read_recipe(recipe_file) if recipe_file else {}) | overrides)
    if output is None:
        if recipe_file is None:
            raise SetupError("No folder was given for the engines; use --output FOLDER.")
        output = recipe_file.with_suffix("")
    output = Path(expanduser(output))
    keep = model_repository and _serves(model_repository, output)

    from sv_backend.build.run import build_engines

    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)  # tidy up, as on Ctrl-C
    try:
        result = build_engines(recipe, output)
    finally:
        signal.signal(signal.SIGTERM, previous)
    if model_repository and not keep:
        try:
            write_repository(model_repository, Settings(engines=str(output.resolve())))
        except OSError as error:
            raise SetupError(
                f"The engines are built, but {model_repository} cannot be written "
                f"({error.strerror}); choose another --model-repository."
            ) from None

    report = _report(result.manifest, result.seconds)
    if as_json:
        print(json.dumps({"engines": str(output), **report}, indent=2))
    else:
        _print(report, result.manifest)
    log.info("Next: sv check --engines %s", shlex.quote(str(output)))


def _serves(repository: Path, engines: Path) -> bool:
    """Whether it has a model for these engines already. Its user may have edited that."""
    config = repository / "sv" / "config.pbtxt"
    if not os.access(config, os.R_OK):
        return False
    if quote(engines.resolve()).encode() not in config.read_bytes():
        raise SetupError(
            f"{config} serves other models; remove it, or choose another --model-repository."
        )
    log.info("Keeping %s, which names these engines", config)
    return True


def _report(manifest: Manifest, seconds: dict[str, float]) -> dict[str, Any]:
    models = {
        role: {
            "name": model.name,
            "dtype": model.quantization or model.dtype,
            "seconds": seconds.get(role),
            "bytes": sum(file.size for file in model.files.values()),
            "cache_bytes_per_request": model.block_bytes * -(-model.max_len // model.block_size),
        }
        for role, model in manifest.models.items()
    }
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return {"runtime": manifest.runtime, "models": models, "peak_memory_bytes": peak}


def _print(report: dict[str, Any], manifest: Manifest) -> None:
    from rich.console import Console
    from rich.table import Table

    table = Table("model", "dtype", "built in", "size", "cache per request", box=None)
    for role, row in report["models"].items():
        took = "unchanged" if row["seconds"] is None else f"{row['seconds']:.0f} s"
        sizes = (f"{row[name] / 2**20:,.1f} MiB" for name in ("bytes", "cache_bytes_per_request"))
        table.add_row(role, row["dtype"], took, *sizes)
    Console().print(table)
    limits = manifest.limits
    cache = sum(row["cache_bytes_per_request"] for row in report["models"].values())
    print(
        f"{limits.max_batch_size} requests of {limits.max_model_len} tokens need "
        f"{limits.max_batch_size * cache / 2**30:.2f} GiB of cache; with less, fewer run at once.\n"
        f"The build's peak memory was {report['peak_memory_bytes'] / 2**30:.1f} GiB."
    )
