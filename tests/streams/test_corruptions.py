import csv
import io
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from staysharp import zoo
from staysharp.errors import InputError, OptionError
from staysharp.streams.corruptions import EXTRA, STANDARD, corrupt, filters, jpeg_round_trip
from staysharp.streams.corruptions.blur import glass_sources
from staysharp.streams.corruptions.spatter import canny, distance_to

NAMES = STANDARD + EXTRA
RANDOM = {"glass_blur", "motion_blur", "snow", "frost", "fog", "elastic_transform", "spatter"}
RANDOM |= {name for name in NAMES if name.endswith("_noise")}


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def run(images, name, severity, seed=0, **options):
    return corrupt(images, name, severity, generator=seeded(seed), **options)


def pictures(count=2, height=32, width=32):
    return torch.randint(256, (count, 3, height, width), generator=seeded(1), dtype=torch.uint8)


def flat(colour, side=32, count=1):
    return torch.tensor(colour, dtype=torch.uint8).view(1, 3, 1, 1).expand(count, 3, side, side)


def with_pillow(images, change):
    changed = [np.array(change(Image.fromarray(image.permute(1, 2, 0).numpy()))) for image in images]
    return torch.from_numpy(np.stack(changed)).permute(0, 3, 1, 2)


@pytest.fixture(scope="module")
def reference(shared):
    with (shared / "reference/corruptions.csv").open(newline="") as file:
        return {(row["data"], row["corruption"], int(row["severity"])): row for row in csv.DictReader(file)}


@pytest.fixture(scope="module")
def cifar(shared):
    def first_images(data):
        with np.load(shared / f"data/{data}_test.npz") as file:
            return torch.tensor(file["images"][:2000]).permute(0, 3, 1, 2), torch.tensor(
                file["labels"][:2000]
            )

    return {data: first_images(data) for data in ("cifar10", "cifar100")}


@pytest.mark.parametrize("name", NAMES)
def test_pixels_change_as_much_as_under_the_original_generator(name, reference, cifar):
    for data, severity in [("cifar10", 3), ("cifar10", 5), ("cifar100", 5)]:
        images, _ = cifar[data]
        change = (run(images, name, severity).float() - images).abs().mean().item()
        expected = float(reference[data, name, severity]["mean_abs_change"])
        assert change == pytest.approx(expected, rel=0.03 if name in RANDOM else 0.012)


@pytest.mark.parametrize(("name", "severity"), [("glass_blur", 5), ("frost", 5), ("spatter", 3)])
def test_a_frozen_network_suffers_as_under_the_original_generator(name, severity, reference, cifar, shared):
    classifier = zoo.load("cifar10-resnet20", shared / "data/models/cifar10_resnet20.safetensors")
    images, labels = cifar["cifar10"]
    with torch.inference_mode():
        batches = classifier.preprocessing.normalize(run(images, name, severity)).split(100)
        classes = torch.cat([classifier.module(batch).argmax(1) for batch in batches])
    expected = float(reference["cifar10", name, severity]["frozen_accuracy"])
    accuracy = 100 * (classes == labels).float().mean().item()
    assert accuracy == pytest.approx(expected, abs=6 if name == "frost" else 3)


@pytest.mark.parametrize("name", NAMES)
@given(
    height=st.integers(1, 70),
    width=st.integers(1, 70),
    severity=st.floats(0, 5),
    constants=st.sampled_from(["cifar", "imagenet"]),
)
def test_any_size_and_severity_is_repeatable_and_touches_nothing_else(
    name, height, width, severity, constants
):
    images, global_state = pictures(2, height, width), torch.get_rng_state()
    result = run(images, name, severity, constants=constants)
    assert (result.shape, result.dtype) == (images.shape, torch.uint8)
    assert torch.equal(result, run(images, name, severity, constants=constants))
    assert torch.equal(images, pictures(2, height, width))
    assert torch.equal(global_state, torch.get_rng_state())


@pytest.mark.parametrize("name", NAMES)
def test_draws_are_new_for_every_image_of_a_large_batch(name):
    images = pictures(1, 224, 224).expand(9, -1, -1, -1)
    result = run(images, name, 5)
    assert not torch.equal(result[0], images[0])
    spread = [(result[0].float() - other).abs().mean().item() for other in result[1:]]
    assert min(spread) > 0.1 if name in RANDOM else max(spread) < 0.01


@pytest.mark.parametrize("name", [name for name in NAMES if name not in {"jpeg_compression", "glass_blur"}])
@pytest.mark.parametrize("constants", ["cifar", "imagenet"])
def test_a_corruption_fades_towards_severity_zero(name, constants):
    ramp = torch.arange(64, 192, 2, dtype=torch.uint8)
    images = torch.stack([ramp.expand(64, -1), ramp.expand(64, -1).T, ramp.flip(0).expand(64, -1)])[None]
    assert run(images, name, 0, constants=constants) is images
    assert (run(images, name, 0.001, constants=constants).float() - images).abs().mean() < 2


