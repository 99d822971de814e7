"""Models that are awkward to adapt."""

import copy
import threading
from collections import namedtuple
from functools import partial

import pytest
import timm
import torch
import torchvision
import transformers
from nets import Net, adapt, batches, make, run
from torch import nn

import staysharp
from staysharp.errors import InputError, ModelError, OptionError
from staysharp.model import lean, network
from staysharp.model.outputs import logits_of
from staysharp.model.precision import uses_bfloat16
from staysharp.model.weights import TRAINS
from staysharp.parts.losses import entropy

STREAM = batches(3)
SGD = partial(torch.optim.SGD, lr=0.05, momentum=0.9)


def plain_tent(model, stream):
    """The papers' loop, as an independent answer."""
    model = copy.deepcopy(model).requires_grad_(False)
    for layer in model.modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            layer.training = True
        if isinstance(layer, nn.modules.batchnorm._BatchNorm | nn.GroupNorm | nn.LayerNorm):
            layer.requires_grad_(True)
    optimizer, outputs = SGD([p for p in model.parameters() if p.requires_grad]), []
    for images in stream:
        outputs.append(logits_of(model(images)))
        entropy(outputs[-1]).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.cat(outputs).detach()


class Flipped(nn.BatchNorm1d):
    """Does something before and after normalizing."""

    def forward(self, x):
        return super().forward(x.flip(1).flatten(2)).view(x.shape).tanh()


class Volume(nn.Sequential):
    def __init__(self, channels):
        super().__init__(nn.Unflatten(2, (1, -1)), nn.BatchNorm3d(channels), nn.Flatten(2, 3))


class Viewed(Net):
    """Fails in channels-last."""

    def features(self, images):
        x = self.bn2(self.conv2(self.bn1(self.conv1(images)).relu()))
        return nn.functional.avg_pool2d(x, 4).view(len(x), -1)


class Tapped(Net):
    """Reads a convolution's output twice, so that it cannot be folded."""

    def features(self, images):
        x = self.conv1(images)
        return nn.functional.adaptive_avg_pool2d(self.bn1(x) + x, 2).flatten(1)


class Mixing(Net):
    """Lets the images of a batch see each other, so that it cannot run in chunks."""

    def features(self, images):
        return super().features(images - images.mean(0))


class Branching(Net):
    """Takes another path for some data."""

    def features(self, images):
        x = self.conv1(images)
        return nn.functional.adaptive_avg_pool2d(
            self.bn1(x) if images.min() >= 0 else self.bn2(x), 2
        ).flatten(1)


class InPlace(Net):
    def forward(self, images):
        return super().forward(images.mul_(2))


def hugging_face():
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], num_labels=5)
    return transformers.ResNetForImageClassification(config)


MODELS = {
    "batch norm": Net,
    "synchronized": partial(Net, nn.SyncBatchNorm),
    "with activation": partial(Net, timm.layers.BatchNormAct2d),
    "own subclass": partial(Net, Flipped),
    "three dimensions": partial(Net, Volume),
    "no stored statistics": partial(Net, partial(nn.BatchNorm2d, track_running_stats=False)),
    "group norm": partial(Net, partial(nn.GroupNorm, 2)),
    "layer norm": partial(Net, timm.layers.LayerNorm2d),
    "transformer": partial(
        timm.models.VisionTransformer, 8, 4, embed_dim=16, depth=1, num_heads=2, num_classes=5
    ),
    "hugging face": hugging_face,
    **{kind.__name__: kind for kind in (Viewed, Tapped, Mixing, Branching, InPlace)},
}


@pytest.mark.parametrize("name", MODELS)
def test_source_and_tent_compute_what_plain_pytorch_does(name, monkeypatch):
    monkeypatch.setattr(network, "CHUNK", 2000)  # so that these small batches take every shortcut
    monkeypatch.setattr(lean, "LARGE", 0)
    model = make(MODELS[name])
    frozen, tent = adapt("source", model), adapt("tent", model, optimizer=SGD)
    torch.testing.assert_close(
        logits_of(frozen(STREAM[0])), logits_of(model(STREAM[0].clone())), atol=1e-4, rtol=0
    )
    outputs = torch.cat([logits_of(tent(images)) for images in STREAM])
    torch.testing.assert_close(outputs, plain_tent(model, copy.deepcopy(STREAM)), atol=1e-3, rtol=0)


