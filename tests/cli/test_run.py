import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from run_kit import COMPARISON, column, film, paint, rows

from staysharp.apps.run.loop import Predictor
from staysharp.cli.options import model_overrides, parse_settings
from staysharp.spreadsheet import as_text


def test_rows_and_summary(run):
    Image.new("RGB", (9, 7), "blue").save("in/frame_12.png")
    summary = run("--method source --precision float32")
    assert list(rows()[0]) == [
        "file",
        "class_index",
        "class_name",
        "confidence",
        "reset",
        "error",
        *COMPARISON,
    ]
    assert column("file") == [f"frame_{index}.png" for index in range(13)]
    assert column("class_name") == ["red", "green", "blue"] * 4 + ["blue"]
    assert float(rows()[12]["confidence"]) == pytest.approx(np.e**4 / (np.e**4 + 2), abs=1e-4)
    assert "Images: 13 Unreadable: 0 Resets: 0" in summary
    assert "cannot score: the images are not in class folders" in summary
    record = json.loads(Path("predictions.csv.run.json").read_text())
    assert (record["format"], record["images"], record["order"]) == (1, 13, "natural")


def test_top_k_as_csv_and_as_json_lines(run):
    Path("two").mkdir()
    Image.new("RGB", (4, 4), (51, 255, 0)).save("two/=a.png")
    Path("two/b.png").touch()
    run("--method source --precision float32 --top-k 2", "two")
    run("--method source --precision float32 --top-k 9 --output p.jsonl", "two")
    expected = np.exp([4, 0.8, 0]) / np.exp([4, 0.8, 0]).sum()
    assert list(rows()[0])[5:] == ["error", "class_index_2", "class_name_2", "confidence_2", *COMPARISON]
    assert column("class_name_2") == ["red", ""]
    assert float(column("confidence_2")[0]) == pytest.approx(expected[1], abs=1e-5)
    good, bad = map(json.loads, Path("p.jsonl").read_text().splitlines())
    assert (good["file"], good["class_index"], good["reset"], good["error"]) == ("=a.png", 1, False, None)
    assert [guess["class_name"] for guess in good["top"]] == ["green", "red", "blue"]
    assert [guess["confidence"] for guess in good["top"]] == pytest.approx(expected, abs=1e-5)
    assert (bad["confidence"], bad["error"], bad["top"]) == (None, "empty file", [])
    assert run("--method source --precision float32 --top-k 2 --output -", "two").split() == (
        Path("predictions.csv").read_text().split()
    )


def test_unreadable_files_keep_their_rows_and_change_no_other(run):
    run("--method tent --output clean.csv")
    Path("in/frame_1a.png").write_bytes(b"")
    Path("in/frame_5a.jpg").write_text("no picture")
    Path("in/z.png").write_bytes(Path("in/frame_0.png").read_bytes()[:60])
    Path("in/notes.txt").write_text("hello")
    summary = run("--method tent")
    assert [row for row in rows() if not row["error"]] == rows("clean.csv")
    assert list(rows()[2].values()) == ["frame_1a.png", "", "", "", "0", "empty file", "0", "0", "", "", ""]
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
    assert "--shuffle" not in run("--overwrite", "classes")
    assert "--shuffle" not in run("--method lame --overwrite", "classes")
    assert "--shuffle" not in run("--method bn --overwrite --batch-size 25", "classes")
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


def test_slow_change_in_a_video_adds_up_in_batches_of_any_size(run):
    ramp = np.broadcast_to(np.linspace(20, 230, 4)[:, None, None], (4, 4, 3))
    turning = [(1 - share) * ramp + share * ramp.swapaxes(0, 1) for share in np.linspace(0, 1, 60)]
    film("a.mov", np.uint8(turning))
    summaries = [run(f"--batch-size {size} --overwrite", "a.mov") for size in (1, 7, 64)]
    (skipped,) = {int(re.search(r"Skipped: (\d+)", summary)[1]) for summary in summaries}
    assert 30 < skipped < 57
    assert len(rows()) == 60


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
def test_a_stopped_run_without_state_leaves_nothing_behind(run, monkeypatch, failure, status):
    def predict(self, batch, position, real=Predictor.__call__):
        if position:
            raise failure
        return real(self, batch, position)

    monkeypatch.setattr(Predictor, "__call__", predict)
    Path("out").mkdir()
    run("--output out/p.csv", status=status)
    assert list(Path("out").iterdir()) == []


@pytest.mark.parametrize(
    ("folder", "arguments", "message"),
    [
        ("absent", "", "no file or folder absent"),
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
        ("in/frame_0.png", "--output in/frame_0.png --overwrite", "different files"),
        ("in empty", "", "one folder, or files"),
        ("in/frame_0.png", "--shuffle", "needs a folder"),
        ("in", "--output - --state s", "need an --output file"),
        ("in", "--format json", "jsonl"),
        ("in", "--report mine.py", ".html"),
        ("-", "", "the input is empty"),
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
