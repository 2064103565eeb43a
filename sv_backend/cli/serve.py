"""`sv serve`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from sv_backend.cli.options import options
from sv_backend.errors import SetupError
from sv_backend.parallel.rank_info import RankInfo, under_torchrun
from sv_backend.serving.triton.launcher import Addresses
from sv_backend.serving.triton.settings import ModelSettings
from sv_backend.serving.triton.shutdown import DRAIN_SECONDS

Port = Annotated[int, typer.Option(min=1, max=65535)]


@options("settings", ModelSettings, "Engine")
def serve(
    *,
    model_repository: Annotated[
        Path | None, typer.Option(help="Serve this repository, in place of the engine options.")
    ] = None,
    model_name: Annotated[
        str, typer.Option(help="As tensorrt_llm_bls, the model also takes that one's defaults.")
    ] = "sv",
    host: Annotated[
        str, typer.Option(help="Address to listen on. Triton has no authentication.")
    ] = "127.0.0.1",
    http_port: Port = 8000,
    grpc_port: Port = 8001,
    metrics_port: Port = 8002,
    drain_seconds: Annotated[
        int, typer.Option(min=0, max=86_400, help="Time that a shutdown gives open requests.")
    ] = DRAIN_SECONDS,
    settings: dict[str, Any],
) -> None:
    """Run Triton Inference Server until Ctrl-C or SIGTERM, and restart it if it fails."""
    if model_repository and model_name != "sv":
        raise SetupError("In a --model-repository, a model is named by its folder; rename that.")
    if model_repository and settings:
        raise SetupError(
            f"{next(iter(settings))} cannot be combined with --model-repository; "
            "set it under `parameters` in the repository's config.pbtxt."
        )
    addresses = Addresses(host, http_port, grpc_port, metrics_port)
    source = model_repository or ModelSettings(**settings)

    if under_torchrun():  # only rank 0 runs a Triton
        from sv_backend.parallel.worker_loop import run_worker_unless_rank_0

        launched = RankInfo.from_environment().world_size
        size = launched if isinstance(source, Path) else source.tensor_parallel
        run_worker_unless_rank_0(RankInfo.for_world_size(size))

    from sv_backend.serving.triton.supervisor import serve_forever

    serve_forever(source, addresses, model_name, drain_seconds)
