import csv
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import staysharp
from staysharp import cli
from staysharp.cli.options import model_overrides, parse_settings
from staysharp.predict import job
from staysharp.spreadsheet import as_text

# Its logits are the picture's normalized mean red, green and blue, times four.
PLUGIN = """
from torch import nn
import staysharp
from staysharp.zoo import Classifier, Preprocessing

def colours():
    head = nn.Linear(3, 3, bias=False)
    nn.init.eye_(head.weight).data *= 4
    module = nn.Sequential(nn.BatchNorm2d(3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), head)
    return Classifier(module, Preprocessing((4, 4), (0, 0, 0), (1, 1, 1)), ["red", "green", "blue"])

def before_second():
    return staysharp.resets.At([1])

def frozen():
    return staysharp.METHODS["source"]()
"""


def paint(name, channel, seed=0):
    pixels = np.random.default_rng(seed).integers(0, 60, (4, 4, 3), dtype=np.uint8)
    pixels[..., channel] += 150
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(name, "PNG")


def rows(path="predictions.csv"):
    with Path(path).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def column(name):
    return [row[name] for row in rows()]


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs the command in a folder with 12 frames, and returns its output if it exits as expected."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(staysharp, "tune_process", lambda: None)
    Path("mine.py").write_text(PLUGIN)
    for index in range(12):
        paint(f"in/frame_{index}.png", index % 3, index)

    def run(arguments="", folder="in", status=0):
        common = f"staysharp run {folder} --model mine.py:colours --batch-size 4 --device cpu"
        monkeypatch.setattr(sys, "argv", f"{common} {arguments}".split())
        with pytest.raises(SystemExit) as stop:
            cli.main()
        out, err = capsys.readouterr()
        assert stop.value.code == status, err
        return err if status else " ".join(out.split())

    return run


def test_rows_and_summary(run):
    Image.new("RGB", (9, 7), "blue").save("in/frame_12.png")
    summary = run("--method source --precision float32")
    assert list(rows()[0]) == ["file", "class_index", "class_name", "confidence", "reset", "error"]
    assert column("file") == [f"frame_{index}.png" for index in range(13)]
    assert column("class_name") == ["red", "green", "blue"] * 4 + ["blue"]
    assert float(rows()[12]["confidence"]) == pytest.approx(np.e**4 / (np.e**4 + 2), abs=1e-4)
    assert "Images: 13 Unreadable: 0 Resets: 0" in summary
    assert "cannot score: the images are not in class folders" in summary
    record = json.loads(Path("predictions.csv.run.json").read_text())
    assert (record["format"], record["images"], record["order"]) == (1, 13, "natural")


def test_unreadable_files_keep_their_rows_and_change_no_other(run):
    run("--method tent --output clean.csv")
    Path("in/frame_1a.png").write_bytes(b"")
    Path("in/frame_5a.jpg").write_text("no picture")
    Path("in/z.png").write_bytes(Path("in/frame_0.png").read_bytes()[:60])
    Path("in/notes.txt").write_text("hello")
    summary = run("--method tent")
    assert [row for row in rows() if not row["error"]] == rows("clean.csv")
    assert list(rows()[2].values()) == ["frame_1a.png", "", "", "", "0", "empty file"]
    assert "not an image" in rows()[7]["error"]
    assert "truncated" in rows()[14]["error"]
    assert "Images: 12 Unreadable: 3" in summary
    assert "not images: 1, such as 'notes.txt'" in summary


def test_class_folders_are_scored_and_can_be_shuffled(run):
    for index in range(24):
        paint(f"classes/{('green', 'blue')[index % 2]}/{index}.png", 1 + index % 2, index)
    paint("classes/blue/wrong.png", 0)
    assert "Accuracy: 96.00% (24 of 25)" in (frozen := run("--method source", "classes"))
    files = column("file")
    summary = run("--method bn --overwrite --compare-frozen", "classes")
    assert "Frozen: 96.00% (24 of 25)" in summary
    assert "Pass --shuffle" in summary
    results = []
    for seed in (0, 0, 1):
        summary = run(f"--method bn --overwrite --shuffle --seed {seed} --batch-size 13", "classes")
        assert "Accuracy: 96.00%" in summary
        assert "--shuffle" not in summary + frozen
        assert column("file") == files
        results.append(rows())
    assert results[0] == results[1] != results[2]


def test_it_says_why_it_cannot_score(run):
    paint("pets/dog/a.png", 0)
    assert "cannot score: 'dog' is not a class" in run("--method source", "pets")
    paint("pets/b.png", 0)
    assert "cannot score: 'b.png' is not in a class folder" in run("--method source --overwrite", "pets")


@pytest.mark.parametrize(
    ("arguments", "marked"),
    [("--reset periodic --option reset.every=2", [7]), ("--reset mine.py:before_second", [4])],
)
def test_each_reset_marks_one_row(run, arguments, marked):
    assert "Resets: 1" in run(f"--method tent {arguments}")
    assert [index for index, cell in enumerate(column("reset")) if cell == "1"] == marked


def test_blank_and_repeated_frames_are_predicted(run):
    for index in range(9):
        Image.new("RGB", (4, 4)).save(f"in/blank_{index}.png")
        paint(f"in/same_{index}.png", 1)
    assert "Images: 30 Unreadable: 0" in run()
    assert all(0 < float(cell) <= 1 for cell in column("confidence"))


