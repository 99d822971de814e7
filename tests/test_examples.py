"""The scripts in examples/."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image
from sklearn.datasets import load_sample_image

from staysharp import zoo
from staysharp.model.outputs import logits_of
from staysharp.streams.images import read_image

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run_example(tmp_path, monkeypatch, capsys):
    """Runs a script in an empty folder, and returns the `name: value` lines that it prints."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES)

    def run_example(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script, *arguments])
        with torch.random.fork_rng():
            runpy.run_path(str(EXAMPLES / script), run_name="__main__")
        return dict(re.findall(r"^(\S+): (.+)$", capsys.readouterr().out, re.MULTILINE))

    return run_example


def test_the_manual_lists_every_example():
    listed = re.findall(r"\(\.\./examples/(.+?)\)", (EXAMPLES.parent / "docs/examples.md").read_text("utf-8"))
    assert sorted(listed) == sorted(script.name for script in EXAMPLES.glob("*.py"))


@pytest.mark.parametrize(
    ("script", "model"),
    [("timm_model.py", "timm:resnet18.tv_in1k"), ("hugging_face.py", "hf:microsoft/resnet-50")],
)
def test_clean_photographs_get_the_pretrained_models_own_answers(run_example, script, model):
    classifier, expected = zoo.load(model), {}
    for name in ("china.jpg", "flower.jpg"):
        Image.fromarray(load_sample_image(name)).save(name)
        image = classifier.preprocessing.prepare(read_image(Path(name)))
        logits = logits_of(classifier.module(classifier.preprocessing.normalize(image[None])))
        expected[name] = classifier.class_names[logits.argmax()]
    assert run_example(script, ".") == expected


@pytest.mark.parametrize("script", ["own_module.py", "lightning_predict.py", "export_onnx.py"])
def test_adapting_recovers_accuracy_in_dim_light(run_example, script):
    printed = run_example(script)
    frozen, adapted = (float(printed[name].rstrip("%")) for name in ("Frozen", "Adapted"))
    assert adapted > max(frozen + 20, 80)
