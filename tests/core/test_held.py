"""The samples that wait for a review or an update."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from nets import adapt, batches, run

from staysharp.domains.packing import Packed
from staysharp.domains.updates import IDLE_BYTES
from staysharp.model.inputs import Inputs
from staysharp.parts import held


@given(st.integers(0, 99), st.floats(1e-3, 1e3), st.floats(-10, 10))
def test_packing_is_off_by_at_most_half_a_level(seed, scale, shift):
    images = (scale * (np.random.default_rng(seed).normal(size=(2, 3, 5, 5)) + shift)).astype(np.float32)
    packed = Packed.of(images)
    assert (abs(packed.unpacked() - images) <= 0.501 * packed.step).all()


@given(st.lists(st.integers(1, 5), min_size=1, max_size=5), st.integers(1, 12))
def test_exactly_the_latest_are_kept_with_their_arguments(sizes, count):
    numbers, kept = torch.arange(float(sum(sizes))), ()
    for part in numbers.split(sizes):
        inputs = Inputs(part.view(-1, 1, 1, 1).expand(-1, 1, 65, 2), (part,), per_image=frozenset({"0.0"}))
        kept = held.kept((*kept, held.lend(inputs)), count)
    recalled = held.recall(kept, inputs)
    assert recalled.images[:, 0, 0, 0].tolist() == recalled.args[0].tolist() == numbers[-count:].tolist()


def test_a_settled_stream_holds_few_frames():
    adapter = adapt("auto", budget=0)
    run(adapter, batches(5, side=128))
    assert adapter._engine.recipe.readout.waiting_bytes() == pytest.approx(IDLE_BYTES, rel=0.02)
