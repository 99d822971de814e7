import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import islice, pairwise

import pytest
import torch
from streams.stream_kit import contents, labels_of, model, numbers, pixels, write_npz

from staysharp import zoo
from staysharp.errors import StateError
from staysharp.streams import open_stream, walk
from staysharp.streams.calibration import target_accuracy


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("STAYSHARP_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def data(tmp_path):
    return write_npz(tmp_path, 200)


def short(data, classifier, **options):
    return open_stream("ccc", data, classifier, **{"speed": 4, "images": 32, "batch_size": 8, **options})


def frozen_accuracy(stream, classifier):
    with torch.no_grad():
        hits = [
            classifier.module(classifier.preprocessing.normalize(b.images)).argmax(1) == b.labels
            for b in stream
        ]
    return 100 * torch.cat(hits).float().mean().item()


def test_targets_are_the_published_ones_for_resnet50_and_scale_for_others():
    assert [target_accuracy(b, 76.13, 1000) for b in (40, 20, 0)] == pytest.approx([40, 20, 0])
    assert target_accuracy(40, 100, 2) == pytest.approx(50 + 50 * 39.9 / 76.03)
    assert 10 < target_accuracy(20, 15, 10) < target_accuracy(40, 15, 10) < 15


def test_hard_walks_the_published_edge_without_calibrating(data, cache):
    classifier = model()
    cells = list(islice(short(data, classifier, difficulty="hard").segments[0].cells(0), 400))
    path = [(5, step / 4) for step in range(20)] + [(5 - step / 4, 5) for step in range(20)]
    assert [(first[1], second[1]) for (first, second), _ in cells] == path * 10
    pairs = [(first[0], second[0]) for (first, second), _ in cells[::40]]
    assert all(before[1] == after[0] != after[1] for before, after in pairwise(pairs))
    assert {name for pair in pairs for name in pair} == set(walk.POOLS["hard"])
    assert [dominant for _, dominant in cells[:40]] == [pairs[0][0]] * 20 + [pairs[0][1]] * 20
    assert classifier.module.seen <= 2  # counting the classes
    assert not cache.exists()


def test_a_cell_repeats_no_picture_until_it_must(data, monkeypatch):
    monkeypatch.setattr(walk, "degrade", lambda images, *_: images)
    stream = short(data, model(), difficulty="hard", speed=300, images=500)
    shown = numbers(stream)
    assert sorted(shown[:200]) == sorted(shown[300:]) == list(range(200))
    assert shown[:200] != shown[300:]
    assert labels_of(stream) == [number % 4 for number in shown]


def test_large_images_are_cropped_at_random(tmp_path, monkeypatch):
    monkeypatch.setattr(walk, "degrade", lambda images, *_: images)
    images = pixels(short(write_npz(tmp_path, 1, side=72), model(side=72), difficulty="hard"))
    assert (images.shape, images.dtype) == ((32, 3, 72, 72), torch.uint8)
    assert len(images.flatten(1).unique(dim=0)) == 32


def test_calibration_holds_the_target_where_it_can_be_reached(data, monkeypatch):
    classifier = model()
    for difficulty, target in (("easy", 64.4), ("medium", 44.6)):
        monkeypatch.setitem(walk.POOLS, difficulty, ["gaussian_noise", "shot_noise"])
        stream = short(data, classifier, difficulty=difficulty, speed=50, images=2000, batch_size=500)
        assert frozen_accuracy(stream, classifier) == pytest.approx(target, abs=7)


def test_a_warm_cache_saves_the_work_and_changes_nothing(data, cache, monkeypatch):
    cold, warm = model(), model()
    stream = short(data, cold, images=200)
    assert cold.module.seen <= 2  # counting the classes
    expected = contents(stream)
    assert contents(short(data, warm, images=200)) == expected
    assert warm.module.seen <= 2  # counting the classes
    assert cold.module.seen > 1000
    monkeypatch.setenv("STAYSHARP_CACHE", str(cache / "other"))
    assert contents(short(data, model(), images=200).batches(22)) == expected[22:]


def test_calibration_is_small_next_to_the_stream_and_local_to_its_start(data):
    classifier = model()
    stream = open_stream("ccc", data, classifier)
    list(islice(stream.segments[0].cells(0), 50))
    assert 0 < classifier.module.seen < 0.1 * 50_000
    classifier.module.seen = 0
    next(stream.batches(100_000))
    assert 0 < classifier.module.seen <= 768


def test_the_cache_is_keyed_by_weights_data_and_preprocessing(data, cache, tmp_path):
    other_weights, other_input = model(), model()
    other_weights.module.pictures += 0.01
    other_input.preprocessing = replace(other_input.preprocessing, mean=(0.5, 0.5, 0.5))
    for classifier in (model(), model(), other_weights, other_input):
        list(short(data, classifier, images=1))
    list(short(write_npz(tmp_path, 100), model(), images=1))
    assert len(list(cache.glob("*/*"))) == 4


def test_concurrent_workers_agree(data, cache):
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda _: contents(short(data, model())), range(3)))
    assert results == [contents(short(data, model()))] * 3
    assert not list(cache.rglob("*.partial"))


def test_a_damaged_or_unwritable_cache_is_survived_and_a_newer_one_refused(data, cache, monkeypatch):
    expected = contents(short(data, model()))
    files = list(cache.rglob("*.json"))
    for file in files:
        file.write_text("{")
    assert contents(short(data, model())) == expected
    for file in files:
        file.write_text(json.dumps({"version": 99, "value": 1}))
    with pytest.raises(StateError, match="newer"):
        list(short(data, model()))
    monkeypatch.setenv("STAYSHARP_CACHE", str(data))
    with pytest.warns(UserWarning, match="STAYSHARP_CACHE"):
        assert contents(short(data, model())) == expected


def test_easy_holds_a_real_model_near_its_target(shared):
    classifier = zoo.load("cifar10-resnet20", shared / "data/models/cifar10_resnet20.safetensors")
    stream = short(shared / "data/cifar10_test.npz", classifier, difficulty="easy", speed=32, images=352)
    assert frozen_accuracy(stream, classifier) == pytest.approx(target_accuracy(40, 92.6, 10), abs=8)
