import pytest
import torch
import transformers
from PIL import Image
from torchvision import models

from staysharp import zoo

LABELS = {0: "road", 1: "car", 2: "sky"}


def assert_keeps_the_edges(preprocessing):
    picture = Image.new("RGB", (400, 100))
    picture.paste("white", (0, 0, 20, 100))
    pixels = preprocessing.prepare(picture)
    assert pixels.shape[1:] == preprocessing.size
    assert pixels[..., 0].min() == 255


def detr(labels):
    backbone = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1])
    sizes = {
        "d_model": 16,
        "encoder_layers": 1,
        "decoder_layers": 1,
        "encoder_ffn_dim": 8,
        "decoder_ffn_dim": 8,
    }
    config = transformers.DetrConfig(backbone_config=backbone, id2label=labels, **sizes)
    processor = transformers.DetrImageProcessor(size={"shortest_edge": 96, "longest_edge": 200})
    return transformers.DetrForObjectDetection(config), processor


def deeplab(labels):
    """Its processor crops."""
    config = transformers.MobileNetV2Config(depth_multiplier=0.1, id2label=labels)
    sizes = {"size": {"shortest_edge": 80}, "crop_size": {"height": 64, "width": 64}}
    return transformers.MobileNetV2ForSemanticSegmentation(config), transformers.MobileNetV2ImageProcessor(
        **sizes
    )


@pytest.mark.parametrize(
    ("make", "task", "size"), [(detr, "detection", (96, 128)), (deeplab, "segmentation", (64, 64))]
)
def test_hugging_face(tmp_path, saved, make, task, size):
    model, processor = make(LABELS)
    for part in (model, processor):
        part.save_pretrained(tmp_path)
    classifier = zoo.load(f"hf:{tmp_path}")
    assert (classifier.task, classifier.class_names) == (task, ["road", "car", "sky"])
    assert classifier.preprocessing.size == size
    assert classifier.preprocessing.mean == pytest.approx(processor.image_mean)
    assert_keeps_the_edges(classifier.preprocessing)
    images = torch.rand(1, 3, *size)
    torch.testing.assert_close(classifier.module(images).logits, model.eval()(images).logits)

    tuned = make({0: "good", 1: "bad"})[0].eval()
    classifier = zoo.load(f"hf:{tmp_path}", saved(tuned.state_dict()))
    assert classifier.class_names is None
    torch.testing.assert_close(classifier.module(images).logits, tuned(images).logits)


def test_a_torchvision_segmenter_loses_its_auxiliary_head(saved):
    model = models.get_model("deeplabv3_mobilenet_v3_large", weights_backbone=None, aux_loss=True).eval()
    classifier = zoo.load("torchvision:deeplabv3_mobilenet_v3_large", saved(model.state_dict()))
    assert (classifier.task, classifier.class_names[1]) == ("segmentation", "aeroplane")
    assert classifier.preprocessing.size == (520, 704)
    assert_keeps_the_edges(classifier.preprocessing)
    images = torch.rand(1, 3, 32, 32)
    torch.testing.assert_close(dict(classifier.module(images)), {"out": model(images)["out"]})


def test_a_torchvision_detector_gets_its_own_classes_and_plain_pixels(saved):
    model = models.get_model("ssdlite320_mobilenet_v3_large", weights_backbone=None, num_classes=3)
    classifier = zoo.load(
        "torchvision:ssdlite320_mobilenet_v3_large", saved(model.state_dict()), class_names=["-", "a", "b"]
    )
    assert (classifier.task, classifier.class_names) == ("detection", ["-", "a", "b"])
    assert classifier.preprocessing == zoo.Preprocessing((320, 320), (0,) * 3, (1,) * 3, crop=1, squash=True)
    torch.testing.assert_close(classifier.module.head.state_dict(), model.head.state_dict())


@pytest.mark.parametrize(
    ("network", "task", "size", "mean"),
    [
        ("nn.Conv2d(3, 2, 1)", "segmentation", (224, 224), 0.485),
        ("Named('out')", "segmentation", (224, 224), 0.485),
        ("Named('pred_boxes')", "detection", (224, 224), 0.485),
        ("RetinaNet(nn.Conv2d(3, 2, 1), 2, min_size=96)", "detection", (96, 128), 0),
    ],
)
def test_factories(tmp_path, network, task, size, mean):
    (tmp_path / "mine.py").write_text(
        "from torch import nn\nfrom torchvision.models.detection import RetinaNet\n"
        "class Named(nn.Module):\n"
        "    def __init__(self, key): super().__init__(); self.key = key\n"
        "    def forward(self, x): return {self.key: x}\n"
        f"def make(): return {network}\n"
    )
    classifier = zoo.load(f"{tmp_path / 'mine.py'}:make")
    assert (classifier.task, classifier.preprocessing.size, classifier.preprocessing.mean[0]) == (
        task,
        size,
        mean,
    )
    assert_keeps_the_edges(classifier.preprocessing)
