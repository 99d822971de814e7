"""The built-in architectures, each with the preprocessing and classes of its published checkpoint."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import nn

from staysharp.zoo.architectures import ResNet, ResNeXt29, WideResNet28
from staysharp.zoo.classifier import Classifier
from staysharp.zoo.preprocessing import Preprocessing

CIFAR10 = "airplane automobile bird cat deer dog frog horse ship truck"
CIFAR100 = """
    apple aquarium_fish baby bear beaver bed bee beetle bicycle bottle bowl boy bridge bus butterfly camel
    can castle caterpillar cattle chair chimpanzee clock cloud cockroach couch crab crocodile cup dinosaur
    dolphin elephant flatfish forest fox girl hamster house kangaroo keyboard lamp lawn_mower leopard lion
    lizard lobster man maple_tree motorcycle mountain mouse mushroom oak_tree orange orchid otter palm_tree
    pear pickup_truck pine_tree plain plate poppy porcupine possum rabbit raccoon ray road rocket rose sea
    seal shark shrew skunk skyscraper snail snake spider squirrel streetcar sunflower sweet_pepper table
    tank telephone television tiger tractor train trout tulip turtle wardrobe whale willow_tree wolf woman
    worm
"""


@dataclass(frozen=True)
class BuiltIn:
    network: Callable[[int], nn.Module]
    classes: str
    mean: tuple[float, float, float]
    std: tuple[float, float, float]

    def untrained(self) -> Classifier:
        names = self.classes.split()
        preprocessing = Preprocessing((32, 32), self.mean, self.std, crop=1)
        return Classifier(self.network(len(names)), preprocessing, names)


BUILT_IN = {
    "cifar10-resnet20": BuiltIn(
        partial(ResNet, 20), CIFAR10, (0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010)
    ),
    "cifar100-resnet32": BuiltIn(
        partial(ResNet, 32), CIFAR100, (0.5070, 0.4865, 0.4409), (0.2673, 0.2564, 0.2761)
    ),
    "cifar10-wrn28": BuiltIn(WideResNet28, CIFAR10, (0.0, 0.0, 0.0), (1.0, 1.0, 1.0)),
    "cifar100-resnext29": BuiltIn(ResNeXt29, CIFAR100, (0.5, 0.5, 0.5), (0.5, 0.5, 0.5)),
}