def test_a_terminal_gets_a_progress_bar(run, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    Path("broken").mkdir()
    Path("broken/a.png").touch()
    assert "1/1" in run(folder="broken", status=1)  # a failed run is the one that returns stderr


def test_a_method_from_a_file(run):
    run("--method source --output source.csv")
    run("--method mine.py:frozen")
    assert rows() == rows("source.csv")


def test_source_data_reaches_the_method(run):
    assert "source" in run("--method eata", status=1)
    for index in range(6):
        paint(f"clean/{index % 3}/{index}.png", index % 3, index)
    assert "Images: 12" in run("--method eata --source-data clean")


def test_state_carries_learning_to_the_next_run(run):
    learning = "--method tent --option lr=0.1 --option repeat_tolerance=none"
    run(f"{learning} --output whole.csv")
    Path("later").mkdir()
    for index in range(8, 12):
        Path(f"in/frame_{index}.png").rename(f"later/frame_{index}.png")
    assert "(new)" in run(f"{learning} --state s --output first.csv")
    assert "(continued)" in run(f"{learning} --state s --output second.csv", "later")
    run(f"{learning} --output fresh.csv", "later")
    assert rows("first.csv") + rows("second.csv") == rows("whole.csv")
    assert rows("second.csv") != rows("fresh.csv")


def test_a_foreign_state_file_is_left_alone(run):
    Path("s").write_text("my notes")
    run("--state s", status=1)
    assert Path("s").read_text() == "my notes"
    assert not Path("predictions.csv").exists()


def test_names_stay_text(run):
    names = ["=1+1.png", 'a,"b"\n<i>.png', os.fsdecode(b"caf\xe9.png"), "猫 1.PNG"]
    for name in names:
        paint(f"odd/{name}", 0)
    Path("names.txt").write_text('@SUM(1,"2")\nb\nc\n')
    run("--method source --class-names names.txt", "odd")
    assert column("file") == ["'=1+1.png", names[1], "caf\\udce9.png", names[3]]
    assert set(column("class_name")) == {'\'@SUM(1,"2")'}
    assert [as_text(cell) for cell in ("-1", " +1", "\tx", "a=b", "")] == ["'-1", "' +1", "'\tx", "a=b", ""]


def test_an_existing_output_is_kept(run):
    Path("predictions.csv").write_text("earlier")
    assert "--overwrite" in run(status=1)
    assert Path("predictions.csv").read_text() == "earlier"


@pytest.mark.parametrize(
    ("failure", "status"), [(KeyboardInterrupt(), 130), (OSError(28, "No space left"), 1)]
)
def test_a_stopped_run_leaves_nothing_behind(run, monkeypatch, failure, status):
    def classify(batch, *rest, real=job.classify):
        if batch[0].position:
            raise failure
        return real(batch, *rest)

    monkeypatch.setattr(job, "classify", classify)
    Path("out").mkdir()
    run("--output out/p.csv --state out/s", status=status)
    assert list(Path("out").iterdir()) == []


@pytest.mark.parametrize(
    ("folder", "arguments", "message"),
    [
        ("absent", "", "no folder absent"),
        ("empty", "", "no images in empty"),
        ("broken", "", "No image could be classified ('a.png': empty file)"),
        ("in", "--method tnet", "tent"),
        ("in", "--reset dds", "dss"),
        ("in", "--option lr", "KEY=VALUE"),
        ("in", "--option colour=1", "colour"),
        ("in", "--method tent --option lr=fast", "lr"),
        ("in", "--option seed=1", "not an option of a method"),
        ("in", "--option reset.every=1", "needs --reset"),
        ("in", "--reset periodic --option reset.evry=1", "evry"),
        ("in", "--precision 8", "float32"),
        ("in", "--device cuda:99", "no device"),
        ("in", "--mean grey", "--mean takes numbers"),
        ("in", "--class-names absent.txt", "absent.txt: No such file"),
        ("in", "--source-data absent", "no source data"),
        ("in", "--weights absent.pt", "no weights file"),
        ("in", "--output absent/p.csv", "folder is missing"),
        ("in", "--state absent/s", "folder is missing"),
        ("in", "--output empty --overwrite", "not a regular file"),
        ("in", "--state predictions.csv", "different files"),
    ],
)
def test_bad_input_gets_one_line(run, folder, arguments, message):
    for name in ("empty", "broken"):
        Path(name).mkdir()
    Path("broken/a.png").touch()
    (line,) = run(arguments, folder, status=1).splitlines()
    assert message in line


def test_option_values():
    settings = parse_settings(["lr=1e-3", "a-b=2", "c=False", "d=none", "e=x=y", "f=[1, 2]"])
    assert settings == {"lr": 0.001, "a_b": 2, "c": False, "d": None, "e": "x=y", "f": [1, 2]}
    assert model_overrides("24X32", "(0.1, 0.2, 0.3)") == {"size": [24, 32], "mean": [0.1, 0.2, 0.3]}


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "staysharp", "run", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--compare-frozen" in result.stdout
    assert "torch" not in result.stderr


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_agrees_with_the_cpu(run):
    run("--method tent --output cpu.csv")
    run("--method tent --device cuda --compare-frozen")
    assert column("class_index") == [row["class_index"] for row in rows("cpu.csv")]
