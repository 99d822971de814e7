"""What a worker keeps of one stream."""

import asyncio
import time
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from staysharp.core.fleet import Member
from staysharp.domains import LEAST_BLOCK
from staysharp.model.network import Pass


class Answered(NamedTuple):
    pixels: Tensor
    kept: Pass | None
    time: float


@dataclass(eq=False)
class Stream:
    """Only the event loop changes it, but for what a save notes of its file."""

    name: str
    member: Member
    state_error: str | None = None
    """Why its state is not on disk."""
    stamp: tuple[int, int] | None = None
    """Of its file, when that was last read or written."""
    saves: bool = True
    """False if its file holds something that must be left alone."""
    unsaved: bool = False
    used: float = field(default_factory=time.monotonic)
    frames: int = 0
    observed: int = 0
    waiting: deque[Answered] = field(default_factory=lambda: deque(maxlen=LEAST_BLOCK))
    """For the learner."""
    recent: dict[str, Tensor] = field(default_factory=dict)
    """Pixels by id, for labels."""
    labelling: asyncio.Lock = field(default_factory=asyncio.Lock)
