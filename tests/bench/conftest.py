import csv
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from staysharp.bench.results import read_runs
from staysharp.cli import app

NETWORK = """
import torch
from torch import nn
from staysharp.zoo import Classifier, Preprocessing

def make(seed=0):
    torch.manual_seed(seed)
    layers = nn.Conv2d(3, 8, 4, 4), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    module = nn.Sequential(*layers, nn.Linear(8, 4))
    with torch.no_grad():
        module[-1].weight *= 20  # confident enough for the methods that filter by entropy
    return Classifier(module, Preprocessing(size=(32, 32)))

def other():
    return make(1)
"""


@dataclass
class Bench:
    """`staysharp bench` on a tiny network and three domains of 4 batches."""

    folder: Path

    def arguments(self, text, output="out"):
        fixed = f"bench --data {self.folder}/data.npz --model {self.folder}/net.py:make --device cpu"
        stream = "--batch-size 8 --images-per-domain 32 --corruptions gaussian_noise,contrast,brightness"
        return f"{fixed} {stream} --output {self.folder / output} {text}".split()

    def __call__(self, text, output="out"):
        app(self.arguments(text, output), standalone_mode=False)
        return self.runs(output)

    def runs(self, output="out"):
        return read_runs(self.folder / output)

    def table(self, name="summary", output="out"):
        with (self.folder / output / f"{name}.csv").open(encoding="utf-8", newline="") as file:
            return list(csv.DictReader(file))

    def write_data(self, seed=0):
        random = np.random.default_rng(seed)
        colours = random.integers(0, 200, (512, 1, 1, 3))
        images = (colours + random.integers(0, 56, (512, 32, 32, 3))).astype(np.uint8)
        np.savez(self.folder / "data.npz", images=images, labels=random.integers(0, 4, 512))


@pytest.fixture
def bench(tmp_path):
    (tmp_path / "net.py").write_text(NETWORK)
    made = Bench(tmp_path)
    made.write_data()
    return made