def test_an_ordinary_model_gets_every_shortcut():
    adapter = adapt("source")
    adapter(STREAM[0])
    route = adapter._engine.network
    assert route._channels_last
    assert route._separable
    assert {name for name, *_ in route._shared["frozen"][1]} == {"bn1", "bn2"}


@pytest.mark.parametrize("kind", [torchvision.ops.FrozenBatchNorm2d, timm.layers.FrozenBatchNormAct2d])
def test_frozen_batch_norm_adapts_like_the_ordinary_kind(kind):
    model = make(Net, kind)
    twin = make(
        Net, nn.BatchNorm2d if kind is torchvision.ops.FrozenBatchNorm2d else timm.layers.BatchNormAct2d
    )
    twin.load_state_dict(model.state_dict(), strict=False)
    torch.testing.assert_close(adapt("source", model)(STREAM[0]), model(STREAM[0]), atol=1e-4, rtol=0)
    torch.testing.assert_close(
        run(adapt("tent", model, optimizer=SGD), STREAM), plain_tent(twin, STREAM), atol=1e-3, rtol=0
    )


def test_home_made_norm_layers_are_trained():
    class ChannelNorm(nn.Module):
        def __init__(self, channels):
            super().__init__()
            self.gain = nn.Parameter(torch.ones(channels, 1, 1))

        def forward(self, x):
            return self.gain * nn.functional.normalize(x)

    assert adapt("tent", make(Net, ChannelNorm)).parameter_counts()[0] == 16


@pytest.mark.parametrize("method", ["tent", "bn"])
def test_a_model_without_norm_layers_is_refused(method):
    with pytest.raises(ModelError, match="fused on export"):
        adapt(method, make(Net, nn.Identity))


Pair = namedtuple("Pair", "logits features")


class Shaped(Net):
    def forward(self, images, gain=None, *, shape=None):
        features = self.features(images)
        return shape(self.fc(features) * (1 if gain is None else gain), features)


@pytest.mark.parametrize(
    "shape", [Pair, lambda a, b: (a, b), lambda a, b: {"logits": a, "more": [b, "text"]}]
)
def test_structures_and_further_arguments_pass_through(shape):
    adapter, gain = adapt("roid", make(Shaped), consistency=False), torch.ones(16, 1)
    images = STREAM[0].clone()
    images[5] = 0
    output = adapter(images, gain, shape=shape)
    assert type(output) is type(shape(0, 0))
    torch.testing.assert_close(logits_of(output), adapt("roid", consistency=False)(images))
    assert not (output["more"][0] if isinstance(output, dict) else output[1]).requires_grad


def test_hugging_face_inputs_and_outputs():
    output = adapt("tent", make(hugging_face))(pixel_values=STREAM[0], output_hidden_states=True)
    assert isinstance(output, transformers.utils.ModelOutput)
    assert output.logits is output["logits"]
    assert len(output.hidden_states) == 3


def test_features_are_the_classifiers_input_even_with_a_later_head():
    class TwoHeads(Net):
        def __init__(self):
            super().__init__()
            self.later = nn.Linear(5, 5)

        def forward(self, images):
            logits = super().forward(images)
            return logits, self.later(logits)

    model = make(TwoHeads)
    adapter = adapt("source", model)
    adapter(STREAM[0])
    torch.testing.assert_close(adapter.last_step.mean_features, model.features(STREAM[0]).mean(0))


def test_a_masked_class_does_not_stop_the_learning():
    class Masked(Net):
        def forward(self, images):
            return super().forward(images).index_fill(1, torch.tensor([0]), -torch.inf)

    adapter = adapt("tent", make(Masked))
    assert not run(adapter, STREAM).softmax(1)[:, 0].any()
    assert adapter.last_step.updated


def test_probabilities_come_back_as_probabilities():
    outputs = run(adapt("tent", nn.Sequential(make(), nn.Softmax(1))), STREAM)
    torch.testing.assert_close(outputs, run(adapt("tent"), STREAM).softmax(1), atol=1e-4, rtol=0)