@pytest.mark.parametrize(
    ("name", "severity", "side", "before", "after"),
    [
        ("brightness", 2, 224, (100, 50, 0), (151, 75, 0)),  # value 100 + 0.2 * 255
        ("brightness", 2, 64, (0, 0, 0), (25, 25, 25)),  # CIFAR's constants, up to this side
        ("brightness", 2.5, 65, (0, 0, 0), (63, 63, 63)),  # halfway from 0.2 to 0.3
        ("brightness", 5, 224, (204, 102, 0), (255, 127, 0)),
        ("saturate", 3, 224, (200, 175, 150), (200, 150, 100)),
        ("saturate", 5, 224, (100, 100, 100), (100, 80, 80)),
        ("defocus_blur", 2, 224, (100, 200, 255), (100, 200, 255)),
        ("defocus_blur", 4, 224, (100, 200, 255), (101, 202, 255)),  # the kernel sums to 1.013
        ("fog", 5, 224, (0, 0, 0), (0, 0, 0)),
    ],
)
def test_hand_worked_colours(name, severity, side, before, after):
    assert torch.equal(run(flat(before, side), name, severity), flat(after, side))


def test_shot_noise_counts_photons():
    result = run(flat((85, 85, 85), 224), "shot_noise", 5)  # Poisson(1) photons, worth 85 each
    shares = [(result == level).float().mean().item() for level in (0, 85, 170, 255)]
    assert shares == pytest.approx([1 / math.e, 1 / math.e, 0.5 / math.e, 1 - 2.5 / math.e], abs=0.005)


@pytest.mark.parametrize(("severity", "small"), [(1, (134, 60)), (5, (56, 25))])
def test_pixelate_is_pillows_box_filter(severity, small):
    images, box = pictures(2, 100, 224), Image.Resampling.BOX
    expected = with_pillow(images, lambda image: image.resize(small, box).resize(image.size, box))
    assert torch.equal(run(images, "pixelate", severity), expected)


def test_jpeg_is_pillows():
    def stored(image):
        file = io.BytesIO()
        image.save(file, "JPEG", quality=85)
        return Image.open(file)

    images = pictures().contiguous(memory_format=torch.channels_last)
    assert torch.equal(jpeg_round_trip(images), with_pillow(pictures(), stored))
    assert torch.equal(images, pictures())


@given(distance=st.integers(1, 4), height=st.integers(9, 20), width=st.integers(9, 20))
def test_glass_matches_the_pixel_by_pixel_loop(distance, height, width):
    shape = (2, 1, height - 2 * distance, width - 2 * distance)
    offsets = torch.randint(-distance, distance, shape, generator=seeded())
    expected = np.arange(height * width).reshape(height, width)
    for row in range(height - distance, distance, -1):
        for column in range(width - distance, distance, -1):
            down, right = offsets[:, 0, row - distance - 1, column - distance - 1].tolist()
            expected[row, column] = expected[row + down, column + right]
    assert glass_sources(offsets, distance, height, width).tolist() == [expected.flatten().tolist()]


def test_a_streak_reads_to_one_side_at_each_images_own_angle():
    dots = torch.zeros(2, 1, 5, 5)
    dots[:, :, 2, 2] = 255
    expected = torch.zeros_like(dots)
    expected[0, 0, 2, :3] = torch.tensor([20, 89, 146])  # 255 * (e^-2, e^-0.5, 1) / 1.742
    expected[1, 0, 2:, 2] = torch.tensor([146, 89, 20])
    assert torch.equal(filters.streak(dots, 1, 1, torch.tensor([0.0, -90.0])), expected)


@pytest.mark.parametrize(("border", "mode"), [("repeat", "edge"), ("mirror", "reflect"), ("symmetric",) * 2])
def test_borders_continue_as_numpy_pads(border, mode):
    assert filters.fold(torch.arange(-9, 13), 4, border).tolist() == np.pad(np.arange(4), 9, mode).tolist()


def test_canny_keeps_a_weak_edge_only_where_it_joins_a_strong_one():
    layers = torch.zeros(2, 1, 30, 8)
    layers[0, 0, :, 4:] = 20  # a gradient of 80
    layers[1, 0, :, 4:] = torch.arange(49, 19, -1)[:, None]  # from 196 down to 80
    edges = canny(layers, 50, 150)
    assert not edges[0].any()
    assert edges[1, 0].nonzero().tolist() == [[row, 4] for row in range(30)]


def test_distance_is_euclidean_up_to_the_limit():
    marks = torch.zeros(1, 1, 6, 30, dtype=torch.bool)
    marks[0, 0, 1, 2] = True
    expected = torch.hypot(torch.arange(6.0)[:, None] - 1, torch.arange(30.0) - 2).clamp(max=20)
    torch.testing.assert_close(distance_to(marks, 20)[0, 0], expected)


@pytest.mark.parametrize(
    ("images", "name", "severity", "constants", "error", "message"),
    [
        (pictures(), "gausian_noise", 1, None, OptionError, "Try: gaussian_noise"),
        (pictures(), "fog", 5.5, None, OptionError, "from 0 to 5"),
        (pictures(), "fog", math.nan, None, OptionError, "from 0 to 5"),
        (pictures(), "fog", 1, "mnist", OptionError, "cifar, imagenet"),
        (pictures().float(), "fog", 1, None, InputError, "float32"),
        (pictures().permute(0, 2, 3, 1), "fog", 1, None, InputError, "2, 32, 32, 3"),
    ],
)
def test_bad_input_is_named(images, name, severity, constants, error, message):
    with pytest.raises(error, match=message):
        run(images, name, severity, constants=constants)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("severity", [3, 5])
def test_a_gpu_gives_the_same_distribution(name, severity):
    images = pictures(1024)
    result = run(images.cuda(), name, severity)
    assert result.is_cuda
    changes = [(each.float() - images).abs().mean() for each in (result.cpu(), run(images, name, severity))]
    torch.testing.assert_close(*changes, rtol=0.05, atol=0.1)
