"""What a worker keeps of one stream."""

import asyncio
import time
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from staysharp.core.fleet import Answer, Member
from staysharp.domains import LEAST_BLOCK


class Answered(NamedTuple):
    pixels: Tensor
    answer: Answer
    time: float


@dataclass(eq=False)
class Stream:
    """Only the event loop changes it."""

    name: str
    member: Member
    state_error: str | None = None
    """Why its state is not on disk."""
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
