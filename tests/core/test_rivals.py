"""NEO, T3A, PEA, SPA and PeTTA, against hand-worked values and plain loops."""

import copy
import math
import pickle
from functools import partial

import pytest
import timm
import torch
import torchvision
import transformers
from hypothesis import given
from hypothesis import strategies as st
from nets import SOURCE, Net, adapt, batches, make, run
from torch import nn, tensor
from torch.nn import functional
from torch.testing import assert_close

from staysharp.errors import ModelError, OptionError
from staysharp.model.network import Inputs
from staysharp.model.outputs import logits_of
from staysharp.parts import alignment
from staysharp.parts.deterioration import bootstrapping_loss, drop_low_frequencies
from staysharp.parts.step import Step

CORRECTIONS = ["neo", "t3a", "pea"]
RIVALS = [*CORRECTIONS, "spa", "petta"]
close = partial(assert_close, atol=2e-3, rtol=1e-3)


def linear(weight, bias=None):
    layer = nn.Linear(len(weight[0]), len(weight), bias=bias is not None)
    layer.load_state_dict({"weight": tensor(weight)} | ({"bias": tensor(bias)} if bias else {}))
    return layer


def step_on(adapter, images):
    engine, inputs = adapter._engine, Inputs(images)
    engine.network.meet(inputs)
    return Step(engine.network, engine.student, engine.recipe.statistics, inputs, engine.normalization, False)


def recipe(adapter):
    return adapter._engine.recipe


@pytest.mark.parametrize(
    ("options", "first", "second"),
    [
        ({}, [[1.8, 3.4], [3.8, 7.4]], [[5.32, -0.54]]),  # m = (0.2, 0.3), then (0.68, 0.27)
        ({"cumulative": True}, [[0.0, -2.0], [2.0, 2.0]], [[3.0, -4.0]]),  # m = (2, 3), then (3, 2)
    ],
)
def test_neo_subtracts_the_running_mean(options, first, second):
    adapter = adapt("neo", nn.Sequential(linear([[1.0, 0], [0, 2]], [1.0, 0])), **options)
    close(adapter(tensor([[1.0, 2], [3, 4]])), tensor(first))
    close(adapter(tensor([[5.0, 0]])), tensor(second))


def test_t3a_keeps_the_surest_features_of_each_class():
    adapter = adapt("t3a", nn.Sequential(linear([[1.0, 0], [0, 1]])), supports=2)
    features = tensor([[12.0, 5], [8, 6], [0.3, 0.4]])
    output = adapter(features)
    # Class 0 drops its row, whose margin of 1 is below 7 and 2. Class 1 has room for both.
    first, second = functional.normalize(tensor([[12 / 13 + 0.8, 5 / 13 + 0.6], [0.6, 1.8]]))
    margins, expected = output[:, 0] - output[:, 1], features @ (first - second)
    close(margins / margins.norm(), expected / expected.norm())
    close(margins.abs().sigmoid().mean(), tensor([7, 2, 0.1]).sigmoid().mean())
    assert output.argmax(1).tolist() == [0, 0, 1]


def test_pea_whitens_and_colours_by_hand():
    x = tensor([[3.0, 1, 7], [-1, 1, 7], [1, 2, 9], [1, 0, 5]])
    mean, covariance = alignment.gaussian(x, 2)
    close(mean, tensor([[[1.0, 1]], [[7, 0]]]))
    close(covariance, tensor([[[2.0, 0], [0, 0.5]], [[2, 0], [0, 0]]]))
    close(alignment.power(tensor([[[5.0, 4], [4, 5]]]), 0.5), tensor([[[2.0, 1], [1, 2]]]))
    matrix = alignment.power(covariance, -0.5) * math.sqrt(2)
    close(
        alignment.mapped(matrix, -mean @ matrix, x), tensor([[2.0, 0, 0], [-2, 0, 0], [0, 2, 2], [0, -2, -2]])
    )


@given(cut=st.integers(1, 11), size=st.integers(1, 5))
def test_pooled_parts_have_the_statistics_of_the_whole(cut, size):
    x = torch.randn(12, 5, generator=torch.Generator().manual_seed(0))
    parts = alignment.gaussian(x[:cut], size), alignment.gaussian(x[cut:], size)
    close(alignment.pooled(*parts, 1 - cut / 12), alignment.gaussian(x, size))


