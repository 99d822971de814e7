"""Corrections: measured, applied by row, folded into an export, on weights that adapters share."""

import gc
from functools import partial

import pytest
import torch
from nets import Deep, Net, batches, make
from torch import nn

import staysharp
from staysharp.domains.alignment import Statistics
from staysharp.model import sharing
from staysharp.model.measuring import measure
from staysharp.model.network import Inputs, Network

[IMAGES] = batches(1, 20)
close = partial(torch.testing.assert_close, atol=2e-3, rtol=1e-3)


class Tokens(nn.Module):
    def __init__(self, batch_first=True):
        super().__init__()
        self.order = (0, 2, 1) if batch_first else (2, 0, 1)
        self.patches, self.norm = nn.Conv2d(3, 8, 4, 4), nn.LayerNorm(8)
        self.mixer, self.fc = nn.Linear(8, 8, bias=False), nn.Linear(8, 5)

    def forward(self, images):
        x = self.patches(images).flatten(2).permute(self.order)
        return self.fc((x + self.mixer(self.norm(x)).relu()).mean(self.order.index(2)))


KINDS = {
    "batch norm": Net,
    "with filters": Deep,
    "no weights": partial(Net, partial(nn.BatchNorm2d, affine=False)),
    "group norm": partial(Net, partial(nn.GroupNorm, 2)),
    "fused": partial(Net, nn.Identity),
    "tokens": Tokens,
}


def network_of(kind):
    network = Network(make(kind), "corrections", "float32")
    network.meet(Inputs(IMAGES))
    return network


def perturbed(network, seed):
    source = network.weights.source
    return source + 0.1 * torch.randn(source.shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_each_row_gets_what_an_export_of_its_correction_gives(kind):
    network, routes = network_of(kind), [row % 3 for row in range(20)]
    corrections = [network.weights.source, perturbed(network, 1), perturbed(network, 2)]
    assert network.corrects_by_row(Inputs(IMAGES))
    with torch.no_grad():
        exported = torch.stack([network.export(correction, None)(IMAGES) for correction in corrections])
    assert torch.equal(exported[0], make(kind)(IMAGES))
    close(network.predict(Inputs(IMAGES), corrections, routes).logits, exported[routes, range(20)])
    for correction, expected in zip(corrections, exported, strict=True):
        close(network.run(Inputs(IMAGES), correction).logits, expected)
        close(network.run(Inputs(IMAGES[:2]), correction).logits, expected[:2])  # too few to fold


def test_a_model_that_puts_tokens_before_images_is_not_corrected_by_row():
    assert not network_of(partial(Tokens, batch_first=False)).corrects_by_row(Inputs(IMAGES))


def test_full_alignment_to_stored_statistics_is_batch_normalization_with_autograds_gradient():
    network, model = network_of(Net), make()
    model.bn1.train(), model.bn2.train()
    learned = torch.zeros_like(network.weights.source, requires_grad=True)
    measured = measure(network, Inputs(IMAGES), Statistics(*network.corrections.stored), [1, 1], learned)
    mean, variance = (values[8:] for values in network.corrections.stored)
    close(measured.result.logits, model(IMAGES))
    x = model.conv2(model.bn1(model.conv1(IMAGES)).relu())
    gap = ((x.mean((0, 2, 3)) - mean) ** 2 / variance).mean() + (
        x.var((0, 2, 3), correction=0) / variance
    ).log().square().mean()
    [expected] = torch.autograd.grad(gap, model.bn1.weight)
    [gradient] = torch.autograd.grad(measured.mean_gaps[1] + measured.variance_gaps[1], learned)
    close(gradient[:8], expected * model.bn1.weight.detach())  # a gain multiplies the weight


@pytest.mark.parametrize("strength", [0, 0.4, 1])
@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_a_measured_correction_repeats_the_measuring_pass(kind, strength):
    network = network_of(kind)
    ones = torch.ones(sum(network.corrections.widths))
    strengths = [1, *[strength] * (len(network.corrections.widths) - 1)]
    learned = perturbed(network, 0) - network.weights.source
    measured = measure(network, Inputs(IMAGES), Statistics(0.3 * ones, 2 * ones), strengths, learned)
    close(network.run(Inputs(IMAGES), measured.correction).logits, measured.result.logits)


def test_adapters_of_one_model_share_its_working_weights_while_any_lives():
    model, before = make(seed=123), set(sharing._BY_MODEL)
    adapters = [staysharp.adapt(model, gate=False) for _ in range(3)]
    alone = staysharp.adapt(make(seed=123), gate=False)
    streams = [batches(3, 32, seed=seed, shift=seed) for seed in range(3)]
    expected = [alone(images) for images in streams[0]]
    outputs = [
        [adapter(images) for adapter, images in zip(adapters, turn, strict=True)]
        for turn in zip(*streams, strict=True)
    ]
    assert all(torch.equal(turn[0], own) for turn, own in zip(outputs, expected, strict=True))
    assert len({adapter._engine.network.working.conv2.weight.data_ptr() for adapter in adapters}) == 1
    del adapters, alone
    gc.collect()
    assert set(sharing._BY_MODEL) <= before


def test_a_model_that_was_trained_since_shares_nothing_stale():
    model = make()
    first = staysharp.adapt(model, "source", precision="float32")
    first(IMAGES)
    model.conv2.weight.data[-1] += 1
    close(staysharp.adapt(model, "source", precision="float32")(IMAGES), model(IMAGES))
