"""Compiled graphs give what PyTorch gives, are shared, and refuse what they cannot run."""

import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import timm
import torch
import transformers
from nets import Deep, Net, batches, make
from torch import nn
from torchvision.ops import FrozenBatchNorm2d

from staysharp.errors import InputError, MissingExtraError, ModelError, OptionError
from staysharp.model.network import Inputs, Network
from staysharp.model.outputs import tensors_in
from staysharp.model.precision import fast_at_bfloat16
from staysharp.runtimes import compiled, onnx_runtime, open_vino

[IMAGES] = batches(1, 35)
close = partial(torch.testing.assert_close, atol=2e-3, rtol=1e-3)
pytestmark = pytest.mark.filterwarnings("error")
each_runtime = pytest.mark.parametrize("runtime", ["openvino", "onnxruntime"])


class TokensFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches, self.mixer, self.fc = nn.Conv2d(3, 8, 4, 4), nn.Linear(8, 8), nn.Linear(8, 5)

    def forward(self, images):
        return self.fc(self.mixer(self.patches(images).flatten(2).permute(2, 0, 1)).relu().mean(0))


class Counted(Net):
    def forward(self, images):
        return self.fc(self.features(images.mul_(2)).reshape(len(images), -1))


class Structured(Net):
    """With a layer that never runs."""

    def __init__(self):
        super().__init__()
        self.unused = nn.BatchNorm1d(4)

    def forward(self, images, temperature=1.0, mask=None):
        logits, maps = super().forward(images) / temperature, self.bn1(self.conv1(images))
        return {"logits": logits, "more": (maps, [logits.argmax(1), logits]), "name": "x"}


def pointwise_head():
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 5, 1), nn.AdaptiveAvgPool2d(1)
    return nn.Sequential(*layers, nn.Flatten())


def segmenter():
    return nn.Sequential(*pointwise_head()[:4], nn.Upsample(scale_factor=2, mode="bilinear"))


def hugging_face():
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], num_labels=5)
    return transformers.ResNetForImageClassification(config)


KINDS = {
    "first filters": Deep,
    "one logit": partial(Net, classes=1),
    "segmenter": segmenter,
    "with activation": partial(Net, timm.layers.BatchNormAct2d),
    "frozen norm": partial(Net, FrozenBatchNorm2d),
    "group norm": partial(Net, partial(nn.GroupNorm, 2)),
    "transformer": partial(
        timm.models.VisionTransformer, 8, 4, embed_dim=16, depth=1, num_heads=2, num_classes=5
    ),
    **{kind.__name__: kind for kind in (TokensFirst, Counted, Structured, pointwise_head, hugging_face)},
}


def met(model, runtime, trains="corrections", precision="float32"):
    network = Network(model, trains, precision, runtime)
    network.meet(Inputs(IMAGES))
    return network


def perturbed(network, seed, *, own=True):
    source = network.weights.source
    noise = 0.1 * torch.randn(source.shape, generator=torch.Generator().manual_seed(seed))
    network.corrections.split(noise)[2].mul_(own)
    return source + noise


def graph_of(network):
    [call] = network._compiled._calls.values()
    return call.graph


@each_runtime
@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_each_row_gets_what_an_export_of_its_correction_gives(kind, runtime):
    network = met(make(kind), runtime)
    corrections = [network.weights.source, perturbed(network, 1, own=False), perturbed(network, 2)]
    routes = [row % 2 if row < 16 else row % 3 for row in range(35)]
    result = network.predict(Inputs(IMAGES), corrections, routes)
    network.working.register_forward_pre_hook(lambda *_: pytest.fail("PyTorch ran"))
    for index, correction in enumerate(corrections):
        with torch.no_grad():
            expected = network.export(correction, None)(IMAGES.clone())
        rows = torch.tensor(routes) == index
        close([t[rows] for t in tensors_in(result.output)], [t[rows] for t in tensors_in(expected)])
        alone = network.run(Inputs(IMAGES), correction).output
        assert type(alone) is type(expected)
        close(tensors_in(alone), tensors_in(expected))
    close(network.run(Inputs(IMAGES)).features, met(make(kind), "torch").run(Inputs(IMAGES)).features)


@each_runtime
def test_a_batch_runs_in_pieces_with_a_correction_for_each_row(runtime):
    network = met(make(), runtime, precision="auto")
    network.run(Inputs(IMAGES[:1]))
    assert (graph_of(network).rows, graph_of(network).by_row) == (16, True)


@each_runtime
def test_a_network_that_trains_nothing_runs_the_frozen_model_with_plain_arguments(runtime):
    model = make(Structured)
    network = met(model, runtime, "nothing")
    for temperature in (1.0, 4.0):
        output = network.run(Inputs(IMAGES, kwargs={"temperature": temperature, "mask": None})).output
        close(output["logits"], model(IMAGES, temperature)["logits"])
        assert output["name"] == "x"
    with pytest.raises(OptionError, match="not a Tensor"):
        network.run(Inputs(IMAGES, kwargs={"mask": torch.ones(35)}))