def test_pea_equals_a_plain_loop_over_the_blocks():
    def unit():
        return nn.Sequential(nn.Conv2d(3, 6, 1), nn.BatchNorm2d(6), nn.Tanh(), nn.Conv2d(6, 3, 3, padding=1))

    def rows(x):
        return x.movedim(1, -1).flatten(0, 2)

    def root(x, exponent):
        values, vectors = torch.linalg.eigh(rows(x).T.cov(correction=0) + 1e-5 * torch.eye(3))
        return vectors @ values.pow(exponent).diag() @ vectors.T

    def gap(a, b):
        return a.mean(0).dist(b.mean(0)) + a.var(0, correction=0).dist(b.var(0, correction=0))

    model = make(lambda: nn.Sequential(unit(), unit(), unit(), nn.Flatten(), nn.Linear(192, 5)))
    x = images = 2 * batches(1, shift=1.0)[0]
    with torch.no_grad():
        clean = [model[:depth](torch.cat([batch for batch, _ in SOURCE])) for depth in (1, 2, 3)]
        gaps = torch.stack([gap(rows(model[: i + 1](images)), rows(clean[i])) for i in range(3)])
        for block, source, w in zip(
            model, clean, (gaps - gaps.min()) / (gaps.max() - gaps.min()), strict=False
        ):
            x = block(x)
            y = (x.movedim(1, -1) - rows(x).mean(0)) @ root(x, -0.5) @ root(source, 0.5) + rows(source).mean(
                0
            )
            x = x.lerp(y.movedim(-1, 1), w)
        close(adapt("pea", model)(images), model[3:](x))


def test_pea_follows_slowly_and_restarts_on_a_jump():
    def after(mean, seen):
        target = (tensor([[[0.0]]]), tensor([[[1.0]]])), seen, 0.1
        x = tensor([mean - 1, mean + 1]).view(2, 1, 1, 1)
        (mean, covariance), *rest = alignment.BlockAlignment()._follow(target, x, 1, 2)
        return [float(mean), float(covariance), *rest]

    assert after(0.3, 64) == pytest.approx([0.006, 1 + 0.02 * 0.98 * 0.09, 66, 0.14])
    assert after(0.5, 64) == pytest.approx([0.5, 1, 2, 0.18])  # 0.5 > 2.5 × 0.18
    assert after(0.5, 6) == pytest.approx([0.125, 1 + 0.25 * 0.75 * 0.25, 8, 0.18])


@pytest.mark.parametrize(("jump", "restarts"), [(0.0, True), (None, False)])
def test_pea_forgets_after_a_jump_in_entropy(jump, restarts):
    adapter, images = adapt("pea", entropy_jump=jump), batches(1)[0]
    adapter(images)
    recipe(adapter).readout.usual_entropy -= 0.5  # under the 0.5·√(64/16) of a batch of 16
    adapter(images.flip(0))
    assert (not recipe(adapter).readout.targets) == restarts


def hugging_face_vit():
    config = transformers.ViTConfig(
        hidden_size=16,
        num_hidden_layers=3,
        num_attention_heads=2,
        intermediate_size=16,
        image_size=32,
        patch_size=8,
    )
    return transformers.ViTForImageClassification(config)


def hugging_face_convnext():
    config = transformers.ConvNextConfig(num_channels=1, num_stages=2, hidden_sizes=[8, 16], depths=[1, 2])
    return transformers.ConvNextForImageClassification(config)


