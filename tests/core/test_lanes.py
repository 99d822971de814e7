"""The default recipe on a stream that interleaves several kinds of image."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from nets import Deep, adapt, batches, make, run, same_state, two_kinds

from staysharp.domains import mixture
from staysharp.model.outputs import join_rows, take_rows
from staysharp.parts.batches import glance_at


def kinds_of(values, most=8):
    values = values.double().numpy()
    return torch.from_numpy(mixture.fit(values, most).memberships(values).argmax(1))


def clouds(seed, count):
    """512 points in `count` stretched clouds far apart, and the cloud of each."""
    generator = torch.Generator().manual_seed(seed)
    which = torch.randint(count, (512,), generator=generator)
    points = torch.randn(512, 13, generator=generator) * torch.linspace(0.2, 1, 13) + 6 * torch.eye(13)[which]
    return points, which


def test_memberships_by_hand():
    """At 1, between N(0, 1) and N(3, 4), both are one deviation away, and the second is half as high."""
    gaussians = mixture._gaussians(np.array([[0.0], [3]]), np.array([[[1.0]], [[4]]]), np.ones(2))
    assert gaussians.memberships(np.ones((1, 1)))[0].tolist() == pytest.approx([2 / 3, 1 / 3], 1e-3)


@settings(max_examples=15)
@given(st.integers(0, 999), st.integers(1, 4))
def test_kinds_are_never_mixed_and_one_is_never_divided(seed, count):
    points, which = clouds(seed, count)
    found = kinds_of(points)
    assert all(len(which[found == kind].unique()) == 1 for kind in found.unique())
    assert (len(found.unique()) == 1) == (count == 1)


def test_no_more_kinds_than_allowed_and_none_that_only_pass():
    points, which = clouds(0, 4)
    assert len(kinds_of(points, most=2).unique()) == 2
    assert len(kinds_of(points[which.argsort()]).unique()) == 1


@given(st.lists(st.integers(0, 3), min_size=1, max_size=12))
def test_rows_join_in_their_first_order(routes):
    whole = {"logits": torch.arange(len(routes))[:, None], "more": (-torch.arange(len(routes)),)}
    groups = [[row for row, route in enumerate(routes) if route == lane] for lane in set(routes)]
    parts = [take_rows(whole, torch.tensor(rows), len(routes)) for rows in groups]
    torch.testing.assert_close(join_rows(parts, groups), whole)


@pytest.fixture(scope="module")
def _divided():
    adapter = adapt("auto", make(Deep), source_data=None)
    run(adapter, two_kinds(14))
    assert adapter.last_step.signals["lanes"] >= 2
    return adapter


@pytest.fixture
def divided(_divided):
    return copy.deepcopy(_divided)


@pytest.mark.parametrize("size", [6, 64, 400])
def test_two_kinds_in_equal_shares_never_share_a_lane(size):
    adapter = adapt("auto", make(Deep), source_data=None)
    run(adapter, two_kinds(804 // size, size))
    routes = adapter._engine.recipe.reset.bank.mixture.route(glance_at(two_kinds(1, seed=1)[0]).signatures)
    one, other = (set(routes[first::2]) for first in range(2))
    assert not one & other


def test_one_lane_means_no_division():
    adapter = adapt("auto", make(Deep), source_data=None, lanes=1)
    run(adapter, two_kinds(14))
    assert "lanes" not in adapter.last_step.signals


def test_predict_answers_each_image_as_it_would_alone_and_changes_nothing(divided):
    before, [images] = divided.state_dict(), two_kinds(1, 10, seed=1)
    alone = torch.cat([divided.predict(image[None]) for image in images])
    torch.testing.assert_close(divided.predict(images), alone, atol=1e-3, rtol=1e-3)
    assert same_state(divided.state_dict(), before)


def test_a_mixed_batch_takes_one_pass(divided):
    sizes = []
    divided.predict(two_kinds(1, 10, seed=1)[0])  # a copied adapter builds its network anew
    divided._engine.network.working.register_forward_pre_hook(lambda _, x: sizes.append(len(x[0])))
    divided.predict(two_kinds(1, 10, seed=2)[0])
    assert sizes == [10]


def test_an_export_has_the_correction_from_before_the_division():
    divided, whole = (adapt("auto", make(Deep), source_data=None, lanes=lanes) for lanes in (8, 1))
    for images in two_kinds(14):
        if "lanes" not in divided.last_step.signals:
            earlier = whole.export()
            whole(images)
        divided(images)
    assert "lanes" in divided.last_step.signals
    assert same_state(divided.export().state_dict(), earlier.state_dict())


def test_broken_and_repeated_images_keep_their_rows(divided):
    [images] = two_kinds(1, 10, seed=1)
    images[3], images[7] = torch.nan, images[6]
    output, report = divided(images), divided.last_step
    assert report.skipped == (3, 7)
    assert output.isnan().any(1).tolist() == [row == 3 for row in range(10)]
    torch.testing.assert_close(report.probabilities, output.softmax(1), equal_nan=True)
    assert report.mean_features.isfinite().all()


def test_it_resumes_exactly(divided, tmp_path):
    divided.save(tmp_path / "state")
    resumed, stream = adapt("auto", make(Deep), source_data=None), two_kinds(40, seed=1)
    resumed.load(tmp_path / "state")
    assert torch.equal(run(resumed, stream), run(divided, stream))
    assert resumed.last_step.signals["lanes"] >= 2


def test_a_shift_of_the_whole_stream_ends_the_division_at_once(divided):
    divided(batches(1, 64, shift=-3)[0])
    assert "lanes" not in divided.last_step.signals
    assert divided.last_step.reset_before


def test_a_model_whose_outputs_do_not_join_stays_undivided():
    class Summing(Deep):
        def forward(self, images):
            return {"logits": super().forward(images), "total": images.sum()}

    adapter = adapt("auto", make(Summing))
    for images in two_kinds(12):
        torch.testing.assert_close(adapter(images)["total"], images.sum())
    assert "lanes" not in adapter.last_step.signals
