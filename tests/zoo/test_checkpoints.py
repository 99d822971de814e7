"""Weights as training scripts save them give the answers of the network that was saved."""

import argparse
import datetime
import json

import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers
from torch import nn

from staysharp import zoo
from staysharp.errors import ModelError, OptionError

NAME = "timm:test_resnet"


@pytest.fixture(scope="module")
def network():
    return timm.create_model("test_resnet", num_classes=4, zero_init_last=False)


def under(prefix, module):
    return {prefix + key: value for key, value in module.state_dict().items()}


def assert_same_answers(classifier, network, channels=3):
    images = torch.randn(
        1, channels, *classifier.preprocessing.size, generator=torch.Generator().manual_seed(0)
    )
    with torch.no_grad():
        got, expected = (module.eval()(images) for module in (classifier.module, network))
    assert classifier.preprocessing.channels == channels
    torch.testing.assert_close(getattr(got, "logits", got), getattr(expected, "logits", expected))
    assert getattr(expected, "logits", expected).std() > 0


def test_timms_best_checkpoint_brings_its_preprocessing(network, tmp_path):
    arguments = argparse.Namespace(model="test_resnet", img_size=48, mean=[0.25], std=None, crop_pct=0.8)
    optimizer = torch.optim.SGD(network.parameters(), 0.1)
    saver = timm.utils.CheckpointSaver(network, optimizer, args=arguments, checkpoint_dir=str(tmp_path))
    saver.save_checkpoint(0, np.float64(0.9))
    classifier = zoo.load(NAME, tmp_path / "model_best.pth.tar")
    assert_same_answers(classifier, network)
    preprocessing = classifier.preprocessing
    assert (preprocessing.size, preprocessing.mean, preprocessing.crop) == ((48, 48), (0.25,) * 3, 0.8)
    assert zoo.load(NAME, tmp_path / "model_best.pth.tar", size=32).preprocessing.size == (32, 32)


def test_the_format_from_before_zip_files_is_named(network, tmp_path):
    torch.save(network.state_dict(), tmp_path / "w", _use_new_zipfile_serialization=False)
    with pytest.raises(ModelError, match=r"before PyTorch 1\.6.*convert it"):
        zoo.load(NAME, tmp_path / "w")


def test_records_beside_the_weights(network, tmp_path):
    records = {
        "best": [np.float64(0.9), np.float32(0.5), np.int64(3), np.bool_(True)],
        "confusion": [np.eye(4), np.zeros(0), np.array(["good", "bad"]), np.array([1, "a"], dtype=object)],
        "generator": np.random.RandomState(0).get_state(),
        "settings": argparse.Namespace(
            data=tmp_path, began=datetime.datetime(2020, 1, 1, tzinfo=datetime.UTC)
        ),
    }
    torch.save(records | {"model": network.state_dict()}, tmp_path / "w")
    allowed = set(torch.serialization.get_safe_globals())
    assert_same_answers(zoo.load(NAME, tmp_path / "w"), network)
    assert set(torch.serialization.get_safe_globals()) == allowed


@pytest.mark.parametrize("hide", [lambda code: np.array([code]), lambda code: argparse.Namespace(a=code)])
def test_code_inside_a_record_never_runs(network, saved, tmp_path, hide):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    with pytest.raises(ModelError, match="would run code"):
        zoo.load(NAME, saved({"state_dict": network.state_dict(), "score": hide(Touch())}))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("prefix", ["", "backbone.", "0.", "module.student.net.", "model._orig_mod.", "fc."])
def test_any_prefix_and_the_keys_of_a_loss(network, saved, prefix):
    loss = {
        "criterion.weight": torch.ones(4),
        "task.train_loss.centres": torch.ones(4, 9),
        "bce.pos_weight": torch.ones(4),
        "class_weights": torch.ones(4),
    }
    assert_same_answers(zoo.load(NAME, saved({"state_dict": under(prefix, network) | loss})), network)


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"head.weight": torch.ones(2, 4)}, r"1 unexpected \(head.weight"),
        ({"norm.weight": torch.ones(4), "norm.bias": torch.ones(4)}, "2 unexpected"),
        ({"temperature": torch.ones(1)}, "1 unexpected"),
        ({"fc.weight": torch.ones(2, 4)}, "a second fc.weight"),
        ({"backbone.layer4.1.conv1.weight": torch.ones(4)}, "1 unexpected"),
        ({"backbone.conv1.0.weight": torch.ones(16, 4, 3, 3)}, "1 of another shape"),
        ({"backbone.bn1.weight": None}, r"1 missing \(bn1.weight"),
    ],
)
def test_weights_that_would_give_other_answers_are_refused(network, saved, extra, message):
    with pytest.raises(ModelError, match=message):
        zoo.load(NAME, saved(under("backbone.", network) | extra))


def test_two_networks_in_one_file_are_named(network, saved):
    with pytest.raises(ModelError, match=r"'student\.', 'teacher\.'"):
        zoo.load(NAME, saved(under("student.", network) | under("teacher.", network)))


def grey_squeezenet():
    network = torchvision.models.squeezenet1_1(num_classes=3)
    network.features[0] = nn.Conv2d(1, 64, 3, 2)
    return network


