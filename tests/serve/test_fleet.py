"""Streams that share a model."""

import numpy as np
import pytest
import torch
from nets import Deep, adapt, batches, make

import staysharp
from staysharp import zoo
from staysharp.core.fleet import Fleet


def observe(fleet, member, images):
    answers = fleet.predict([member] * len(images), images)
    member.observe(images, [fleet.kept(each) for each in answers])
    return torch.cat([each.result.probabilities for each in answers])


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("auto", {}),
        ("auto", {"prior_correction": True}),
        ("auto", {"runtime": "openvino"}),
        ("tent", {}),
        ("t3a", {}),
        ("rotta", {}),
    ],
)
def test_each_row_is_answered_as_by_its_own_streams_adapter(method, options, tmp_path):
    model, images = make(Deep), batches(1, 3, seed=9)[0]
    fleet = Fleet(adapt(method, model, **options))
    members, expected = [fleet.new_member() for _ in images], []
    for row, member in enumerate(members):
        for batch in batches(3, seed=row, shift=row) if row else ():
            observe(fleet, member, batch)
        member.save(tmp_path / "state")
        alone = adapt(method, model, **options | {"runtime": "torch"})
        alone.load(tmp_path / "state")
        expected.append(alone.predict(images[row : row + 1]).softmax(1))
    together, unlearned = (
        torch.cat([each.result.probabilities for each in fleet.predict(group, images)])
        for group in (members, [members[0]] * 3)
    )
    torch.testing.assert_close(together, torch.cat(expected), atol=1e-3, rtol=0)
    assert not any(map(torch.equal, together[1:], unlearned[1:], strict=True))
    assert fleet._learners_network.runtime == "torch"


def test_a_method_with_its_own_pass_learns_exactly_as_its_adapter_does():
    fleet, alone = Fleet(adapt("tent")), adapt("tent")
    member = fleet.new_member()
    for images in batches(3, shift=1):
        observe(fleet, member, images)
        alone(images)
    assert member.snapshot["student.weights"].equal(alone._engine.student.weights)


def test_shedding_frames_keeps_the_answers_and_learning_goes_on():
    fleet, (first, probe, *rest) = Fleet(adapt("auto")), batches(5, shift=1)
    member = fleet.new_member()
    observe(fleet, member, first)
    assert (member.held_bytes, member.gathers) == (first.nbytes, True)
    before = fleet.predict([member], probe[:1])[0].result.logits
    member.shed()
    assert member.held_bytes == 0
    assert fleet.predict([member], probe[:1])[0].result.logits.equal(before)
    for images in rest:
        observe(fleet, member, images)
    assert not fleet.predict([member], probe[:1])[0].result.logits.equal(before)


def test_the_default_adapts_a_dim_stream_and_leaves_a_clean_one_alone(shared):
    classifier = zoo.load("cifar10-resnet20", shared / "data/models/cifar10_resnet20.safetensors")
    data = np.load(shared / "data/cifar10_test.npz")
    pixels, labels = torch.from_numpy(data["images"][:96]).permute(0, 3, 1, 2), data["labels"][:96]
    fleet, right = Fleet(staysharp.adapt(classifier.module, precision="float32")), {}
    for name, gain in {"clean": 1, "dim": 0.12}.items():
        images, member = classifier.preprocessing.normalize((gain * pixels).byte()), fleet.new_member()
        served = torch.cat([observe(fleet, member, block) for block in images.split(16)])
        with torch.no_grad():
            both = served, classifier.module(images)
        right[name] = [(each.argmax(1).numpy() == labels)[32:].mean() for each in both]
    assert right["clean"][0] == right["clean"][1]
    assert right["dim"][0] > right["dim"][1] + 0.15
