"""The `staysharp` command. Its modules import PyTorch only when they run, so that help is quick."""

import os
import sys
import warnings

import typer

from staysharp.cli import audit, bench, calibrate, corrupt, demo, export, report, run, serve
from staysharp.errors import StaysharpError

app = typer.Typer(
    help="Keep an image classifier accurate while its input drifts, without labels or retraining.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for module in (demo, calibrate, run, export, audit, serve, corrupt, bench, report):
    app.command(module.__name__.rpartition(".")[2])(module.command)


def main() -> None:
    """Run a command. What the user can mend is one line on stderr and exit status 1."""
    warnings.filterwarnings("ignore", module=r"PIL\.")  # an image is either read or reported by name
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        app(prog_name="staysharp")
    except (StaysharpError, OSError) as error:
        message = str(error)
        if isinstance(error, OSError) and error.strerror:
            message = f"{error.filename}: {error.strerror}" if error.filename else error.strerror
        typer.echo(f"Error: {' '.join(message.split())}", err=True)
        sys.exit(1)