def test_boxes_without_scores_are_refused():
    with pytest.raises(ModelError, match="boxes, labels and scores"):
        adapt("tent", make(Shaped))(STREAM[0], shape=lambda a, b: [{"boxes": b}])


def locked():
    model = make()
    model.lock, model.cached = threading.Lock(), model.fc.weight * 2
    model.forward = model.forward
    return model


@pytest.mark.parametrize(
    "wrap", [lambda: nn.DataParallel(make()).cpu(), lambda: torch.compile(make()), locked]
)
def test_wrapped_and_uncopyable_models(wrap):
    assert torch.equal(run(adapt("tent", wrap()), STREAM), run(adapt("tent"), STREAM))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_models_in_other_precisions(dtype):
    adapter = adapt("tent", make().to(dtype))
    outputs = run(adapter, [images.to(dtype) for images in STREAM])
    assert outputs.dtype == adapter.export().fc.weight.dtype == dtype
    torch.testing.assert_close(outputs.float(), run(adapt("tent"), STREAM), atol=0.25, rtol=0)


def test_an_overflow_inside_the_model_stays_in_its_image():
    class Steep(Net):
        def forward(self, images):
            return super().forward(images + (images - 50).exp())

    images = STREAM[0].clone()
    images[2, 0, 0, 0] = 500
    adapter, others = adapt("tent", make(Steep)), torch.arange(16) != 2
    assert torch.equal(adapter(images)[others], adapt("tent", make(Steep))(images[others]))
    assert adapter.last_step.skipped == (2,)
    assert adapter.last_step.updated


@pytest.mark.parametrize("classes", [2, 10, 21_000])
def test_eta_keeps_learning_at_any_class_count(classes):
    model = make(Net, classes=classes)
    model.fc.weight.data *= 3
    adapter = adapt("eta", model)
    run(adapter, batches(10))
    assert adapter.last_step.updated


def test_a_filter_that_passes_nothing_costs_no_backward_pass_and_is_not_silent(monkeypatch):
    adapter = adapt("eta", redundancy_margin=0)
    adapter(STREAM[0])
    monkeypatch.delattr(torch.autograd, "grad")
    with pytest.warns(UserWarning, match="not learning"):
        run(adapter, batches(20))
    assert not adapter.last_step.updated


@pytest.mark.parametrize(
    ("images", "cause"),
    [
        (STREAM[0].byte(), "uint8"),
        (STREAM[0].sigmoid() * 255, "0 to 255"),
        (STREAM[0].permute(0, 2, 3, 1), "channels last"),
        (STREAM[0].numpy(), "NumPy"),
        (STREAM[0][0], "batch or channel dimension"),
        ([STREAM[0]], "not a list"),
    ],
)
def test_wrong_input_is_named_and_harmless(images, cause):
    adapter = adapt("tent")
    with pytest.raises(InputError, match=cause):
        adapter(images)
    assert torch.equal(run(adapter, STREAM), run(adapt("tent"), STREAM))


def test_large_values_are_sound_where_all_images_have_them():
    assert adapt("tent")(STREAM[0] * 30_000).isfinite().all()


def test_a_model_that_takes_raw_pixels_can_say_so():
    assert adapt("tent", normalization=(0, 1 / 255))(STREAM[0].sigmoid() * 255).isfinite().all()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"method": "tnet"}, "Try: tent"),
        ({"reset": "dds"}, "Try: dss"),
        ({"method": "eta", "redundancy_margn": 1}, "Try: redundancy_margin"),
        ({"method": "tent", "lr": -1}, "lr must be a number"),
        ({"method": "roid", "consistency": "no"}, "true or false"),
        ({"precision": "half"}, "no precision"),
        ({"optimizer": "sgd"}, "function from parameters"),
        ({"normalization": (0.5, 0)}, "positive deviation"),
        ({"method": "eata"}, "source_data="),
        ({"method": "eata", "source_data": []}, "source_data="),
        ({"method": "sata", "source_data": STREAM}, r"\(images, labels\)"),
    ],
)
def test_wrong_options_are_named(options, cause):
    with pytest.raises(OptionError, match=cause):
        staysharp.adapt(make(), **options)


