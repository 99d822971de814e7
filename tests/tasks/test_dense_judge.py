"""When masks, boxes and label sets are adapted."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from nets import batches, make
from torch import nn

import staysharp
from staysharp.domains import dense
from staysharp.domains.bank import Domain
from staysharp.domains.dense import Gaps
from staysharp.tasks import Detection


@pytest.mark.parametrize(
    ("gaps", "stored", "gains"),
    [
        (Gaps(0.2, 0.11, 0.1, 8), False, True),
        (Gaps(0.2, 0.11, 0.1, 8), True, False),
        (Gaps(1.0, 0.61, 0.5, 8), False, False),  # a large fall, but not by 40%
        (Gaps(0.1, 0.05, 0.1, 8), False, False),
        (Gaps(0.1, 0.05, 0.3, 8), False, True),  # a clear shift
        (Gaps(0.1, 0.05, 0.1, 32), False, True),  # half the noise
    ],
)
def test_the_late_layers_must_come_nearer(gaps, stored, gains):
    assert gaps.gains(Domain(), stored=stored) == gains


def test_a_mild_shift_gets_part_of_its_correction():
    trusts = [Gaps(0.2, 0.1, early, images).trust() for early, images in [(0, 8), (0.2, 8), (0, 32), (9, 8)]]
    assert trusts == pytest.approx([0.25, 0.5, 0.5, 1])


def test_reviews_are_averaged_and_come_ever_more_rarely():
    first = dense.reviewed(Domain(age=4), np.array([2.0]), 0.5, 4)
    second = dense.reviewed(replace(first, age=16), np.array([5.0]), 0.5, 8)
    assert (first.review_at, second.review_at, second.correction.tolist()) == (16, 64, [4])
    assert dense.reviewed(second, np.array([9.0]), 5.0, 8).correction.tolist() == [9]
    last = dense.reviewed(replace(second, age=1000), None, 0, 0)
    assert (last.choice, last.correction, last.review_at) == ("frozen", None, 1512)


def test_a_detector_must_not_find_less():
    sure, unsure = torch.tensor([[[3.0, -9], [0, 0]]]), torch.tensor([[[1.0, -9], [0, 0]]])
    assert (Detection().loses(sure, unsure), Detection().loses(unsure, sure)) == (True, False)


def test_a_segmenter_regains_its_masks_in_dim_light_and_returns_to_frozen_after():
    def build():
        blocks = [
            (nn.Conv2d(8 if n else 3, 8, 3, padding=1), nn.BatchNorm2d(8, momentum=1), nn.ReLU())
            for n in range(4)
        ]
        return nn.Sequential(*sum(blocks, ()), nn.Conv2d(8, 4, 1))

    model, clean = make(build).requires_grad_(False), batches(8, 32)
    model.train()(torch.cat(batches(4, seed=9)))
    adapter = staysharp.adapt(
        model.eval(), reference=staysharp.calibrate(model, batches(4, seed=9)), precision="float32"
    )

    def agreement(predict, gain):
        return [float((predict(gain * x).argmax(1) == model(x).argmax(1)).float().mean()) for x in clean][-1]

    assert agreement(adapter, 0.2) > 0.9 > 0.8 > agreement(model, 0.2)
    assert agreement(adapter, 1) > 0.999
    assert not any(adapter.last_step.adapted)
