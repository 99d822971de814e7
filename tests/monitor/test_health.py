"""`health` and `learn` as users call them, on a trained model."""

import copy
from pathlib import Path

import pytest
import torch
from nets import adapt, batches, fixed_model, run, same_state

import staysharp
from staysharp.apps import demo
from staysharp.errors import InputError, StateError
from staysharp.parts import refit


@pytest.fixture(scope="module")
def digits():
    training, (images, labels) = demo.load_digits()
    model, order = demo.train(*training, seed=0).eval(), torch.randperm(len(images), generator=seeded())
    return model, staysharp.calibrate(model, [training]), images[order], labels[order]


def seeded():
    return torch.Generator().manual_seed(0)


def dim(images):
    return demo.SHIFTS["dim light"](images, torch.randn(images.shape, generator=seeded())).clamp(0, 1)


def right(outputs, labels):
    return float((outputs.argmax(1) == labels).float().mean())


def kinds(adapter):
    return [alert.kind for alert in adapter.health().alerts]


@pytest.mark.parametrize("method", ["auto", "bn"])
def test_the_estimates_cover_the_truth_under_a_shift(digits, method):
    model, reference, images, labels = digits
    adapter = staysharp.adapt(model, method, reference=reference)
    truth, health = right(run(adapter, dim(images).split(64)), labels), adapter.health()
    assert health.accuracy.low < truth < health.accuracy.high < health.accuracy.low + 0.15
    assert health.gain > 0.2
    assert health.gain.low > 0.1 or method == "bn"
    assert health.frozen_accuracy == pytest.approx(right(model(dim(images)), labels), abs=0.15)
    assert (kinds(adapter), health.images) == (["shifted"], len(images))
    assert sum(health.class_rates) == pytest.approx(1)


def test_clean_input_has_no_alert_and_no_gain(digits):
    model, reference, images, labels = digits
    adapter = staysharp.adapt(model, reference=reference)
    truth, health = right(run(adapter, images.split(64)), labels), adapter.health()
    assert health.accuracy == health.frozen_accuracy == pytest.approx(truth, abs=0.03)
    assert (health.gain, health.changed, health.adapted, health.alerts) == (0, 0, 0, ())
    assert not any(adapter.last_step.adapted)


@pytest.mark.parametrize("known", ["nothing", "unlabelled", "version 1"])
def test_no_figure_is_given_without_evidence(digits, known):
    model, _, images, labels = digits
    reference = staysharp.calibrate(model, [images[:64]]) if known == "unlabelled" else None
    if known == "version 1":
        model, reference = fixed_model(), Path(__file__).parents[1] / "core/stored/v1.reference"
        images, labels = batches(1, 300)[0], labels % 5
    adapter = staysharp.adapt(model, reference=reference)
    assert adapter.health() == staysharp.Health()
    run(adapter, images[64:256].split(64))
    adapter.learn(images[64:73], labels[64:73])
    assert (adapter.health().accuracy, adapter.health().frozen_accuracy, adapter.health().gain) == (None,) * 3
    adapter.learn(images[73:74], labels[73:74])
    assert adapter.health().accuracy is not None


def test_labels_tighten_the_estimate_and_count_once(digits):
    model, reference, images, labels = digits
    adapter, noisy = staysharp.adapt(model, "source", reference=reference), dim(images)
    truth, before = right(run(adapter, noisy.split(64)), labels), adapter.health().accuracy
    for _ in range(2):
        adapter.learn(noisy[:400], labels[:400].tolist())
    after = adapter.health().accuracy
    assert after.low < truth < after.high < after.low + (before.high - before.low) / 1.5
    assert adapter.health().labels == 400


def test_a_shift_that_nothing_mends_says_so(digits):
    model, _, images, _ = digits
    adapter = staysharp.adapt(model, "source")
    run(adapter, [*images.split(64), *images.split(64)])
    assert not kinds(adapter)
    run(adapter, dim(images[:320]).split(64))
    assert kinds(adapter)[:2] == ["shifted", "not_helping"]


@pytest.fixture(scope="module")
def collapsed(digits):
    adapter = staysharp.adapt(digits[0], "tent", lr=1.0)
    run(adapter, digits[2].split(8))
    return adapter


def test_a_collapse_is_told_from_a_single_class(digits, collapsed):
    model, _, images, labels = digits
    assert "collapsed" in kinds(collapsed)
    adapter = staysharp.adapt(model)
    run(adapter, [*images.split(64), *[images[labels == 3]] * 3])
    assert "class_rate" in kinds(adapter)
    assert "collapsed" not in kinds(adapter)


def test_labels_make_a_losing_method_fall_back_until_it_is_reset(digits, collapsed, tmp_path):
    (model, _, images, labels), adapter = digits, copy.deepcopy(collapsed)
    adapter.learn(images[:30], labels[:30])
    adapter.save(tmp_path / "state")
    adapter.reset()
    assert not adapter.health().fallen_back
    adapter.load(tmp_path / "state")
    frozen = staysharp.adapt(model, "source")
    assert torch.equal(adapter(images[:32]), frozen(images[:32]))
    assert torch.equal(adapter.export()(images[:32]), model(images[:32]))
    assert not any(adapter.last_step.adapted)
    assert adapter.health().fallen_back
    assert "not_helping" in kinds(adapter)