@pytest.mark.parametrize(
    ("side", "classes", "expected"), [(32, 10, "Adam"), (96, 10, "SGD"), (32, 1000, "SGD")]
)
def test_the_default_optimizer_follows_the_task(side, classes, expected):
    model, stream = make(Net, classes=classes), batches(2, 4, side)
    by_hand = partial(torch.optim.Adam, lr=1e-3) if expected == "Adam" else partial(SGD, lr=2.5e-4)
    assert torch.equal(
        run(adapt("tent", model), stream), run(adapt("tent", model, optimizer=by_hand), stream)
    )


@pytest.mark.parametrize("instructions", [False, True])
def test_bfloat16_is_chosen_only_with_instructions_for_it(instructions, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: instructions)
    assert uses_bfloat16("auto", torch.device("cpu")) == instructions
    assert not uses_bfloat16("float32", torch.device("cpu"))


def test_layers_below_the_first_norm_layer_get_no_backward_pass():
    model, needs_gradient = make(), {}
    for name in ("conv1", "conv2"):
        getattr(model, name).register_forward_hook(
            lambda _, x, y, name=name: needs_gradient.update(
                {name: needs_gradient.get(name) or y.requires_grad}
            )
        )
    adapt("tent", model)(STREAM[0])
    assert needs_gradient == {"conv1": False, "conv2": True}


@pytest.mark.parametrize("method", staysharp.METHODS)
@pytest.mark.parametrize("name", ["with activation", "group norm", "transformer", "hugging face", "Viewed"])
def test_every_method_takes_every_kind_of_model(method, name):
    model = make(MODELS[name])
    if method == "bn" and name in ("group norm", "transformer"):
        with pytest.raises(ModelError, match="no BatchNorm"):
            adapt(method, model)
        return
    adapter, expected = adapt(method, model), model(STREAM[0])
    for images in batches(5):
        output = adapter(images)
    assert type(output) is type(expected)
    assert logits_of(output).isfinite().all()
    assert logits_of(adapter.export()(STREAM[0])).shape == logits_of(expected).shape


