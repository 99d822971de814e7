"""`staysharp calibrate`, and its reference in `staysharp run`."""

import io
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from run_kit import COMMON, film, interrupting, pack, paint, rows

from staysharp import Reference, cli, zoo
from staysharp.apps import adapters
from staysharp.apps.calibrate import spread
from staysharp.apps.run.loop import Predictor


@pytest.fixture
def calibrate(run, monkeypatch, capsys):
    def calibrate(arguments, output="a.reference", status=0, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        monkeypatch.setattr(
            sys, "argv", f"staysharp calibrate {COMMON} --output {output} {arguments}".split()
        )
        with pytest.raises(SystemExit) as stop:
            cli.main()
        out, err = capsys.readouterr()
        assert stop.value.code == status, err
        return err if status else " ".join(out.split())

    return calibrate


def coloured(*counts, seed=0):
    """So many red, green and blue pictures, in that order, and their labels."""
    labels = np.repeat(range(len(counts)), counts)
    images = np.random.default_rng(seed).integers(0, 60, (len(labels), 4, 4, 3), dtype=np.uint8)
    images[range(len(labels)), :, :, labels] += 150
    return {"images": images, "labels": labels}


def folders(**counts):
    for channel, (name, count) in enumerate(counts.items()):
        for index in range(count):
            paint(f"clean/{name}/{index}.png", channel, index)
    return sorted(Path("clean").rglob("*.png"))


def counts():
    return Reference.load("a.reference").counts.tolist()


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.integers(0, 10**9), st.integers(1, 50), st.integers(0, 99))
def test_the_sample_has_one_image_from_each_stretch(total, count, seed):
    chosen = sorted(spread(total, count, seed))
    count = min(count, total)
    assert len(chosen) == count
    assert all(at * total // count <= each < (at + 1) * total // count for at, each in enumerate(chosen))


def test_the_sample_is_seeded_and_follows_no_cycle():
    assert spread(1000, 100, 0) == spread(1000, 100, 0) != spread(1000, 100, 1)
    assert {position % 10 for position in spread(1000, 100, 0)} == set(range(10))


def test_class_folders_keep_their_shares(calibrate):
    folders(red=60, green=20)
    summary = calibrate("clean --images 40")
    assert "Images: 40 of 80 Labels: used Estimates: runs with this reference estimate" in summary
    assert "Classes: 1 of 3 have no images: 'blue'" in summary
    assert counts() == [30, 10, 0]


def test_labels_come_from_npz_files_by_their_class_names(calibrate):
    np.savez_compressed("a.npz", **coloured(48, 16), classes=["blue", "red", "green"])
    np.savez("b.npz", **coloured(0, 32))
    assert "Labels: used" in calibrate("a.npz b.npz --images 48")
    assert counts() == [8, 16, 24]


@pytest.mark.parametrize("data", ["a.npy", "a.npz", "a.tar", "a.mov", "clean", "-"])
def test_unlabelled_input_is_sampled_to_its_end(calibrate, data):
    images, files = coloured(32, 16, 16)["images"], folders(a=32, b=16, c=16)
    np.save("a.npy", images)
    np.savez("a.npz", images)
    film("a.mov", images)
    pack("a.tar", {str(file): file.read_bytes() for file in files})
    summary = calibrate(f"{data} --images 32", stdin="\n".join(map(str, files)).encode())
    assert "Images: 32 of 64 Labels: not used" in summary
    assert counts() == [16, 8, 8]


def test_unreadable_files_are_counted_and_others_stand_in(calibrate):
    folders(red=40, green=40)
    for index in range(4):
        Path(f"clean/green/{index}.png").write_text("no picture")
    assert "Images: 76 of 80" in (summary := calibrate("clean"))
    assert "Unreadable: 4 skipped, such as 'green/0.png'" in summary
    calibrate("clean --images 40 --overwrite")
    assert counts() == [20, 20, 0]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("in", "at least 32"),
        ("cut.npz", "No image could be read. Unreadable: 1 skipped, such as 'cut.npz'"),
        ("short.npz", "40 images but 2 labels"),
        ("high.npz", "has 3 classes"),
        ("in --images 10001", "32 to 10,000"),
    ],
)
def test_bad_data_is_refused(calibrate, data, cause):
    Path("cut.npz").write_text("PK")
    np.savez("short.npz", **coloured(40) | {"labels": [0, 1]})
    np.savez("high.npz", **coloured(40) | {"labels": [3] * 40})
    assert cause in calibrate(data, status=1)
    assert not Path("a.reference").exists()


