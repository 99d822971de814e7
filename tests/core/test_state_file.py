import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import safetensors.torch
import torch
from nets import Deep, Net, adapt, batches, fixed_model, make, run, same_state, two_kinds
from torch import nn

from staysharp.core import migrations, storage
from staysharp.errors import StateError


@pytest.fixture
def saved(tmp_path):
    adapter = adapt("abr")
    run(adapter, batches(2))
    adapter.save(tmp_path / "state", {"camera": "gate"})
    return tmp_path / "state"


def refused(adapter, path, cause):
    run(adapter, batches(1))
    state, content = adapter.state_dict(), path.read_bytes()
    with pytest.raises(StateError, match=cause):
        adapter.load(path)
    return same_state(adapter.state_dict(), state) and path.read_bytes() == content


def test_metadata_comes_back(saved):
    assert adapt("abr").load(saved) == {"camera": "gate"}


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[: len(b) // 2], lambda b: b[:-9] + bytes([b[-9] ^ 1]) + b[-8:]]
)
def test_a_damaged_file(saved, damage):
    saved.write_bytes(damage(saved.read_bytes()))
    assert refused(adapt("abr"), saved, "damaged")


def test_a_file_of_weights(saved):
    safetensors.torch.save_file(make().state_dict(), saved)
    assert refused(adapt("abr"), saved, "not a staysharp state")


def test_a_newer_format(saved, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(storage, "VERSION", storage.VERSION + 1)
        adapt("abr").save(saved)
    assert refused(adapt("abr"), saved, "newer format")


def test_another_model(saved):
    assert refused(adapt("abr", make(seed=1)), saved, "another model")


@pytest.mark.parametrize(
    "options",
    [{"method": "tent"}, {"reset": "dss"}, {"lr": 1}, {"optimizer": partial(torch.optim.Adam, lr=1)}],
)
def test_another_recipe(saved, options):
    assert refused(adapt(**{"method": "abr"} | options), saved, "another recipe")


def test_a_failed_save_keeps_the_old_file(saved, monkeypatch):
    def full(_descriptor):
        raise OSError(28, "No space left on device")

    content = saved.read_bytes()
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(OSError, match="No space"):
        adapt("abr").save(saved)
    assert [path.read_bytes() for path in saved.parent.iterdir()] == [content]


def test_importing_loads_nothing_heavy():
    heavy = "torchvision", "timm", "transformers", "ray", "plotly", "sklearn", "PIL", "typer"
    code = f"import staysharp, sys; staysharp.adapt; print([m for m in {heavy} if m in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


STORED = Path(__file__).with_name("stored")


def test_a_stored_file_of_version_1_opens_whole_and_goes_on():
    """Saved after `batches(9)`. Never write these files again: a new version adds its own."""
    path = STORED / "v1-abr.safetensors"
    adapter, replayed = (adapt("abr", fixed_model()) for _ in range(2))
    adapter.load(path)
    stored, held = safetensors.torch.load_file(path), adapter.state_dict()
    assert all(torch.equal(tensor, held[key]) for key, tensor in stored.items() if key != storage.LAYOUT)
    run(replayed, batches(9))
    probe = batches(3, seed=1)
    torch.testing.assert_close(run(adapter, probe), run(replayed, probe), atol=0.3, rtol=0.05)


@pytest.mark.parametrize("name", ["v1-auto", "v2-auto"])
def test_early_files_of_auto_predict_with_their_weights_and_statistics_and_go_on_learning(name):
    """Each was saved after `batches(9)`."""
    path, model, adapter = STORED / f"{name}.safetensors", fixed_model(), adapt("auto", fixed_model())
    fields = storage.read(path)["now"]
    weights = iter(fields["recipe.statistics.weights"].split(8))
    moments = zip(*(values.split(8) for values in fields["recipe.statistics.moments"]), strict=True)
    for layer in (model.bn1, model.bn2):
        layer.weight.data, layer.bias.data = next(weights), next(weights)
        layer.running_mean, layer.running_var = next(moments)
    adapter.load(path)
    [probe] = batches(1, seed=1)
    assert (model(probe) - fixed_model()(probe)).abs().max() > 1
    torch.testing.assert_close(adapter.predict(probe), model(probe), atol=1e-2, rtol=1e-3)
    assert any((adapter(images), adapter.last_step.updated)[1] for images in batches(40, seed=2))


def test_a_migrated_file_is_still_refused_by_another_method_or_policy():
    for method, reset in [("tent", None), ("auto", "dss")]:
        with pytest.raises(StateError, match="another recipe"):
            adapt(method, fixed_model(), reset=reset).load(STORED / "v1-auto.safetensors")


@pytest.mark.parametrize("reset", [None, "abr", "asr"])
def test_files_of_version_2_keep_their_domains_under_any_policy(reset):
    """Each was saved after `batches(8, 64)` and `batches(2, 64, shift=3)`, with its next prediction as metadata."""
    path = STORED / f"v2-deep-{reset or 'auto'}.safetensors"
    adapter = adapt("auto", fixed_model(Deep), reset=reset)
    expected = torch.tensor(json.loads(adapter.load(path)["prediction"]))
    torch.testing.assert_close(adapter.predict(batches(1, 4, shift=3)[0]), expected, atol=1e-2, rtol=1e-3)
    remembered = adapter._engine.recipe.readout.domains.bank.remembered
    assert [domain.choice for domain in remembered] == ["full"] * (reset is None)
    assert run(adapter, batches(30, 64, seed=1)).isfinite().all()


def group_norm_model():
    return fixed_model(partial(Net, partial(nn.GroupNorm, 2)))


@pytest.mark.parametrize(
    ("name", "method", "model", "options"),
    [
        ("v3-auto-groupnorm", "auto", group_norm_model, {"lr": 0.05}),
        ("v3-tent-pixels", "tent", fixed_model, {"reset": "pixels"}),
        ("v4-lanes", "auto", partial(fixed_model, Deep), {"lanes": 2}),
        ("v5-labels", "auto", partial(fixed_model, Deep), {}),
    ],
)
def test_more_stored_files_predict_as_they_did(name, method, model, options):
    """Each has as metadata its prediction of `two_kinds(1, 8, seed=1)`."""
    adapter, [images] = adapt(method, model(), **options), two_kinds(1, 8, seed=1)
    expected = torch.tensor(json.loads(adapter.load(STORED / f"{name}.safetensors")["prediction"]))
    assert (expected - model()(images)).abs().max() > 0.1
    torch.testing.assert_close(adapter.predict(images), expected, atol=1e-2, rtol=1e-3)
    assert run(adapter, two_kinds(3, seed=2)).isfinite().all()


@pytest.mark.parametrize("name", ["v4-lanes.safetensors", "v5-labels.safetensors"])
def test_every_stored_field_of_auto_is_still_declared(name):
    """The names of fields are the file's schema. To rename one, add a version and a migration."""
    content, engine = storage.read(STORED / name), adapt("auto", fixed_model(Deep))._engine
    migrations.upgrade(content, engine.network)
    assert content["now"].keys() <= engine.state.snapshot().keys()


def test_a_stored_file_keeps_its_health_and_its_labels():
    adapter = adapt("auto", fixed_model(Deep))
    expected = json.loads(adapter.load(STORED / "v5-labels.safetensors")["health"])
    health = adapter.health().as_dict()
    assert (health["labels"], health["class_rates"]) == (14, expected["class_rates"])
    assert health["gain"] == pytest.approx(expected["gain"], abs=0.01)


def test_a_stored_file_of_a_divided_stream_goes_on_in_its_lanes():
    """Saved after `two_kinds(12)`, with its next prediction as metadata."""
    adapter = adapt("auto", fixed_model(Deep), lanes=2)
    expected = torch.tensor(json.loads(adapter.load(STORED / "v3-lanes.safetensors")["prediction"]))
    [images] = two_kinds(1, seed=1)
    torch.testing.assert_close(adapter.predict(images[:4]), expected, atol=1e-2, rtol=1e-3)
    adapter(images)
    assert adapter.last_step.signals["lanes"] == 2


class Staged(Net):
    """Ends in four stages, under other names than timm's."""

    def __init__(self):
        super().__init__()
        blocks = (nn.Sequential(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8), nn.Conv2d(8, 8, 1)) for _ in range(4))
        self.stages = nn.Sequential(*map(nn.Sequential, blocks))

    def features(self, images):
        x = self.bn1(self.conv1(images)).relu()
        return nn.functional.avg_pool2d(self.stages(x) + x, 4).flatten(1)