FAMILIES = {  # the model, its channels, and its blocks' count and channel axis
    "resnet": (partial(timm.create_model, "test_resnet", in_chans=1), 1, 4, 1),
    "mobilenet": (partial(torchvision.models.mobilenet_v3_small, num_classes=2, width_mult=0.25), 3, 11, 1),
    "convnext": (partial(timm.models.ConvNeXt, depths=(1, 1, 2, 1), dims=(8, 8, 16, 16)), 3, 5, 1),
    "vit": (partial(timm.models.VisionTransformer, 32, 8, embed_dim=16, depth=3, num_heads=2), 3, 3, -1),
    "torchvision vit": (partial(torchvision.models.VisionTransformer, 32, 8, 3, 2, 16, 16), 3, 3, -1),
    "swin": (partial(torchvision.models.SwinTransformer, [4, 4], 8, [1, 2], [2, 2], [4, 4]), 3, 3, -1),
    "hugging face vit": (hugging_face_vit, 3, 3, -1),
    "hugging face convnext": (hugging_face_convnext, 1, 3, 1),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_of_models_is_served(family):
    build, channels, count, axis = FAMILIES[family]
    source, *stream = [images[:, :channels] for images in batches(3, size=4, side=32)]
    model = make(build)
    for method in RIVALS:
        options = {"capacity": 4} if method == "petta" else {}
        adapter = adapt(method, model, source_data=source, **options)
        for images in (stream[0][:1], stream[1]):
            assert logits_of(adapter(images)).isfinite().all()
            assert not adapter.last_step.skipped
        assert not any(m._forward_hooks for m in adapter._engine.network.working.modules())
        if method == "pea":
            blocks = [(block["site"][1], block["class_token"]) for block in recipe(adapter).readout.blocks]
            assert blocks == [(axis, "vit" in family)] * count


@pytest.mark.parametrize("method", CORRECTIONS)
def test_exports_and_skipped_frames_have_the_correction(method, tmp_path):
    model = make()
    model.fc.bias = None
    adapter, loaded, stream = adapt(method, model), adapt(method, model), batches(3, shift=1.0)
    output = run(adapter, stream)[-16:]
    adapter.save(tmp_path / "state")
    loaded.load(tmp_path / "state")
    exported = pickle.loads(pickle.dumps(loaded.export()))
    close(exported(stream[-1]), output)
    assert not torch.allclose(model(stream[-1]), output, atol=0.1)
    blank = torch.ones(2, 3, 8, 8)
    close(adapter(blank), exported(blank))
    assert model.fc.bias is None


class TwoFromOne(Net):
    def forward(self, images):
        logit = super().forward(images)
        return torch.cat([torch.zeros_like(logit), logit], 1)


def pooled_convolution():
    return nn.Sequential(nn.BatchNorm2d(3), nn.Conv2d(3, 5, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())


@pytest.mark.parametrize(
    ("method", "model", "cause"),
    [
        *((method, pooled_convolution, "Sequential ends in neither") for method in ("neo", "t3a", "spa")),
        ("pea", pooled_convolution, "Sequential has fewer than two"),
        ("t3a", partial(TwoFromOne, classes=1), "TwoFromOne has 1 rows there and 2 classes"),
    ],
)
def test_a_model_that_cannot_be_served_is_refused_by_name(method, model, cause):
    with pytest.raises(ModelError, match=f"'{method}'.*{cause}"):
        adapt(method, make(model))(batches(1)[0])


@pytest.mark.parametrize("method", ["pea", "petta"])
def test_missing_source_data_is_named(method):
    with pytest.raises(OptionError, match=f"'{method}' needs source data"):
        adapt(method, source_data=None)


def test_spa_learns_only_from_the_more_confident_view():
    clean, damaged = tensor([[0.8, 0.2], [0.6, 0.4]]).log(), tensor([[0.5, 0.5], [0.1, 0.9]]).log()
    assert bootstrapping_loss(clean, damaged) == pytest.approx(0.8 * math.log(1.6) + 0.2 * math.log(0.4))
    assert bootstrapping_loss(clean[1:], damaged[1:]) == 0


@given(height=st.integers(5, 33), width=st.integers(5, 33))
def test_spa_drops_whole_low_frequencies_and_no_others(height, width):
    generator = torch.Generator().manual_seed(0)
    images = torch.randn(200, 1, height, width, generator=generator, dtype=torch.float64)
    gain = (torch.fft.fft2(drop_low_frequencies(images, 0.2, generator)) / torch.fft.fft2(images)).abs()
    rows, columns = ((torch.fft.fftfreq(side) * side).round().abs() <= side // 10 for side in (height, width))
    low = rows[:, None] & columns
    assert_close(gain, gain.round())
    assert gain[..., ~low].round().eq(1).all()
    assert gain[..., low].mean() == pytest.approx(0.8, abs=0.1)


def test_spa_takes_one_step_at_each_published_rate():
    """In smaller images some views lose no frequency, and rounding decides which of two equals is surer."""
    model, [images] = make(Net, timm.layers.LayerNorm2d), batches(1, side=20)
    adapter = adapt("spa", model, normalization=(0.5, 0.5))
    step = step_on(adapter, images)
    masked = recipe(adapter).objectives[0].damage.views(step)[0]
    step = step_on(adapter, images)
    drop_low_frequencies(images, 0.2, step.generator)  # the draws that come before the noise
    noise = torch.randn(3, 20, 20, generator=step.generator)
    twin, predictor = copy.deepcopy(model), torch.eye(32, requires_grad=True)
    a = torch.full((14, 14), math.sqrt(0.4), requires_grad=True)
    ratio = functional.interpolate(a.square()[None, None], 20)
    views = masked, ((1 - ratio) * images + ratio * noise).clamp(-1, 1)
    sum(bootstrapping_loss(twin(images), twin.fc(twin.features(v) @ predictor.T)) for v in views).backward()
    adapter(images)
    objective, raised = recipe(adapter).objectives[0], a + a.grad
    assert_close(adapter.export().bn1.weight, twin.bn1.weight - 0.01 * twin.bn1.weight.grad)
    assert_close(objective.predictor, predictor - 0.05 * predictor.grad)
    assert_close(objective.damage.amplitudes, (raised * (0.4 / raised.square().mean()).sqrt()).clamp(-1, 1))


def test_petta_measures_drift_in_source_variances():
    """Class 0 has mean (4, 0) and variances (12/11, 12/11) on the source, and class 1 has no image."""
    model = nn.Sequential(nn.BatchNorm1d(2, eps=0), linear([[1.0, 0], [0, 1]]))
    adapter = adapt("petta", model, source_data=tensor([[3.0, 1], [5, -1]]).repeat(6, 1), capacity=64)
    images = tensor([[14.0, 0], [34, 0], [0, 9]])
    adapter(images)
    assert adapter.last_step.signals["drift"] == 0
    adapter(images)  # the mean has moved by 0.05 × (20, 0)
    assert adapter.last_step.signals["drift"] == pytest.approx(1 - math.exp(-11 / 24), abs=1e-5)


def test_petta_pools_the_variance_of_classes_with_few_images():
    model = nn.Sequential(nn.BatchNorm1d(2, eps=0), linear([[1.0, 0], [0, 1]]))
    teacher = recipe(adapt("petta", model, source_data=tensor([[2.0, 0], [4, 0], [0, 3]]))).readout.teacher
    close(teacher.source_variances, tensor([[(2 + 8 / 3) / 2, (0 + 2) / 2]] * 2))


def test_petta_slows_the_teacher_and_pulls_the_student_as_it_drifts():
    adapter = adapt(
        "petta", nn.Sequential(nn.BatchNorm1d(2), linear([[1.0, 0], [0, 1]])), source_data=torch.eye(2)
    )
    step = step_on(adapter, torch.eye(2))
    teacher = recipe(adapter).readout.teacher
    step.student.weights, teacher.drift = tensor([2.0, 0, 0, 0]), 0.25
    # The scales' cosine with (1, 1) has the gradient (0, 1/√8), and is one of two.
    close(recipe(adapter).penalties[0].pull(step), -10 * 0.25 * tensor([0, 8**-0.5, 0, 0]) / 2)
    teacher.updated(step)
    assert_close(teacher.weights, tensor([1.00075, 0.99925, 0, 0]))


@pytest.mark.parametrize("small", [True, False])
def test_pettas_loss_is_self_training_plus_the_anchor(small):
    adapter = adapt(
        "petta", nn.Sequential(nn.BatchNorm1d(2), linear([[1.0, 0], [0, 1]])), source_data=torch.eye(2)
    )
    step = step_on(adapter, tensor([[math.log(3), 0]]))
    step.student.small, objective = small, recipe(adapter).objectives[0]
    objective.augmentation = lambda _, images: 0 * images
    # The teacher, the anchor and the student give (¾, ¼), and the student on the view (½, ½).
    entropy, backwards = 0.75 * math.log(4 / 3) + 0.25 * math.log(4), math.log(16 / 3) / 2
    own = entropy / 2 + (math.log(2) + backwards) / 4 if small else math.log(2)
    assert objective.loss(step) == pytest.approx(own + math.log(2), abs=1e-4)