@pytest.mark.parametrize(
    ("options", "dtype", "expected"),
    [({"precision": name}, torch.float32, name) for name in ("float32", "bfloat16")]
    + [({"precision": "auto"}, torch.float32, "bfloat16"), ({"precision": "auto"}, torch.float64, "float64")],
)
def test_the_precision_that_runs_is_told(options, dtype, expected, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    assert adapt("source", make().to(dtype), **options).precision == expected


def train(model):
    model(STREAM[0]).square().mean().backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()


CHANGES = {
    "reload": lambda model: model.load_state_dict(make(seed=1).state_dict()),
    "assign": lambda model: model.load_state_dict(make(seed=1).state_dict(), assign=True),
    "train": train,
    "one weight": lambda model: model.conv2.weight.detach()[5, 5].zero_(),
    "through data": lambda model: model.fc.weight.data.mul_(2),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_model_that_has_changed_needs_a_new_adapter(change, tmp_path):
    model = make()
    adapter = adapt("tent", model)
    adapter(STREAM[0])
    twin = copy.deepcopy(adapter)
    CHANGES[change](model)
    for call in (
        adapter,
        adapter.predict,
        lambda _: adapter.export(),
        lambda _: adapter.save(tmp_path / "a"),
    ):
        with pytest.raises(ModelError, match="Make a new adapter"):
            call(STREAM[1])
    assert torch.equal(run(twin, STREAM[1:]), run(adapt("tent"), STREAM)[16:])


def test_what_leaves_the_weights_as_they_were_is_no_change():
    model = make()
    adapter = adapt("tent", model)
    model.load_state_dict(make().state_dict())
    model.train()(STREAM[0]).sum().backward()
    model.double()
    assert torch.equal(run(adapter, STREAM), run(adapt("tent"), STREAM))


def statically_quantized():
    stubs = torch.ao.quantization
    layers = make(nn.Conv2d, 3, 4, 8), nn.BatchNorm2d(4), nn.Flatten(), make(nn.Linear, 4, 5)
    model = nn.Sequential(stubs.QuantStub(), *layers, stubs.DeQuantStub()).eval()
    model.qconfig = stubs.get_default_qconfig(torch.backends.quantized.engine)
    model = stubs.prepare(model)
    model(STREAM[0])
    return stubs.convert(model)


@pytest.mark.filterwarnings("ignore")  # PyTorch is moving its quantization elsewhere
@pytest.mark.parametrize(
    "quantized", [lambda: torch.ao.quantization.quantize_dynamic(make(), {nn.Linear}), statically_quantized]
)
def test_a_quantized_model_is_refused_by_name_unless_it_stays_frozen(quantized):
    model = quantized()
    for method in ("auto", "tent", "bn"):
        with pytest.raises(ModelError, match="is quantized"):
            adapt(method, model)
    frozen = adapt("source", model, precision="bfloat16")
    torch.testing.assert_close(frozen(STREAM[0]), model(STREAM[0]), atol=0.1, rtol=0)
    assert frozen.precision == "float32"


@pytest.mark.parametrize("method", staysharp.METHODS)
@pytest.mark.parametrize("channels", [1, 4])
def test_every_method_takes_other_channel_counts(method, channels):
    model = make()
    model.conv1 = make(nn.Conv2d, channels, 8, 3, padding=1)
    model.pretrained_cfg = {"mean": (0.5, 0.4, 0.3), "std": (0.2, 0.2, 0.2)}  # timm's, whatever `in_chans`
    stream = [images[:, torch.arange(channels) % 3] for images in batches(5)]
    adapter = adapt(method, model, source_data=[(images, torch.arange(16) % 5) for images in stream[:2]])
    assert run(adapter, stream).isfinite().all()


def narrow_vit():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    return transformers.ViTForImageClassification(transformers.ViTConfig(image_size=16, **sizes))


RESNET_18 = {"depths": [2] * 4, "layer_type": "basic", "hidden_sizes": [64, 128, 256, 512]}
TOPS = {
    "timm ViT": (partial(timm.models.VisionTransformer, 16, embed_dim=8, num_heads=1), 18),
    "torchvision ViT": (partial(torchvision.models.VisionTransformer, 16, 16, 12, 1, 8, 8), 18),
    "hf ViT": (narrow_vit, 18),
    "wrapped ViT": (lambda: nn.Sequential(TOPS["timm ViT"][0]()), 18),
    "timm ResNet-18": (timm.models.resnet18, 15),
    "hf ResNet-18": (lambda: transformers.ResNetModel(transformers.ResNetConfig(**RESNET_18)), 15),
    "timm ResNet-50": (timm.models.resnet50, 43),
    "hf ResNet-50": (lambda: transformers.ResNetModel(transformers.ResNetConfig()), 43),
    "MobileNet": (torchvision.models.mobilenet_v2, 52),
}


@pytest.mark.parametrize("name", TOPS)
def test_the_top_stays_frozen_whatever_its_name(name):
    """ViT-B trains two norms in each of nine blocks; a ResNet its stem and first three stages."""
    build, layers = TOPS[name]
    with torch.device("meta"):
        model = build()
    assert TRAINS["lower norms"](model) == TRAINS["norms"](model)[: 2 * layers]


@pytest.mark.parametrize(
    ("transformer", "size", "rate"),
    [
        (False, 40, 2.5e-4),
        (False, 8, 6.25e-5),
        (False, 1, 1.5625e-5),
        (True, 8, 1.25e-4),
        (True, 1, 3.125e-5),
    ],
)
def test_deyos_rate_follows_the_model_and_the_batch(transformer, size, rate):
    vit = partial(timm.models.VisionTransformer, 8, 4, embed_dim=16, depth=1, num_heads=2, num_classes=300)
    model = make(vit if transformer else partial(Net, classes=300)).double()
    (model.head if transformer else model.fc).weight.data *= 300 if transformer else 10
    stream = [images.double() for images in batches(3, size)]
    own, by_hand = adapt("deyo", model), adapt("deyo", model, optimizer=partial(SGD, lr=rate))
    torch.testing.assert_close(run(own, stream), run(by_hand, stream), atol=1e-9, rtol=0)
    assert own.last_step.updated


def test_annotations_may_name_what_is_not_imported():
    class Annotated(Net):
        def forward(self, images: OnlyForCheckers):  # noqa: F821
            return super().forward(images)

    assert adapt("auto", make(Annotated))(STREAM[0]).isfinite().all()