def grey_resnet20():
    network = zoo.BUILT_IN["cifar10-resnet20"].untrained().module
    network.conv1 = nn.Conv2d(1, 16, 3, padding=1, bias=False)
    return network


@pytest.mark.parametrize(
    ("name", "make", "mean"),
    [
        (NAME, lambda: timm.create_model("test_resnet", in_chans=1, num_classes=3), 0.5),
        ("torchvision:squeezenet1_1", grey_squeezenet, 0.449),
        ("cifar10-resnet20", grey_resnet20, 0.47337),
    ],
)
def test_a_grey_stem(saved, name, make, mean):
    network = make()
    file = saved(network.state_dict())
    classifier = zoo.load(name, file)
    assert_same_answers(classifier, network, channels=1)
    assert classifier.preprocessing.mean == pytest.approx((mean,), abs=1e-5)
    assert zoo.load(name, file, mean=[0.2], std=[0.3] * 3).preprocessing.std == (0.3,)
    with pytest.raises(OptionError, match="the model is grey"):
        zoo.load(name, file, mean=[0.1, 0.2, 0.3])


@pytest.mark.parametrize(("trained", "given"), [((64, 64), None), ((64, 64), 64), ((32, 128), (32, 128))])
def test_a_timm_vit_at_another_size(saved, trained, given):
    network = timm.create_model("test_vit", img_size=trained, in_chans=1, num_classes=3)
    classifier = zoo.load("timm:test_vit", saved(network.state_dict()), size=given)
    assert classifier.preprocessing.size == trained
    assert_same_answers(classifier, network, channels=1)


def test_a_vit_at_a_size_that_its_weights_do_not_have_is_refused(saved):
    with pytest.raises(ModelError, match=r"another shape \(pos_embed"):
        zoo.load("timm:test_vit", saved(timm.create_model("test_vit", img_size=64).state_dict()), size=96)


def test_a_torchvision_vit_at_another_size(saved, monkeypatch):
    def small(image_size=224, **options):
        return torchvision.models.VisionTransformer(image_size, 16, 1, 2, 8, 8, **options)

    monkeypatch.setattr(torchvision.models, "get_model_builder", lambda name: small)
    monkeypatch.setattr(
        torchvision.models, "get_model_weights", lambda name: torchvision.models.ViT_B_16_Weights
    )
    network = small(64, num_classes=3)
    nn.init.normal_(network.heads.head.weight)
    classifier = zoo.load("torchvision:vit_b_16", saved(network.state_dict()))
    assert classifier.preprocessing.size == (64, 64)
    assert_same_answers(classifier, network)


@pytest.mark.parametrize(
    ("name", "classes", "keeps_heads"), [("inception_v3", 1000, False), ("googlenet", 4, True)]
)
def test_auxiliary_heads(saved, name, classes, keeps_heads):
    network = torchvision.models.get_model(
        name, num_classes=classes, init_weights=False, transform_input=True
    )
    network.fc = nn.Linear(network.fc.in_features, 4)
    classifier = zoo.load(f"torchvision:{name}", saved(network.state_dict()), size=96)
    assert_same_answers(classifier, network)
    assert classifier.module.aux_logits == keeps_heads  # no layer is left with random weights


def vit(**settings):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    return transformers.ViTForImageClassification(transformers.ViTConfig(**sizes | settings))


@pytest.fixture
def base(tmp_path):
    vit().save_pretrained(tmp_path / "base")
    transformers.ViTImageProcessor().save_pretrained(tmp_path / "base")
    return f"hf:{tmp_path / 'base'}"


@pytest.mark.parametrize("settings", [{}, {"num_labels": 5, "image_size": 64, "num_channels": 1}])
def test_the_files_of_a_transformers_model(base, saved, tmp_path, settings):
    network = vit(**settings)
    network.save_pretrained(tmp_path / "tuned")
    for file in (tmp_path / "tuned/model.safetensors", saved(under("net.", network))):
        assert_same_answers(zoo.load(base, file), network, settings.get("num_channels", 3))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: vit(num_hidden_layers=2), "unexpected"),
        (lambda: vit(intermediate_size=9), "another shape"),
        (lambda: vit().vit, "missing"),
    ],
)
def test_another_transformers_model_is_refused(base, tmp_path, make, message):
    make().save_pretrained(tmp_path / "other")
    with pytest.raises(ModelError, match=message):
        zoo.load(base, tmp_path / "other/model.safetensors")


def test_a_timm_repository_by_its_hugging_face_name(network, tmp_path):
    timm.models.save_for_hf(network, tmp_path, {"label_names": list("abcd")}, safe_serialization=True)
    config = json.loads((tmp_path / "config.json").read_text())
    config["pretrained_cfg"]["crop_pct"] = 0.8
    (tmp_path / "config.json").write_text(json.dumps(config))
    for weights in (None, tmp_path / "model.safetensors"):
        classifier = zoo.load(f"hf:{tmp_path}", weights)
        assert_same_answers(classifier, network)
        assert (classifier.class_names, classifier.preprocessing.crop) == (list("abcd"), 0.8)
