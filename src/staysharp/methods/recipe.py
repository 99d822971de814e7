"""A method as a choice of parts, and the register of methods."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from staysharp.errors import ModelError
from staysharp.model.network import Network
from staysharp.model.precision import is_quantized
from staysharp.parts.base import Part
from staysharp.parts.objectives import Entropy, Objective
from staysharp.parts.policies import Never, Policy
from staysharp.parts.readouts import Readout
from staysharp.parts.selection import Selection
from staysharp.parts.statistics import BatchStatistics, Statistics
from staysharp.parts.updates import Update, trial
from staysharp.tasks import Detection, Task


@dataclass(eq=False, kw_only=True)
class Recipe(Part):
    """The parts of a method. Without objectives nothing is trained.

    Args:
        trains: Which weights learn: "norms", "lower norms", "norms and first filters" or "everything". With
            "corrections", the readout does its own learning.
    """

    statistics: Statistics = field(default_factory=BatchStatistics)
    readout: Readout = field(default_factory=Readout)
    selection: Selection = field(default_factory=Selection)
    objectives: Sequence[Objective] = ()
    penalties: Sequence[Part] = ()
    update: Update = field(default_factory=Update)
    trains: str = "norms"
    reset: Policy = field(default_factory=Never)

    def __post_init__(self) -> None:
        if not self.objectives and self.trains != "corrections":
            self.trains = "nothing"

    @property
    def adapts(self) -> bool:
        """Whether anything but the output differs from the frozen model."""
        return bool(self.objectives) or not self.statistics.stored or self.readout.learns

    @property
    def compiles(self) -> bool:
        """Whether a compiled graph can make its predictions."""
        return (
            self.trains in ("nothing", "corrections")
            and self.statistics.stored
            and not self.readout.edits_layers
        )

    def serves(self, task: Task | type[Task]) -> bool:
        """Beyond one class an image: `auto`, batch statistics, and entropy where there are logits to sharpen."""
        if task.whole_images or (self.trains == "corrections" and not self.reset.needs_classes):
            return True
        kinds = {
            type(part)
            for part in (self.statistics, self.readout, self.selection, self.update, *self.penalties)
        }
        losses = {type(objective) for objective in self.objectives}
        plain = (
            kinds <= {Statistics, BatchStatistics, Readout, Selection, Update}
            and not self.reset.needs_classes
        )
        return plain and losses <= (set() if task.name == Detection.name else {Entropy})

    def start(self, network: Network) -> None:
        name = type(network.model).__name__
        if self.adapts and is_quantized(network.model):
            raise ModelError(
                f"{name} is quantized, and its integer layers cannot be adapted. Pass the floating-point model "
                "that it was made from; or try 'lame', which only adjusts outputs."
            )
        if self.objectives and not network.weights.sizes:
            raise ModelError(
                f"This method trains the scales and shifts of normalization layers, but {name} has none. If "
                "they were fused on export, load the unfused model; or try 'lame', which only adjusts outputs."
            )
        if not self.statistics.stored and not self.objectives and not network.norms.layers:
            raise ModelError(
                f"This method only replaces BatchNorm statistics, but {name} has no BatchNorm layer. If its "
                "normalization layers were fused on export, load the unfused model; otherwise try 'eta'."
            )
        if self.trains != "nothing":
            trial(self.update.small)  # now, or its imports would stall a batch


Method = Callable[..., Recipe]
METHODS: dict[str, Method] = {}


def register[M: Method](method: M) -> M:
    """Make a recipe function available under its own name."""
    METHODS[method.__name__] = method
    return method