@pytest.mark.skipif(not fast_at_bfloat16(torch.device("cpu")), reason="needs bfloat16 instructions")
@pytest.mark.parametrize("kind", [Net, Structured])
def test_openvino_rounds_all_but_the_head(kind):
    model = make(kind)
    network = met(model, "openvino", precision="auto")
    result, exact = network.run(Inputs(IMAGES)), model.features(IMAGES)
    assert network.precision == "bfloat16"
    assert 1e-4 < (result.features - exact).abs().max() < 0.05
    torch.testing.assert_close(result.logits, model.fc(result.features), atol=1e-4, rtol=1e-5)
    assert met(model, "onnxruntime", precision="auto").precision == "float32"


def test_a_graph_is_shared_by_networks_of_one_model_and_goes_with_the_last():
    class Clamped(Net):
        def forward(self, images):
            return super().forward(images.clamp(min=-1))  # no synthetic image is touched

    networks = [met(make(kind, seed=7), "openvino") for kind in (Net, Net, Clamped)]
    logits = [network.run(Inputs(IMAGES)).logits for network in networks]
    assert graph_of(networks[0]) is graph_of(networks[1])
    close(logits[2], make(Clamped, seed=7)(IMAGES))
    graph = weakref.ref(graph_of(networks[0]))
    del networks
    gc.collect()
    assert graph() is None


@each_runtime
def test_threads_predict_with_their_own_corrections_while_another_is_in_pytorch(runtime):
    network, other = met(make(Deep), runtime), met(make(Deep), runtime)
    corrections = [perturbed(network, seed) for seed in range(4)]
    expected = [network.run(Inputs(IMAGES), each).logits for each in corrections]

    def predicting(_index, x):
        with ThreadPoolExecutor(4) as pool:
            results = pool.map(lambda each: network.run(Inputs(IMAGES), each).logits, corrections * 5)
            assert all(map(torch.equal, results, expected * 5, strict=True))
        visits.append(x)
        return x

    visits = []
    other.run(Inputs(IMAGES), perturbed(other, 9), at_points=predicting)
    assert len(visits) == 6


def changed(change):
    class Changed(Net):
        def features(self, images):
            return super().features(change(images))

    return make(Changed)


def through_a_view(images):
    peaks = torch.zeros(2)
    peaks[:1].copy_(images.max())
    return images / 255 if peaks.tolist()[0] > 100 else images


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda x: x / 255 if x.max() > 100 else x, "branch on the data"),
        (through_a_view, "with tolist"),
        (lambda x: x - 0.1 * x.mean(0), "not that for each image alone"),
        (lambda x: -x if len(x) > 2 else x, "differs from PyTorch's"),
        (lambda x: torch.fft.fft2(x).real, "fft"),
    ],
)
def test_a_model_that_a_graph_would_run_wrong_is_refused_with_the_cause(change, cause, capfd):
    with pytest.raises(ModelError, match=f"Changed cannot run on 'openvino'.*{cause}"):
        met(changed(change), "openvino").run(Inputs(IMAGES))
    assert capfd.readouterr() == ("", "")


def test_a_branch_on_constants_and_sizes_is_no_obstacle():
    model = changed(lambda x: 2 * x if torch.ones(()) > 0 and x.shape[2] == 8 else x)
    close(met(model, "onnxruntime").run(Inputs(IMAGES)).logits, model(IMAGES))


def test_each_image_size_gets_a_graph_up_to_a_limit(monkeypatch):
    monkeypatch.setattr(compiled, "MOST_GRAPHS", 2)
    network = met(make(), "onnxruntime")
    for side in (8, 4, 8):
        close(network.run(Inputs(IMAGES[..., :side])).logits, make()(IMAGES[..., :side]))
    with pytest.raises(InputError, match="Resize the images"):
        network.run(Inputs(IMAGES[..., :6]))


def test_what_no_graph_can_do_is_refused_at_once():
    for model in (make().double(), make().to("meta")):
        with pytest.raises(ModelError, match="runs on the CPU in at most float32"):
            Network(model, "nothing", "auto", "openvino")
    with pytest.raises(OptionError, match="no bfloat16"):
        Network(make(), "nothing", "bfloat16", "onnxruntime")
    with pytest.raises(OptionError, match="Try: openvino"):
        Network(make(), "nothing", "auto", "open-vino")


@pytest.mark.parametrize(("runtime", "module"), [("openvino", open_vino), ("onnxruntime", onnx_runtime)])
@pytest.mark.parametrize("exporter", [False, True])
def test_a_missing_package_names_its_extra(runtime, module, exporter, monkeypatch):
    module.load()
    monkeypatch.setitem(sys.modules, "onnx" if exporter else runtime, None)
    with pytest.raises(MissingExtraError, match=rf'pip install "\.\[{runtime}\]"'):
        Network(make(), "nothing", "auto", runtime)
