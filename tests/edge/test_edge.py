"""Exporting, and adapting from the folder."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from nets import CLASSES, Net, batches, make
from run_kit import PLUGIN, interrupting
from torch import nn

import staysharp
from staysharp import cli, edge
from staysharp.apps.export import export
from staysharp.domains import gaps, views
from staysharp.domains.alignment import Statistics
from staysharp.edge.folder import MEASURING, Description
from staysharp.edge.graphs import Graphs
from staysharp.errors import InputError, ModelError, OptionError, StateError
from staysharp.model.inputs import Inputs
from staysharp.model.measuring import measure, strengths
from staysharp.model.network import Network
from staysharp.zoo import Classifier, Preprocessing

pytestmark = pytest.mark.filterwarnings("error")
LEVELS = Preprocessing((8, 8), (0.5, 0.4, 0.3), (0.2, 0.25, 0.3))
CLEAN = torch.cat(batches(4, 64, seed=1))
SHIFTED = 0.1 * torch.cat(batches(6, 64, seed=2))  # an offset would leave a rim that no correction undoes


class Tokens(nn.Module):
    """No BatchNorm, channels last, a layer that never runs, and probabilities for an output."""

    def __init__(self):
        super().__init__()
        self.embed, self.unused, self.norm = nn.Conv2d(3, 32, 4, 4), nn.Linear(2, 2), nn.LayerNorm(32)
        self.mix, self.fc = nn.Linear(32, 32), nn.Linear(32, CLASSES)

    def forward(self, images):
        x = self.embed(images).flatten(2).transpose(1, 2)
        return self.fc((x + self.mix(self.norm(x)).relu()).mean(1)).softmax(1)


class Counting(Net):
    def forward(self, images):
        return self.fc(self.features(images).view(len(images), -1))


class Branching(Net):
    def forward(self, images):
        return super().forward(images / 2 if images.max() > 100 else images)


def calibrated(model):
    clean = batches(8, 64, seed=9)
    return staysharp.calibrate(model, [(x, model(x).argmax(1)) for x in clean], precision="float32")


def exported(model, folder, reference=None, **options):
    export(Classifier(model, LEVELS, list("abcde")), folder, reference, **options)
    return folder


def run(adapter, images, size=64):
    return np.concatenate([adapter(batch.numpy()) for batch in images.split(size)])


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return exported(make(), tmp_path_factory.mktemp("edge") / "folder", calibrated(make()))


@pytest.fixture
def copied(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "folder")


@pytest.mark.parametrize("kind", [Net, Tokens, Counting])
def test_the_graphs_predict_and_measure_as_pytorch_does(kind, tmp_path):
    model, inputs = make(kind), Inputs(SHIFTED[:16])
    path = exported(model, tmp_path / "folder", calibrated(model))
    graphs, network = Graphs(path, Description.load(path), 1), Network(model, "corrections", "float32")
    network.meet(inputs)
    target = graphs.model.target
    expected = measure(network, inputs, Statistics(*torch.from_numpy(target)), strengths(network))
    actual = graphs.measure(inputs.images.numpy(), Statistics(*target))
    assert graphs.model.any_batch == (kind is not Counting)
    np.testing.assert_allclose(actual.correction, expected.correction[: len(actual.correction)], 1e-2, 1e-3)
    np.testing.assert_allclose(actual.gaps, [expected.mean_gaps, expected.variance_gaps], 1e-2, 1e-4)
    np.testing.assert_allclose(
        edge.load(path).frozen(CLEAN[:5].numpy()), network.run(Inputs(CLEAN[:5])).logits, 0, 1e-3
    )


def test_pieces_are_pooled_to_the_first_correction_of_the_whole(folder):
    model, images = Description.load(folder), torch.cat([CLEAN[:16], SHIFTED[:16]]).numpy()
    whole, pooled = (
        Graphs(folder, replace(model, rows={MEASURING: rows}), 1).measure(images, Statistics(*model.target))
        for rows in (32, 16)
    )
    assert (whole.exact, pooled.exact) == (True, False)
    np.testing.assert_allclose(
        *(each.correction.reshape(2, -1)[:, :8] for each in (whole, pooled)), 1e-4, 1e-5
    )


def test_weights_are_stored_once(folder):
    weights = make().conv2.weight.detach().numpy().tobytes()
    assert sum(content.count(weights) for content in contents(folder).values() if content) == 1


@pytest.mark.parametrize("size", [1, 64, 200])
def test_it_undoes_a_shift_and_returns_to_the_frozen_answers(folder, size):
    adapter = edge.load(folder, threads=1)
    right = adapter.frozen((SHIFTED / 0.1).numpy()).argmax(1)
    np.testing.assert_allclose(run(adapter, CLEAN, size), adapter.frozen(CLEAN.numpy()), 0, 1e-4)
    answers = run(adapter, SHIFTED, size).argmax(1)
    assert (
        (answers == right)[64:].mean()
        > 0.95
        > 0.65
        > (adapter.frozen(SHIFTED.numpy()).argmax(1) == right).mean()
    )
    health = adapter.health()
    assert adapter.adapted
    assert "shifted" in [alert.kind for alert in health.alerts]
    assert health.accuracy > health.frozen_accuracy
    np.testing.assert_allclose(run(adapter, CLEAN, size)[32:], adapter.frozen(CLEAN[32:].numpy()), 0, 1e-4)
    assert not adapter.adapted


def test_interleaved_domains_get_a_correction_each(folder):
    adapter, clean = edge.load(folder, threads=1), torch.cat(batches(20, 64, seed=2))
    stream = clean * torch.tensor([0.03, 1]).repeat(640)[:, None, None, None]
    same = (run(adapter, stream).argmax(1) == adapter.frozen(clean.numpy()).argmax(1))[-256:]
    assert same[::2].mean() > 0.9
    assert same[1::2].all()


def test_a_batch_gets_the_answers_of_the_default_before_its_first_gradient_step(folder):
    default = staysharp.adapt(make(), reference=calibrated(make()), precision="float32")
    adapter = edge.load(folder)
    np.testing.assert_allclose(adapter(SHIFTED[:64].numpy()), default(SHIFTED[:64]), 0, 0.1)
    assert adapter.adapted


@pytest.mark.parametrize("crops", [False, True])
def test_reset_and_a_failed_call_leave_no_trace(folder, crops, tmp_path):
    adapter = edge.load(exported(make(), tmp_path / "folder") if crops else folder, threads=1)
    first = run(adapter, SHIFTED)
    adapter.reset()
    assert adapter.health().images == 0
    with pytest.raises(InputError, match="raw pixels"):
        adapter(np.concatenate([SHIFTED[:64], np.full((64, 3, 8, 8), 200.0)]))
    np.testing.assert_array_equal(run(adapter, SHIFTED), first)


def test_a_broken_image_gets_nan_and_harms_no_other(folder):
    images = SHIFTED[:64].numpy().copy()
    images[3, 0, 0, 0] = np.inf
    logits = edge.load(folder)(images)
    assert np.isnan(logits[3]).all()
    np.testing.assert_allclose(np.delete(logits, 3, 0), edge.load(folder)(np.delete(images, 3, 0)), 0, 1e-4)


def test_pixels_are_normalized_as_the_model_expects(folder):
    adapter, pixels = edge.load(folder), np.random.default_rng(0).integers(0, 256, (3, 3, 8, 8), np.uint8)
    expected = make()(LEVELS.normalize(torch.from_numpy(pixels))).detach()
    for layout in (pixels, pixels.transpose(0, 2, 3, 1)):
        np.testing.assert_allclose(adapter(layout), expected, 0, 1e-3)
    assert adapter(pixels[:0]).shape == adapter.frozen(pixels[:0]).shape == (0, CLASSES)


@pytest.mark.parametrize(
    ("images", "message"),
    [
        ([1, 2], "NumPy array"),
        (np.zeros((1, 8, 8, 3), np.uint16), "uint16"),
        (np.zeros((8, 8, 3), np.uint8), r"image\[None\]"),
        (np.zeros((1, 8, 8, 3)), "transpose"),
        (np.zeros((1, 9, 8, 3), np.uint8), "Resize"),
        (np.zeros((1, 8, 8, 4), np.uint8), "RGB"),
    ],
)
def test_bad_batches_are_refused(folder, images, message):
    with pytest.raises(InputError, match=message):
        edge.load(folder)(images)


def test_folders_that_cannot_be_read_are_refused(copied):
    (copied / "weights.bin").write_bytes(b"cut")
    with pytest.raises(StateError, match=r"weights\.bin is missing or damaged"):
        edge.load(copied)
    (copied / "model.json").write_text(json.dumps({"format": "staysharp-export", "version": 2}))
    with pytest.raises(StateError, match="newer format"):
        edge.load(copied)
    with pytest.raises(StateError, match="not a folder that staysharp export wrote"):
        edge.load(copied / "nowhere")


def test_models_that_cannot_be_exported_are_refused(tmp_path):
    with pytest.raises(ModelError, match="staysharp calibrate"):
        exported(make(Tokens), tmp_path / "folder")
    with pytest.raises(ModelError, match="depends on the images"):
        exported(make(Branching), tmp_path / "folder")
    with pytest.raises(StateError, match="another model"):
        exported(make(), tmp_path / "folder", calibrated(make(seed=1)))
    assert not contents(tmp_path)


@pytest.mark.parametrize(
    ("model", "declared", "task"),
    [(make(), "multilabel", "multilabel"), (nn.Sequential(make().conv1, make().bn1), None, "segmentation")],
)
def test_other_tasks_are_refused_by_name(model, declared, task, tmp_path):
    with pytest.raises(ModelError, match=f"is a {task} model"):
        export(Classifier(model, LEVELS, task=declared), tmp_path / "folder")
    assert not contents(tmp_path)


@pytest.mark.parametrize("last", [nn.Identity(), nn.Sigmoid()])
def test_one_logit_is_two_classes(last, tmp_path):
    model = make(classes=1)
    export(Classifier(nn.Sequential(model, last), LEVELS), tmp_path / "folder")
    adapter, scores = edge.load(tmp_path / "folder"), model(SHIFTED).detach()
    np.testing.assert_allclose(adapter.frozen(SHIFTED.numpy()), torch.cat([0 * scores, scores], 1), 0, 0.01)
    assert np.isfinite(run(adapter, SHIFTED)).all()


def test_only_an_untouched_export_is_replaced_and_only_whole(copied, tmp_path):
    before = contents(tmp_path)
    with pytest.raises(OptionError, match="--overwrite"):
        exported(make(), copied)
    with pytest.raises(OptionError, match="holds no export"):
        exported(make(), tmp_path, overwrite=True)
    with interrupting(Path, "rename", 2), pytest.raises(KeyboardInterrupt):
        exported(make(), copied, overwrite=True)
    assert contents(tmp_path) == before
    assert Description.load(exported(make(), copied, overwrite=True)).reference is None
    assert [*tmp_path.iterdir()] == [copied]
    for name in ("staysharp/notes.txt", "README.md"):
        (copied / name).write_text("mine")
        with pytest.raises(OptionError, match=f"{name} was added or changed"):
            exported(make(), copied, overwrite=True)


DEVICE = """
import importlib.abc, os, sys

