"""A GPU takes a step on trust, and waits once."""

import warnings

import numpy as np
import pytest
import torch
from nets import adapt, batches, make, run, same_state

from staysharp.core.engine import Engine
from staysharp.domains.packing import Packed
from staysharp.parts.batches import _on_device, glance_at


@pytest.mark.parametrize(
    ("method", "reset"), [("tent", "pixels"), ("eta", "dss"), ("rotta", None), ("sar", None)]
)
def test_a_step_on_trust_equals_a_checked_one_whatever_comes(method, reset, monkeypatch):
    stream = batches(8)
    stream[2][3], stream[4][5], stream[6][0] = torch.nan, stream[4][4], 0
    checked, trusting = adapt(method, reset=reset), adapt(method, reset=reset)
    expected = [(checked(images), checked.last_step) for images in stream]
    monkeypatch.setattr(Engine, "_goes_on_trust", True)
    for images, (output, report) in zip(stream, expected, strict=True):
        torch.testing.assert_close(trusting(images), output, atol=0, rtol=0, equal_nan=True)
        assert trusting.last_step == report
    assert trusting.health() == checked.health()
    assert same_state(
        *({k: v for k, v in each.state_dict().items() if "monitor" not in k} for each in (trusting, checked))
    )


@pytest.mark.parametrize("method", ["auto", "source"])
def test_predicting_ahead_changes_no_answer(method, monkeypatch):
    stream = [*batches(6), *batches(6, shift=2.0)]
    stream[2][3], stream[4][:] = torch.nan, stream[3][-1]
    expected = run(adapt(method), stream)
    monkeypatch.setattr(Engine, "_waits", True)
    torch.testing.assert_close(run(adapt(method), stream), expected, atol=1e-4, rtol=0, equal_nan=True)


@pytest.mark.parametrize("shape", [(3, 3, 32, 32), (1, 1, 37, 70), (2, 5)])
def test_a_device_reads_of_the_pixels_what_numpy_does(shape):
    images = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    (glance, [other]), expected = _on_device(images, [images.flatten(1)]), glance_at(images)
    for name in ("extremes", "thumbnails", "signatures"):
        np.testing.assert_allclose(getattr(glance, name), getattr(expected, name), atol=1e-5)
    np.testing.assert_array_equal(other, images.flatten(1))
    if images.ndim == 4:
        np.testing.assert_allclose(Packed.of(images, torch).unpacked(), images, atol=0.02)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("method", ["source", "auto", "tent"])
def test_cuda_waits_once_a_step(method):
    adapter, stream = adapt(method, make().cuda(), **({"budget": 0} if method == "auto" else {})), batches(8)
    *first, last = (images.cuda() for images in stream)
    run(adapter, first)
    with warnings.catch_warnings(record=True, action="always") as waits:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            adapter(last)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert len([wait for wait in waits if "called a synchronizing" in str(wait.message)]) == 1
