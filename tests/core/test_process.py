"""The settings for the whole process. They cannot be undone, so each test has a process of its own."""

import os
import subprocess
import sys

import pytest
import torch
from nets import adapt, batches, make, run
from torch import nn

from staysharp.model import lean

GAPS = """
import torch, staysharp
from staysharp import process
staysharp.tune_process()
if process._heap is None:
    raise SystemExit(5)
blocks = [torch.full((2**23,), float(number)) for number in range(16)]
kept = blocks[::4]
del blocks
before = process._resident()
process.make_room(2**25)
print(before - process._resident(), all(bool((block == 4 * n).all()) for n, block in enumerate(kept)))
"""


def test_making_room_returns_the_gaps_and_spares_what_is_in_use():
    environment = {name: value for name, value in os.environ.items() if name != "THP_MEM_ALLOC_ENABLE"}
    done = subprocess.run([sys.executable, "-c", GAPS], env=environment, capture_output=True, text=True)
    if done.returncode == 5:
        pytest.skip("needs glibc 2.33 and transparent huge pages")
    released, intact = done.stdout.split()
    assert int(released) > 11 * 2**25  # of the twelve blocks that were freed
    assert intact == "True"


def test_packed_pooling_indices_give_the_same_gradients(monkeypatch):
    def pooled(channels):
        return nn.Sequential(nn.BatchNorm2d(channels), nn.MaxPool2d(3, 1, 1))

    model = make(norm=pooled)
    expected = run(adapt("tent", model, lr=0.1), batches(3))
    monkeypatch.setattr(lean, "LARGE", 0)
    assert torch.equal(run(adapt("tent", model, lr=0.1), batches(3)), expected)
