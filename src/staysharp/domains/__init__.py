"""The default recipe's arithmetic: which domain an image is from, how to align it, and whether that helps.

All of it runs on NumPy alone. Where a function takes `Values`, it uses only what arrays and tensors have in common,
and `xp` is their library.
"""

from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]
Values = Any
"""A NumPy array or a tensor."""

BLOCK = 64
"""Images per decision. Fewer make the statistics of late layers too noisy."""
LEAST_BLOCK = 16
"""The fewest that can show a shift, and serve its first review."""
