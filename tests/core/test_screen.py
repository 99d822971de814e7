"""Which frames are news."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from nets import adapt, batches, run
from torch.nn import functional

from staysharp.apps import demo
from staysharp.domains import repeats
from staysharp.parts.batches import glance_at
from staysharp.parts.screen import Screen


def scenes(count, side=32, channels=3):
    """Pictures from 0 to 1, with shapes at two scales."""
    generator = torch.Generator().manual_seed(0)
    layers = (torch.rand(count, channels, cells, cells, generator=generator) for cells in (3, 8))
    return sum(functional.interpolate(layer, side, mode="bilinear") for layer in layers) / 2


def noisy(frames, deviation):
    return frames + deviation * torch.randn(frames.shape, generator=torch.Generator().manual_seed(1))


def screened(screen, images):
    return screen(images, glance_at(images), None)


def fresh(frames, size=64):
    screen, pixels = Screen(), (frames.clamp(0, 1) * 255).round() / 255
    return [ok for batch in pixels.split(size) for ok in screened(screen, (batch - 0.5) / 0.2).fresh]


def fading_pan(count):
    """A quarter of a pixel a frame, down to 15% brightness."""
    strip = functional.interpolate(torch.cat(list(scenes(4)), 2)[None], scale_factor=(1, 4), mode="bilinear")
    frames = torch.cat([strip[..., at : at + 128 : 4] for at in range(count)])
    return frames * torch.linspace(1, 0.15, count).view(-1, 1, 1, 1)


def test_slow_change_adds_up():
    assert 50 < sum(fresh(fading_pan(256))) < 200


def test_a_fade_counts_each_time_it_passes_the_tolerance():
    """The contrast is 1, so steps of 0.04 pass 0.15 every fourth frame."""
    halves = torch.tensor([-1.0, 1.0]).repeat_interleave(16).expand(1, 1, 32, 32)
    news = screened(Screen(0.15), halves + 0.04 * torch.arange(9).view(-1, 1, 1, 1)).fresh
    assert [row for row, ok in enumerate(news) if ok] == [0, 4, 8]


@given(size=st.integers(1, 100), seed=st.integers(0, 9))
def test_the_batch_size_makes_no_difference(size, seed):
    pan = fading_pan(30)
    frames = noisy(torch.cat([pan, scenes(10), pan[seed].expand(40, -1, -1, -1), pan]), 4 / 255)
    frames[7 * seed], frames[11 * seed + 3, 0, 0, 0] = 0, torch.nan
    assert fresh(frames, size) == fresh(frames, len(frames))


@pytest.mark.parametrize(("side", "channels"), [(32, 3), (32, 1), (33, 3), (224, 3)])
def test_sensor_noise_is_no_news(side, channels):
    for scene in scenes(4, side, channels):
        assert fresh(noisy(scene.expand(24, -1, -1, -1) / 2, 8 / 255), 8) == [True] + [False] * 23


HARDSHIPS = {
    "severe noise": lambda x: noisy(x, 0.38),
    "low contrast": lambda x: (x - 0.5) / 20 + 0.5,
    "both": lambda x: noisy((x - 0.5) / 6 + 0.5, 0.1),
    "darkness": lambda x: noisy(x * 0.15, 8 / 255),
    "nothing but noise": lambda x: noisy(0 * x + 0.5, 0.2),
}


@pytest.mark.parametrize("hardship", HARDSHIPS)
def test_distinct_images_stay_fresh(hardship):
    assert all(fresh(HARDSHIPS[hardship](scenes(200))))


@pytest.mark.parametrize("hardship", HARDSHIPS)
def test_distinct_photographs_stay_fresh(shared, hardship):
    photographs = torch.tensor(np.load(shared / "data/cifar10_test.npz")["images"][:300]).permute(0, 3, 1, 2)
    assert all(fresh(HARDSHIPS[hardship](photographs / 255)))


def test_digits_stay_fresh_even_when_sorted():
    _, (images, labels) = demo.load_digits()
    assert np.mean(fresh(images[labels.argsort(stable=True)])) > 0.98


def test_distinct_images_take_one_comparison_and_no_adaptive_pooling(monkeypatch):
    calls, differ = [], repeats.differ
    monkeypatch.setattr(repeats, "differ", lambda *arguments: calls.append(1) or differ(*arguments))
    monkeypatch.delattr(functional, "adaptive_avg_pool2d")
    assert all(fresh(scenes(64, 37)))
    assert len(calls) == 1


def test_a_thumbnail_holds_the_means_of_its_cells():
    row = glance_at(torch.arange(5.0).expand(1, 1, 2, 5)).thumbnails[0, 0, 0]
    assert row.tolist() == [0.5, 2, 3, 4]


def test_a_lone_fresh_frame_is_not_normalized_by_itself():
    adapter, [earlier, later] = adapt("tent"), batches(2)
    adapter(earlier)
    expected = adapter.export()(later[:1])
    output = adapter(later[:1].repeat(8, 1, 1, 1))
    torch.testing.assert_close(output, expected.expand(8, -1), atol=1e-4, rtol=0)
    assert adapter.last_step.skipped == tuple(range(1, 8))
    assert not adapter.last_step.updated


@pytest.mark.parametrize("method", ["auto", "roid", "rotta"])
@pytest.mark.parametrize("value", [1e3, -1e5, 1e9])
@pytest.mark.parametrize("at", [0, 10])
def test_a_single_frame_with_an_outlandish_pixel_is_as_if_it_had_not_come(method, value, at):
    frames, [broken] = batches(20, 1), batches(1, 1, seed=5)
    broken[0, 1, 2, 3] = value
    adapter, twin = adapt(method), adapt(method)
    for each in (adapter, twin):
        for frame in frames[:at]:
            each(frame)
    assert adapter(broken).isnan().all()
    assert adapter.last_step.skipped == (0,)
    rest = [*frames[at:], *batches(2, 64, seed=2)]
    assert torch.equal(run(adapter, rest), run(twin, rest))
