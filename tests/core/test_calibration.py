"""References: making one, its file, and giving it to an adapter."""

from pathlib import Path

import numpy as np
import pytest
import torch
from nets import CLASSES, SOURCE, Net, batches, fixed_model, make, run

import staysharp
from staysharp import Reference
from staysharp.errors import InputError, OptionError, StateError
from staysharp.monitor import reference as reference_file

[IMAGES], LABELS = batches(1, 60, seed=5), torch.arange(60) % 3


def calibrate(model=None, size=25):
    pairs = zip(IMAGES.split(size), LABELS.split(size), strict=True)
    return staysharp.calibrate(model or make(), pairs, precision="float32")


@pytest.mark.parametrize("size", [1, 25, 60])
def test_it_holds_each_classs_mean_and_variance(size):
    reference, values = calibrate(size=size), make().conv1(IMAGES).detach()
    assert (reference.counts.tolist(), reference.labelled) == ([20, 20, 20, 0, 0], True)
    assert reference.points == {"bn1": 8, "bn2": 8}
    for own, mean, variance in [
        (values, reference.mean, reference.variance),
        (values[1::3], reference.class_means[1], reference.class_variances[1]),
        (values, reference.class_means[4], reference.class_variances[4]),  # a class without images
    ]:
        np.testing.assert_allclose(mean[:8], own.mean((0, 2, 3)), atol=1e-5)
        np.testing.assert_allclose(variance[:8], own.var((0, 2, 3), correction=0), atol=1e-5)


def test_without_labels_the_models_predictions_count():
    reference = staysharp.calibrate(make(), IMAGES, precision="float32")
    assert not reference.labelled
    assert reference.counts.tolist() == make()(IMAGES).argmax(1).bincount(minlength=CLASSES).tolist()


def test_with_many_classes_its_size_does_not_grow_with_them():
    reference = calibrate(make(Net, classes=1000))
    assert (len(reference.counts), reference.class_means.size) == (1000, 0)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ([IMAGES[:31]], "at least 32"),
        ([(IMAGES, LABELS + 3)], "labels outside"),
        ([(IMAGES, LABELS[:5])], "60 images but 5 labels"),
        ([IMAGES * torch.inf], "NaN, infinite"),
        ([IMAGES.byte()], "uint8"),
        ([IMAGES.sigmoid() * 255], "raw pixels"),
    ],
)
def test_unusable_data(data, cause):
    with pytest.raises(InputError, match=cause):
        staysharp.calibrate(make(), data)


def test_a_reference_its_file_and_source_data_adapt_alike(tmp_path):
    calibrate().save(tmp_path / "reference")
    data = list(zip(IMAGES.split(25), LABELS.split(25), strict=True))
    ways = [{"reference": calibrate()}, {"reference": tmp_path / "reference"}, {"source_data": data}, {}]
    *same, other = (
        run(staysharp.adapt(make(), gate=False, precision="float32", **way), batches(4, 32, shift=1))
        for way in ways
    )
    assert all(torch.equal(outputs, same[0]) for outputs in same)
    assert not torch.equal(other, same[0])


def test_an_adapter_with_a_reference_survives_a_change_of_precision():
    adapter = staysharp.adapt(make(), reference=calibrate(), gate=False)
    assert run(adapter.half().float(), batches(3, 32)).isfinite().all()


def test_a_reference_from_another_model_is_refused():
    with pytest.raises(StateError, match="another model"):
        staysharp.adapt(make(seed=1), reference=calibrate())


def test_a_state_made_with_a_reference_needs_it(tmp_path):
    staysharp.adapt(make(), reference=calibrate()).save(tmp_path / "state")
    with pytest.raises(StateError, match="reference is"):
        staysharp.adapt(make()).load(tmp_path / "state")


@pytest.mark.parametrize(
    "damage",
    [
        lambda b: b"",
        lambda b: b[:-40],
        lambda b: b[:-9] + bytes([b[-9] ^ 1]) + b[-8:],
        lambda b: b.replace(b"bn1", b"bn7"),
    ],
)
def test_a_damaged_file(tmp_path, damage):
    path = tmp_path / "reference"
    calibrate().save(path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(StateError, match="damaged"):
        Reference.load(path)


def test_other_files(tmp_path, monkeypatch):
    staysharp.adapt(make()).save(tmp_path / "state")
    with monkeypatch.context() as patch:
        patch.setattr(reference_file, "VERSION", reference_file.VERSION + 1)
        calibrate().save(tmp_path / "newer")
    for name, cause in [
        ("state", "not a staysharp reference"),
        ("newer", "newer format"),
        ("none", "no reference"),
    ]:
        with pytest.raises(StateError, match=cause):
            staysharp.adapt(make(), reference=tmp_path / name)


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_file_opens_whole(version):
    stored = Reference.load(Path(__file__).with_name("stored") / f"v{version}.reference")
    made = (
        calibrate(fixed_model())
        if version == 1
        else staysharp.calibrate(fixed_model(), SOURCE, precision="float32")
    )
    if version > 1:
        assert vars(stored.confidence) == pytest.approx(vars(made.confidence), rel=0.05)
        np.testing.assert_allclose(stored.signatures, made.signatures, atol=1e-3)
    staysharp.adapt(fixed_model(), reference=stored)
    assert (stored.points, stored.labelled) == (made.points, True)
    for name in ("counts", "mean", "variance", "class_means", "class_variances"):
        np.testing.assert_allclose(getattr(stored, name), getattr(made, name), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("shares", [[1, -1], [0, 0], "equal", [[1, 1]], [1, float("nan")], {"a": 1}])
def test_unusable_class_shares(shares):
    with pytest.raises(OptionError, match="class_shares must"):
        staysharp.adapt(make(), class_shares=shares)


def test_class_shares_must_match_the_model():
    with pytest.raises(OptionError, match="2 numbers, but the model has 5"):
        staysharp.adapt(make(), class_shares=[97, 3], reference=calibrate())
    with pytest.raises(OptionError, match="2 numbers, but the model has 5"):
        staysharp.adapt(make(), class_shares=np.array([97, 3]))(IMAGES)