@pytest.mark.parametrize(
    ("method", "options"),
    [("sar", {}), ("deyo", {}), ("rotta", {}), ("auto", {}), ("auto", {"prior_correction": True})],
)
def test_files_of_version_3_go_on_and_can_be_saved_again(method, options, tmp_path):
    """Each was saved after `batches(6)`, with its next prediction as metadata."""
    adapter, again = (adapt(method, fixed_model(Staged), **options) for _ in range(2))
    expected = torch.tensor(json.loads(adapter.load(STORED / f"v3-{method}.safetensors")["prediction"]))
    torch.testing.assert_close(adapter.predict(batches(1, 4, seed=1)[0]), expected, atol=1e-2, rtol=1e-3)
    adapter.save(tmp_path / "state")
    again.load(tmp_path / "state")
    assert torch.equal(run(adapter, batches(5, seed=2)), run(again, batches(5, seed=2)))


def test_a_file_of_version_3_keeps_the_layers_that_it_trained():
    adapter = adapt("sar", fixed_model(Staged))
    assert adapter.parameter_counts()[0] == 5 * 16
    adapter.load(STORED / "v3-sar.safetensors")
    assert adapter.parameter_counts()[0] == 6 * 16


SWAPPING = """
import itertools, os, shutil
for name in itertools.cycle(["1", "500"]):
    os.replace(shutil.copy(name, "next"), "state")
"""


def test_a_file_that_is_replaced_while_it_is_read_is_read_whole(tmp_path):
    for name, count in [("1", 1), ("500", 500), ("state", 1)]:
        storage.write(tmp_path / name, {"values": torch.full((count,), count)})
    counts = []
    with subprocess.Popen([sys.executable, "-c", SWAPPING], cwd=tmp_path) as writer:
        try:
            while writer.poll() is None and counts.count(500) < 500:
                values = storage.read(tmp_path / "state")["values"]
                assert (values == len(values)).all()
                counts.append(len(values))
        finally:
            writer.kill()
    assert 500 in counts