@pytest.mark.parametrize(("frame", "kind"), [(lambda x: 0 * x, "covered"), (lambda x: x, "stuck")])
def test_a_covered_or_stuck_camera(digits, frame, kind):
    adapter, images = staysharp.adapt(digits[0]), digits[2]
    run(adapter, [images[:64], frame(images[:1]).repeat(100, 1, 1, 1)])
    assert kinds(adapter) == [kind]
    adapter(images[64:66])
    assert not kinds(adapter)


@pytest.mark.parametrize("size", [60, 1])
def test_labels_mend_a_shift_that_alignment_cannot(digits, size):
    """Upside down, digits keep their statistics."""
    model, reference, images, labels = digits
    adapter, flipped = staysharp.adapt(model, reference=reference), images.flip(2)
    before = right(run(adapter, flipped[:256].split(64)), labels[:256])
    for pair in zip(flipped[:60].split(size), labels[:60].split(size), strict=True):
        adapter.learn(*pair)
    after, health = right(run(adapter, flipped[256:].split(64)), labels[256:]), adapter.health()
    assert after > before + 0.2
    assert health.accuracy.low < after < health.accuracy.high
    assert health.gain.low > 0
    assert all(adapter.last_step.adapted)


def test_wrong_labels_on_clean_input_change_nothing(digits):
    model, reference, images, labels = digits
    adapter, given = staysharp.adapt(model, reference=reference), labels[:50].clone()
    given[:5] = (given[:5] + 1) % 10
    adapter.learn(images[:50], given)
    assert torch.equal(adapter(images[50:114]), staysharp.adapt(model)(images[50:114]))


def test_labels_settle_a_skew_that_was_taken_for_a_collapse(digits):
    model, _, images, labels = digits
    adapter, threes = staysharp.adapt(model, gate=False), images[labels == 3]
    assert right(adapter(threes), 3) < 0.9
    adapter.learn(threes[:40], [3] * 40)
    assert right(adapter(threes[40:]), 3) > 0.95
    assert not any(adapter.last_step.adapted)
    assert not adapter.health().fallen_back


def test_late_labels_go_to_the_domain_that_they_came_from(digits):
    model, reference, images, labels = digits
    adapter, negative = staysharp.adapt(model, reference=reference), 1 - images
    before = right(run(adapter, negative[:256].split(64)), labels[:256])
    run(adapter, images[:256].split(64))
    adapter.learn(negative[:80], labels[:80])
    assert adapter.health().labels == 0
    assert right(run(adapter, images[256:384].split(64)), labels[256:384]) > 0.95
    assert right(run(adapter, negative[384:].split(64)), labels[384:]) > before + 0.2


def test_leaving_one_out_needs_no_second_fit():
    features, labels = torch.randn(12, 6, generator=seeded()).double(), torch.arange(12) % 3
    logits = features[:, :3]
    head, left_out = refit.fit(logits, features, labels)
    kernel, prior = (head.directions @ head.directions.T - 1).exp(), (logits / head.temperature).softmax(1)
    residuals = torch.eye(3)[labels] - 0.6 * prior
    scores = 0.6 * prior[0] + kernel[0, 1:] @ torch.linalg.solve(
        kernel[1:, 1:] + 0.15 * torch.eye(11), residuals[1:]
    )
    torch.testing.assert_close(left_out[0], 2 * (scores.relu() + 0.05 * prior[0]).log(), atol=1e-5, rtol=0)


def test_a_class_that_no_label_touches_keeps_its_answers():
    features = torch.randn(12, 6, generator=seeded())
    logits = torch.cat([features[:, :2], torch.full((12, 1), -9.0)], 1)
    head, rare = refit.fit(logits, features, torch.arange(12) % 2)[0], torch.tensor([[0, 0.9, 1.0]])
    assert torch.equal(head(rare, features[:1]), rare)


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        ([0], "2 images"),
        ([0, 5], "5 is not"),
        ([-1, 0], "-1 is not"),
        ([0.5, 1], "0.5 is not"),
        (["a", "b"], "not names"),
    ],
)
def test_bad_labels_are_refused_and_change_nothing(labels, cause):
    adapter, [images] = adapt("auto"), batches(1, 2)
    state = adapter.state_dict()
    with pytest.raises(InputError, match=cause):
        adapter.learn(images, labels)
    with pytest.raises(InputError, match="NaN"):
        adapter.learn(images * torch.nan, [0, 1])
    adapter.learn(images[:0], [])
    assert same_state(adapter.state_dict(), state)


def test_another_models_reference_is_refused_by_any_method(digits):
    with pytest.raises(StateError, match="another model"):
        adapt("tent", reference=digits[1])