class Only(importlib.abc.MetaPathFinder):
    def find_spec(self, name, path, target=None):
        top = name.partition(".")[0]
        if top not in {*sys.stdlib_module_names, "staysharp", *REQUIRED}:
            raise ModuleNotFoundError(name, name=name)
        assert top != "onnxruntime" or os.environ["ORT_DISABLE_TELEMETRY"] == "1"

FOLDER = sys.argv[1]
REQUIRED = open(FOLDER + "/requirements.txt").read().replace(">=", " ").split()
os.environ.pop("ORT_DISABLE_TELEMETRY")
sys.meta_path.insert(0, Only())
import numpy
images = numpy.load("images.npy")
exec(open(FOLDER + "/README.md", encoding="utf-8").read().split("```python")[1].split("```")[0])
assert all(m.__file__.startswith(FOLDER) for name, m in sys.modules.items() if name.startswith("staysharp"))
numpy.save("logits.npy", logits)
"""


def test_the_readme_runs_on_the_folders_own_code_and_requirements(copied, tmp_path):
    np.save(tmp_path / "images.npy", SHIFTED)
    subprocess.run([sys.executable, "-c", DEVICE, str(copied)], cwd=tmp_path, check=True)
    adapter = edge.load(copied)
    np.testing.assert_allclose(np.load(tmp_path / "logits.npy"), adapter(SHIFTED.numpy()), 0, 1e-4)
    assert adapter.adapted
    assert "torch" not in (copied / "requirements.txt").read_text()
    exported(make(), copied, overwrite=True)  # Python's caches are no reason to refuse


def test_the_command_exports_to_the_stored_statistics(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(PLUGIN)
    words = "staysharp export --model mine.py:colours --output out --class-shares 2,1,1"
    monkeypatch.setattr(sys, "argv", words.split())
    with pytest.raises(SystemExit) as stop:
        cli.main()
    assert stop.value.code == 0
    model = Description.load(Path("out"))
    assert (model.class_shares, model.target.tolist()) == ([0.5, 0.25, 0.25], [[0] * 3, [1] * 3])
    adapter, green = edge.load("out"), np.full((1, 4, 4, 3), [0, 200, 0], np.uint8)
    assert adapter.class_names[adapter(green).argmax()] == "green"


def test_gaps_by_hand():
    own, target = Statistics(*np.array([[3.0], [4 * np.e**3]])), Statistics(*np.array([[-1.0], [4.0]]))
    np.testing.assert_allclose(gaps.by_channel(own, target), [[4], [9]], 1e-4)
    assert (gaps.early(np.arange(1.0, 8)), gaps.early(np.array([5.0, 9]))) == (1.5, 5)


def test_crops_are_padded_with_black():
    """Half of the pixels are 1 and half −1, so black is −2·√(64/63)."""
    images = np.resize([1.0, -1.0], (1, 1, 8, 8))
    [[crop]] = views.as_in_training(images, lambda bound, shape: np.full(shape, bound - 1))
    np.testing.assert_allclose([crop[-1], crop[:, -1]], -2 * (64 / 63) ** 0.5)
    np.testing.assert_array_equal(crop[:-1, :-1], images[0, 0, 1:, 1:])
