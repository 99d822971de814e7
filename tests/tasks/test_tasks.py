"""Models that are no softmax classifiers, through the library."""

import copy

import pytest
import torch
import torchvision
import transformers
from nets import Net, adapt, batches, make, run
from torch import nn
from transformers.modeling_outputs import SemanticSegmenterOutput

import staysharp
from staysharp.errors import InputError, ModelError, OptionError
from staysharp.model.outputs import tensors_in
from staysharp.tasks import detection, segmentation

SHIFTED = [0.3 * images + 1 for images in batches(6)]


class Reshaped(nn.Module):
    def __init__(self, inner, reshape):
        super().__init__()
        self.inner, self.reshape = inner, reshape

    def forward(self, images):
        return self.reshape(self.inner(images))


def segmenter(reshape=lambda maps: {"out": maps}, classes=4, norm=nn.BatchNorm2d):
    def build():
        body = [
            nn.Conv2d(3, 8, 3, padding=1),
            norm(8),
            nn.ReLU(),
            nn.Conv2d(8, 8, 3, 2, 1),
            norm(8),
            nn.ReLU(),
        ]
        return Reshaped(nn.Sequential(*body, nn.Conv2d(8, classes, 1)), reshape)

    return make(build)


def detr():
    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic"
    )
    sizes = {
        "d_model": 16,
        "encoder_ffn_dim": 16,
        "decoder_ffn_dim": 16,
        "encoder_layers": 1,
        "decoder_layers": 1,
    }
    config = transformers.DetrConfig(backbone_config=backbone, num_queries=6, num_labels=3, **sizes)
    return make(transformers.DetrForObjectDetection, config)


def retinanet():
    def build():
        norm = torchvision.ops.FrozenBatchNorm2d
        backbone = nn.Sequential(
            nn.Conv2d(3, 8, 3, 4, 1), norm(8), nn.ReLU(), nn.Conv2d(8, 8, 3, 2, 1), norm(8)
        )
        backbone.out_channels = 8
        anchors = torchvision.models.detection.anchor_utils.AnchorGenerator(((8,),), ((1.0,),))
        options = {"min_size": 32, "max_size": 48, "anchor_generator": anchors, "score_thresh": 0.0}
        model = torchvision.models.detection.RetinaNet(backbone, 3, detections_per_img=5, **options)
        for layer in model.head.classification_head.modules():  # or else all scores tie
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight)
        return model

    return make(build)


MODELS = {
    "one logit": (lambda: make(Net, classes=1), None, "binary"),
    "one probability": (lambda: Reshaped(make(Net, classes=1), lambda z: z[:, 0].sigmoid()), None, "binary"),
    "labels": (make, "multilabel", "multilabel"),
    "sigmoids": (lambda: Reshaped(make(), torch.sigmoid), None, "multilabel"),
    "torchvision's masks": (segmenter, None, "segmentation"),
    "Hugging Face's masks": (
        lambda: segmenter(
            lambda maps: SemanticSegmenterOutput(logits=maps), norm=lambda n: nn.GroupNorm(2, n)
        ),
        None,
        "segmentation",
    ),
    "one mask": (lambda: segmenter(lambda maps: maps, classes=1), None, "segmentation"),
    "DETR": (detr, None, "detection"),
    "RetinaNet": (retinanet, None, "detection"),
}


def close(first, second):
    assert isinstance(first, type(second))
    torch.testing.assert_close(tensors_in(first), tensors_in(second), atol=1e-3, rtol=1e-3)


def differs(first, second):
    return any(
        a.shape != b.shape or not a.allclose(b, atol=1e-3)
        for a, b in zip(*map(tensors_in, (first, second)), strict=True)
    )


@pytest.fixture(params=MODELS)
def subject(request):
    build, given, name = MODELS[request.param]
    model = build().eval().requires_grad_(False)
    options = {"task": given, "precision": "float32"}
    return model, name, options | {"reference": staysharp.calibrate(model, batches(4, seed=9), **options)}


def test_clean_input_gets_the_models_own_output(subject):
    model, name, options = subject
    adapter = staysharp.adapt(model, **options)
    for images in batches(3):
        close(adapter(images), model(images))
    assert (adapter.task, adapter.health().alerts) == (name, ())


def test_an_adapter_is_saved_and_exported_as_it_predicts(subject, tmp_path):
    model, _, options = subject
    adapter, twin = (staysharp.adapt(model, gate=False, **options) for _ in range(2))
    for images in SHIFTED[:4]:
        adapter(images)
    adapter.save(tmp_path / "state")
    twin.load(tmp_path / "state")
    assert differs(adapter.predict(SHIFTED[4][:2]), model(SHIFTED[4][:2]))
    close(adapter.export()(SHIFTED[4][:1]), adapter.predict(SHIFTED[4][:1]))
    close(twin(SHIFTED[5]), adapter(SHIFTED[5]))
    assert [alert.kind for alert in adapter.health().alerts][:1] == ["shifted"]


def test_repeats_and_a_broken_frame_leave_the_other_rows_alone(subject):
    model, _, options = subject
    adapter, images = staysharp.adapt(model, **options), batches(1, 4)[0][[0, 0, 1, 2]]
    close(adapter(images), model(images))
    assert adapter.last_step.skipped == (1,)
    broken = torch.cat([images[:1] * torch.nan, images[:1]])
    output = adapter(broken)
    assert adapter.last_step.probabilities.isnan().flatten(1).all(1).tolist() == [True, False]
    assert (
        len(output[0]["boxes"]) == 0 if isinstance(output, list) else tensors_in(output)[0][0].isnan().all()
    )


