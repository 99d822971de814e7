"""When to re-initialize, and what to go back to."""

from staysharp.parts.policies.abr import ABR
from staysharp.parts.policies.asr import ASR
from staysharp.parts.policies.base import Policy
from staysharp.parts.policies.dss import DSS
from staysharp.parts.policies.recovery import Recovery
from staysharp.parts.policies.schedules import At, Never, Periodic, Random

__all__ = ["ABR", "ASR", "DSS", "At", "Never", "Periodic", "Policy", "Random", "Recovery"]
