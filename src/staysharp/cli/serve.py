"""`staysharp serve`."""

from pathlib import Path
from typing import Annotated

from typer import Option, echo

from staysharp.cli import options
from staysharp.errors import import_extra


def command(
    model: options.Model,
    weights: options.Weights = None,
    task: options.Task = None,
    state_dir: Annotated[
        Path | None, Option(metavar="DIR", help="Keeps each stream's state. Without it, nothing is saved.")
    ] = None,
    host: Annotated[
        str, Option(metavar="ADDRESS", help="Any but a loopback one needs a token.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 picks a free one.")] = 8000,
    token_file: Annotated[
        Path | None, Option(metavar="FILE", help="Holds a token to require. Default: $STAYSHARP_TOKEN.")
    ] = None,
    workers: Annotated[
        int | None, Option(metavar="N", min=1, help="Divide the streams among N Ray workers.")
    ] = None,
    address: Annotated[
        str | None,
        Option(metavar="HOST:PORT", help="Run the workers on this Ray cluster. Default: one a node."),
    ] = None,
    threads: Annotated[
        int | None, Option(metavar="N", min=1, help="For each worker. Default: its share, or 1 on a cluster.")
    ] = None,
    method: Annotated[str, Option(metavar="NAME", help="A method's name, or file.py:name.")] = "auto",
    reset: Annotated[
        str | None, Option(metavar="NAME", help="A reset policy, in place of the method's.")
    ] = None,
    option: options.Settings = None,
    reference: options.Reference = None,
    class_shares: options.ClassShares = None,
    source_data: options.SourceData = None,
    top_k: Annotated[int, Option(min=1, help="How many of the likeliest classes each answer gives.")] = 1,
    threshold: options.Threshold = None,
    batch_size: Annotated[int, Option(min=1, help="The most streams that share a pass.")] = 8,
    save_every: Annotated[float, Option(metavar="SECONDS", min=0.1, help="Time between saves.")] = 30,
    idle_after: Annotated[
        float, Option(metavar="SECONDS", min=0.1, help="Evict a stream to --state-dir after this silence.")
    ] = 600,
    max_upload: Annotated[
        float, Option(metavar="MB", min=0.001, max=1000, help="The largest image file.")
    ] = 8,
    max_pixels: Annotated[
        float, Option(metavar="MILLIONS", min=0.001, max=120, help="The largest picture.")
    ] = 25,
    max_streams: Annotated[int, Option(metavar="N", min=1, help="Streams in a worker's memory.")] = 256,
    max_queue: Annotated[int, Option(metavar="N", min=1, help="Open requests for a worker.")] = 256,
    recent: Annotated[
        int, Option(metavar="MB", min=0, help="A worker's memory for the frames that labels may refer to.")
    ] = 48,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    runtime: options.Runtime = "torch",
    seed: options.Seed = 0,
    size: options.Size = None,
    mean: options.Mean = None,
    std: options.Std = None,
    crop: options.Crop = None,
    class_names: options.ClassNames = None,
    bit_depth: options.BitDepth = None,
) -> None:
    """Answer many cameras over HTTP, adapting to each."""
    for module in ("fastapi", "prometheus_client", "uvicorn"):
        import_extra(module, "serve")
    from staysharp.apps.serve.access import find_token
    from staysharp.apps.serve.server import serve
    from staysharp.apps.serve.settings import MEGA, Settings

    token = find_token(token_file, host)
    settings = Settings(
        model=model,
        weights=weights,
        overrides=options.model_overrides(size, mean, std, crop, class_names, task),
        method=method,
        reset=reset,
        options=options.with_expectations(options.parse_settings(option), reference, class_shares),
        source_data=source_data,
        batch_size=batch_size,
        device=options.pick_device(device, runtime),
        precision=precision,
        runtime=runtime,
        seed=seed,
        state_dir=state_dir and state_dir.resolve(),
        save_every=save_every,
        idle_after=idle_after,
        top_k=top_k,
        threshold=threshold,
        bit_depth=bit_depth,
        max_upload=round(max_upload * MEGA),
        max_pixels=round(max_pixels * MEGA),
        max_streams=max_streams,
        max_queue=max_queue,
        recent_bytes=recent * MEGA,
    )

    def ready(url: str) -> None:
        echo(f"Serving on {url}")
        if state_dir is None:
            echo("Without --state-dir, what is learned is lost when the server stops.", err=True)

    serve(settings, (host, port), token, ready, workers=workers, address=address, cpus=threads)