@pytest.mark.parametrize("method", ["auto", "tent", "eta", "roid", "neo"])
@pytest.mark.parametrize("flat", [False, True])
def test_one_logit_answers_as_its_twin_with_two(method, flat):
    inner = make(Net, classes=1)
    one = Reshaped(inner, lambda z: z[:, 0] if flat else z)
    two = Reshaped(inner, lambda z: torch.cat([0 * z, z], 1))
    source = [(images, torch.arange(16) % 2) for images in batches(2, seed=9)]
    own, twin = (run(adapt(method, model, source_data=source), SHIFTED) for model in (one, two))
    assert own.shape == ((96,) if flat else (96, 1))
    torch.testing.assert_close(own.flatten(), twin[:, 1] - twin[:, 0], atol=1e-4, rtol=1e-4)


def test_each_label_has_its_own_confidence_and_the_reference_names_the_task():
    model, [images] = make(), batches(1)
    labelled = [(each, torch.ones(16, 5)) for each in batches(2, seed=9)]
    with pytest.raises(InputError, match="task='multilabel'"):
        staysharp.calibrate(model, labelled)
    adapter = staysharp.adapt(model, reference=staysharp.calibrate(model, labelled, task="multilabel"))
    output = adapter(images)
    torch.testing.assert_close(adapter.last_step.probabilities, output.sigmoid())


@pytest.mark.parametrize("reset", ["dss", "abr"])
@pytest.mark.parametrize("method", ["tent", "bn"])
def test_published_methods_segment(method, reset):
    model = segmenter()
    policy = staysharp.resets.ABR(interval=2, probes=1) if reset == "abr" else reset
    adapter, plain = adapt(method, model, reset=policy, source_data=None), copy.deepcopy(model).train()
    close(adapter(SHIFTED[0]), plain(SHIFTED[0]))
    if method == "tent":
        maps = plain(SHIFTED[0])["out"]
        entropy = -(maps.softmax(1) * maps.log_softmax(1)).sum(1).mean()
        assert adapter.last_step.signals["loss"] == pytest.approx(entropy.item(), abs=1e-5)
    signals = set().union(*((adapter(images), adapter.last_step.signals)[1] for images in SHIFTED[1:]))
    assert {"dss": "dss", "abr": "label_flip"}[reset] in signals


@pytest.mark.parametrize(
    ("build", "method", "options"),
    [
        (segmenter, "eta", {}),
        (segmenter, "lame", {}),
        (segmenter, "tent", {"reset": "asr"}),
        (make, "roid", {"task": "multilabel"}),
        (detr, "tent", {}),
    ],
)
def test_a_method_that_cannot_serve_is_refused_by_name(build, method, options):
    with pytest.raises(OptionError, match=f"'{method}'.*cannot serve task="):
        staysharp.adapt(build(), method, **options)(SHIFTED[0])


def test_what_needs_classes_is_refused():
    with pytest.raises(OptionError, match="learn"):
        staysharp.adapt(segmenter()).learn(SHIFTED[0], torch.zeros(16, 4, 4))
    with pytest.raises(OptionError, match="class_shares"):
        staysharp.adapt(segmenter(), class_shares=[1] * 4)(SHIFTED[0])


@pytest.mark.parametrize(
    ("reshape", "task"),
    [(lambda z: z[:, :, None], None), (lambda z: z, "segmentation"), (lambda z: z, "detection")],
)
def test_an_output_that_does_not_fit_names_the_option(reshape, task):
    with pytest.raises(ModelError, match="task="):
        staysharp.adapt(Reshaped(make(), reshape), task=task)(SHIFTED[0])


def test_a_detector_takes_a_list_of_images_of_any_sizes():
    model, generator = retinanet(), torch.Generator().manual_seed(0)
    images = [torch.rand(3, 32, side, generator=generator) for side in [32, 32, 40] * 11]
    adapter = staysharp.adapt(model, source_data=[(images, [{}] * len(images))])
    close(adapter(images[:3]), [*model(images[:2]), *model(images[2:3])])
    assert (adapter.precision, len(adapter.last_step.adapted)) == ("float32", 3)


def test_boxes_come_in_one_form():
    queries = {
        "logits": torch.tensor([[[1.0, 3, 4]]]).log(),
        "pred_boxes": torch.tensor([[[0.5, 0.25, 0.5, 1]]]),
    }
    [softmax], [sigmoid] = detection.boxes(queries, (9, 9)), detection.boxes(queries, (9, 9), classes=3)
    assert softmax.corners.tolist() == [[0.25, 0, 0.75, 0.75]]
    assert [(each.labels.item(), each.scores.item()) for each in (softmax, sigmoid)] == [
        (1, pytest.approx(3 / 8)),
        (2, pytest.approx(0.8)),
    ]
    listed = [
        {"boxes": torch.tensor([[10.0, 5, 20, 10]]), "labels": torch.tensor([7]), "scores": torch.ones(1)}
    ]
    assert detection.boxes(listed, (10, 40))[0].corners.tolist() == [[0.25, 0.5, 0.5, 1]]


def test_masks_are_enlarged_before_the_class_is_chosen():
    left = torch.tensor([[[[1.0, 0.4]]]])
    assert segmentation.masks(torch.cat([left, 1 - left], 1), (1, 4)).tolist() == [[[0, 0, 0, 1]]]