@pytest.mark.parametrize(
    ("output", "cause"),
    [
        ("kept", "exists already"),
        ("absent/a.reference", "folder is missing"),
        ("in", "not a regular file"),
        ("-", "cannot be printed"),
        ("a.npz --overwrite", "named twice"),
        ("mine.py --overwrite", "named twice"),
    ],
)
def test_a_bad_output_is_refused_before_the_model_loads(calibrate, monkeypatch, output, cause):
    np.savez("a.npz", **coloured(40))
    Path("kept").write_text("mine")
    monkeypatch.delattr(zoo, "load")
    assert cause in calibrate("a.npz", output, status=1)
    assert Path("kept").read_text() == "mine"


@pytest.fixture
def references(calibrate):
    for seed, name in enumerate("ab"):
        np.savez(f"{name}.npz", **coloured(16, 16, 16, seed=seed))
        calibrate(f"{name}.npz", f"{name}.reference")


def record():
    return json.loads(Path("predictions.csv.run.json").read_text())


@pytest.mark.usefixtures("references")
def test_a_run_records_its_reference_and_shares(run):
    assert "Method: auto Precision" in run()
    assert (record()["reference"], record()["adapter"]["readout"]["review"]["targets"]["reference"]) == (
        None,
        None,
    )
    summary = run("--overwrite --reference a.reference --class-shares 2,1,1")
    assert "Method: auto Reference: a.reference" in summary
    targets = record()["adapter"]["readout"]["review"]["targets"]
    assert (targets["reference"]["images"], targets["class_shares"]) == (48, [0.5, 0.25, 0.25])
    assert record()["reference"]


def test_auto_calibrates_from_a_bounded_shuffled_part_of_the_source_data(run, monkeypatch):
    np.savez("sorted.npz", **coloured(50, 50, 50))
    monkeypatch.setattr(adapters, "REFERENCE_IMAGES", 42)
    made, describe = [], Reference.describe
    monkeypatch.setattr(Reference, "describe", lambda self: made.append(self) or describe(self))
    assert "Reference: calibrated from sorted.npz" in run("--source-data sorted.npz")
    assert (made[0].images, made[0].counts.all()) == (42, True)


@pytest.mark.usefixtures("references")
@pytest.mark.parametrize(("option", "kind"), [("--reference", "reference"), ("--source-data", "npz")])
def test_a_run_resumes_only_with_the_same_reference(run, option, kind):
    command = f"--state s --save-every 0 {option}"
    with interrupting(Predictor, "__call__", 3):
        run(f"{command} a.{kind}", status=130)
    assert "reference" in run(f"{command} b.{kind}", status=1)
    shutil.move(f"a.{kind}", f"moved.{kind}")
    assert "resumed after 8 rows" in run(f"{command} moved.{kind}")
    assert len(rows()) == 12


@pytest.mark.usefixtures("references")
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--reference a.reference --output a.reference --overwrite", "named twice"),
        ("--option reference=a.reference --state ./a.reference", "named twice"),
        ("--reference a.reference --option reference=b.reference", "given twice"),
        ("--reference absent", "no reference"),
        ("--class-shares most,few", "0.97,0.03"),
        ("--class-shares 0.9,0.1", "3 classes"),
    ],
)
def test_a_run_refuses_and_keeps_the_reference(run, arguments, cause):
    assert cause in run(arguments, status=1)
    assert counts() == [16, 16, 16]
    assert not Path("predictions.csv").exists()
