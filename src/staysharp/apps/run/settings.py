"""What a run is asked to do."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from staysharp.apps.adapters import AdapterSettings
from staysharp.apps.run.address import Address
from staysharp.errors import OptionError

STANDARD = Path("-")
"""Stands for standard input or output."""


@dataclass(frozen=True, kw_only=True)
class Settings(AdapterSettings):
    """The options of `staysharp run`. A `batch_size` of 0 stands for the model's default."""

    inputs: list[Path]
    """Empty if there is an `address`."""
    address: Address | None
    stride: int
    roi: list[int] | None
    duration: float | None
    max_frames: int | None
    labels: Path | None
    output: Path
    format: str
    top_k: int
    threshold: float | None = None
    report: Path | None
    bit_depth: int | None
    state: Path | None
    save_every: float
    shuffle: bool
    compare_frozen: bool
    shadow: bool
    overwrite: bool

    def __post_init__(self) -> None:
        if self.output == STANDARD and not self.live and (self.state or self.shuffle):
            raise OptionError(
                "--state and --shuffle need an --output file, since printed rows cannot be changed."
            )
        if (self.duration or self.max_frames) and not self.address:
            raise OptionError("--duration and --max-frames need a camera's address as the input.")
        if self.report and self.report.suffix.lower() not in {".html", ".htm"}:
            raise OptionError(f"--report takes a name that ends in .html, not {self.report}.")

    @property
    def live(self) -> bool:
        """Whether the input arrives over time, and may never end."""
        return bool(self.address) or self.inputs == [STANDARD]

    @property
    def compares_all(self) -> bool:
        """Whether every row gets the frozen model's answer."""
        return self.compare_frozen or self.shadow

    @property
    def record(self) -> Path | None:
        return None if self.output == STANDARD else Path(f"{self.output}.run.json")

    def shaping(self) -> dict[str, Any]:
        """The settings that must stay the same for a run to resume, besides the model and the method."""
        *inputs, output = (
            str(path if path == STANDARD else path.resolve()) for path in (*self.inputs, self.output)
        )
        same = ("format", "top_k", "bit_depth", "batch_size", "seed", "shuffle", "compare_frozen")
        places = {
            "inputs": inputs or [str(self.address)],
            "output": output,
            "report": self.report and str(self.report.resolve()),
        }
        return places | {name: getattr(self, name) for name in (*same, "stride", "roi", "shadow")}
