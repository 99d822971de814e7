"""The model that these tests serve."""

import torch
from torch import nn

from staysharp.zoo import Classifier, Preprocessing

NAMES = ["cat", "dog", "<b>fox</b>", "hen"]


def tiny(seed=0):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten()]
        module = nn.Sequential(*layers, nn.Linear(32, len(NAMES))).eval()
    module[-1].weight.data *= 8
    return Classifier(module, Preprocessing((8, 8), (0.5,) * 3, (0.25,) * 3), NAMES)


def fussy():
    """It fails on a batch with a white picture."""

    def check(_, inputs):
        if (inputs[0] == 2).flatten(1).all(1).any():
            raise RuntimeError("too bright")

    classifier = tiny()
    classifier.module.register_forward_pre_hook(check)
    return classifier
