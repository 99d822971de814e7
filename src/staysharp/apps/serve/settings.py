"""What a server is told, and how it says no."""

from dataclasses import dataclass
from pathlib import Path

from staysharp.apps.adapters import AdapterSettings
from staysharp.errors import StaysharpError

MEGA = 10**6


class RefusalError(StaysharpError):
    """A request that gets an HTTP `status` other than 200, and a `message`."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(status, message)
        self.status, self.message = status, message


@dataclass(frozen=True, kw_only=True)
class Settings(AdapterSettings):
    """Limits on streams, queue and memory hold for each worker."""

    state_dir: Path | None = None
    save_every: float = 30
    idle_after: float = 600
    top_k: int = 1
    threshold: float | None = None
    bit_depth: int | None = None
    max_upload: int = 8 * MEGA
    max_pixels: int = 25 * MEGA
    max_streams: int = 256
    max_queue: int = 256
    recent_bytes: int = 48 * MEGA
