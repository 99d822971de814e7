import json
import os
import random
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock
from PIL import Image
from run_kit import class_folders, column, drifting, film, interrupting, pack, paint, rows, start, status_of

from staysharp.apps.run import delivery, job, progress
from staysharp.core import storage

LEARNING = "--method tent --option lr=0.1 --reset periodic --option reset.every=2"
SAVING = f"{LEARNING} --state s --save-every 0"
LISTING = "".join(f"in/frame_{index}.png\n" for index in range(12)).encode()
OUTPUT = Path("predictions.csv")


def files():
    return {path.name: (path.read_bytes(), path.stat().st_mtime_ns) for path in Path().glob("[ps]*")}


@pytest.mark.parametrize("source", ["in", "in --shuffle", "a.mov", "a.tar.gz b.npz", "-"])
def test_every_input_resumes_from_rows_that_outran_the_state(run, source):
    paint('in/frame_3\n"x.png', 0)
    Path("in/frame_1a.png").touch()
    film("a.mov", drifting(14))
    pack("a.tar.gz", {path.name: path.read_bytes() for path in Path("in").iterdir()}, "w:gz")
    np.savez("b.npz", drifting(6))
    run(f"{LEARNING} --output whole.csv", source, stdin=LISTING)
    with interrupting(storage, "write", 3):
        run(f"{SAVING} --output {OUTPUT}", source, status=130, stdin=LISTING)
    assert not list(Path().glob(f"{OUTPUT}.run.json" if source == "-" else str(OUTPUT)))
    assert "resumed after" in run(f"{SAVING} --output {OUTPUT}", source, stdin=LISTING)
    assert OUTPUT.read_bytes() == Path("whole.csv").read_bytes()
    assert not list(Path().glob("*.partial"))


@pytest.mark.parametrize(
    ("owner", "name", "shuffle"),
    [(job, "write_report", ""), (delivery, "publishing", ""), (job, "replacing", "--shuffle")],
)
def test_a_stop_after_the_last_save_only_leaves_the_files_to_write(run, owner, name, shuffle):
    run(f"{LEARNING} {shuffle} --output whole.csv --report whole.html")
    with interrupting(owner, name, 1):
        run(f"{SAVING} {shuffle} --report r.html", status=130)
    assert not OUTPUT.exists()
    assert "unfinished run" in run(f"{SAVING} --output other.csv", status=1)
    run(f"{SAVING} {shuffle} --report r.html")
    assert rows() == rows("whole.csv")
    assert Path("r.html").exists()


@pytest.mark.parametrize("arguments", ["in", "in --shuffle --method auto", f"- --output {OUTPUT}"])
def test_kills_at_random_moments_change_nothing(run, arguments):
    for index, image in enumerate(drifting(300, [140])):
        Image.fromarray(image).save(f"in/frame_{index}.png")
    Path("list").write_text("".join(f"in/frame_{index}.png\n" for index in range(300)))
    command = arguments + ("" if "auto" in arguments else f" {LEARNING}")
    assert status_of(start(f"{command} --output whole.csv --state whole", stdin="list")) == 0
    chance, state, reached = random.Random(0), Path("s"), {0}
    command += " --state s --save-every 0.01"

    def saved():
        return progress.Progress.read(storage.read(state)["metadata"], state)

    for _ in range(4):
        process = start(command, stdin="list")
        while process.is_alive() and not (state.exists() and saved().cursor.rows > max(reached)):
            time.sleep(0.005)
        time.sleep(chance.uniform(0, 0.03))
        process.kill()
        assert status_of(process) in (0, -signal.SIGKILL), Path("stderr.txt").read_text()
        assert saved().finished or arguments[0] == "-" or not OUTPUT.exists()
        reached.add(saved().cursor.rows)
    assert reached - {0, 300}
    assert status_of(start(command, stdin="list")) == 0
    assert OUTPUT.read_bytes() == Path("whole.csv").read_bytes()
    ended, unbroken = (storage.flatten(storage.read(name)["now"]) for name in ("s", "whole"))
    assert all(ended[name].equal(tensor) for name, tensor in unbroken.items())


def test_writes_that_fail_lose_nothing(run):
    np.save("a.npy", drifting(400))
    command = "--method tent --top-k 3 --format jsonl --batch-size 16"
    run(f"{command} --output whole.jsonl --report whole.html", "a.npy")
    command += " --state s --save-every 0 --report r.html"
    for limit, left in [
        (3000, None),
        (60_000, True),
        (500_000, False),
    ]:  # hits the state, the rows, the report
        assert status_of(start(f"a.npy {command}", file_size=limit)) == 1
        assert Path("stderr.txt").read_text().startswith("Error: File too large. Mend that and run the same")
        assert not Path("predictions.jsonl").exists()
        saved = Path("s").exists() and progress.Progress.read(storage.read("s")["metadata"], "s")
        assert (not saved.finished if saved else None) == left
    assert "Images: 400" in run(command, "a.npy")
    assert Path("predictions.jsonl").read_bytes() == Path("whole.jsonl").read_bytes()


@pytest.mark.parametrize("arguments", ["", "--overwrite", "--shuffle"])
def test_a_finished_command_does_nothing_more(run, arguments):
    run(f"{SAVING} {arguments}")
    before = files()
    assert "finished already) Images: 12" in run(f"{SAVING} {arguments}")
    assert files() == before


@pytest.mark.parametrize("change", [lambda: paint("in/frame_3.png", 1), lambda: paint("in/z.png", 1)])
def test_new_images_in_the_same_place_are_a_new_run(run, change):
    run(SAVING)
    change()
    before = files()
    assert "exists already" in run(SAVING, status=1)
    assert files() == before
    assert "(continued)" in run(f"{SAVING} --overwrite")
    assert rows()[3]["class_name"] == "green" or column("file")[-1] == "z.png"


@pytest.mark.parametrize(
    ("arguments", "change", "cause"),
    [
        ("--batch-size 3", lambda: None, "batch_size"),
        ("--bit-depth 12", lambda: None, "bit_depth"),
        ("--mean 0.5", lambda: None, "mean"),
        ("", lambda: Path("in/frame_2.png").unlink(), "the input has changed"),
        ("", lambda: next(Path().glob("*.partial")).write_text("x\n" * 999), "has been changed"),
    ],
)
def test_an_unfinished_run_is_not_mixed_with_another(run, arguments, change, cause):
    with interrupting(storage, "write", 2):
        run(SAVING, status=130)
    change()
    before = files()
    assert cause in run(f"{SAVING} {arguments}", status=1)
    assert files() == before
    assert "given up" in run(f"{SAVING} {arguments} --overwrite")
    assert len(rows()) == len(list(Path("in").iterdir()))


def test_images_that_arrive_during_a_stop_are_taken(run):
    with interrupting(storage, "write", 2):
        run(SAVING, status=130)
    paint("in/frame_12.png", 0)
    assert "(resumed after 4 rows) Images: 13" in run(SAVING)


def test_a_restarted_camera_keeps_every_row_and_adds_to_them(run):
    command = f"{SAVING} --output {OUTPUT}"
    with interrupting(storage, "write", 3):
        run(command, "-", status=130, stdin=LISTING)
    with OUTPUT.open("a") as file:
        file.write('"half\na row')
    before = files()
    assert "then differ" in run(command, "-", status=1, stdin=LISTING.replace(b"_2", b"_9"))
    assert files() == before
    shutil.copytree("in", "later")
    run(command, "-", stdin=b"later/frame_0.png\n")
    assert column("file") == [*LISTING.decode().split()[:8], "later/frame_0.png"]


def test_a_state_file_that_does_not_fit_is_refused_and_kept(run):
    run(SAVING)
    other = f"{SAVING} --output other.csv"
    with FileLock(".s.lock"):
        assert "Another run is using s" in run(other, status=1)
    before = files()
    assert "another recipe" in run("--state s --output other.csv", status=1)
    Path("other.py").write_text(Path("mine.py").read_text().replace("*= 4", "*= 5"))
    assert "another model" in run(f"{other} --model other.py:colours", status=1)
    assert files() == before
    storage.write(
        "s", storage.read("s") | {"metadata": {progress.KEY: json.dumps({"version": progress.VERSION + 1})}}
    )
    assert "newer format" in run(other, status=1)
    Path("s").write_bytes(Path("s").read_bytes()[:-9])
    assert "damaged" in run(other, status=1)
    assert not Path("other.csv").exists()


@pytest.fixture
def version_1(run, monkeypatch):
    """Runs that versions 1 and 2 left unfinished in /tmp/v1, moved here. Returns the list of their images."""

    def read(metadata, origin, real=progress.Progress.read):
        return real(
            {key: text.replace("/tmp/v1/", f"{Path.cwd()}/") for key, text in metadata.items()}, origin
        )

    monkeypatch.setattr(progress.Progress, "read", read)
    shutil.copytree(Path(__file__).with_name("stored"), ".", dirs_exist_ok=True, copy_function=shutil.copy)
    return class_folders(12)


@pytest.mark.usefixtures("version_1")
def test_a_folder_resumes_from_version_1(run):
    command = "--precision float32 --state v1-folder.safetensors --report r.html --output folder.csv"
    earlier = rows(next(Path().glob("folder.*.partial")))
    assert "bit_depth" in run(f"{command} --bit-depth 12", "classes", status=1)
    summary = run(command, "classes")
    assert "(resumed after 8 rows) Images: 12" in summary
    assert "Accuracy: 100.00% (12 of 12)" in summary
    assert "Precision: unrecorded, then float32" in summary
    assert "no scores by class" in summary
    assert rows("folder.csv")[:8] == earlier[:8]
    assert [row["file"] for row in rows("folder.csv")] == [row["file"] for row in earlier]
    assert "finished already" in run(command, "classes")


def test_a_stream_resumes_from_version_1(run, version_1):
    delivered = Path("live.csv").read_bytes()
    run(
        "--method tent --precision float32 --state v1-live.safetensors --output live.csv",
        "-",
        stdin=version_1,
    )
    assert Path("live.csv").read_bytes().startswith(delivered)
    assert [row["file"] for row in rows("live.csv")] == version_1.decode().split()


@pytest.mark.usefixtures("version_1")
def test_a_run_of_version_2_keeps_its_columns_and_its_shifts(run, audit):
    np.save("a.npy", drifting(320, [128]))
    os.utime("a.npy", (0, 0))
    earlier = next(Path().glob("array.csv.*.partial")).read_bytes()
    command = (
        "--precision float32 --batch-size 64 --state v2-array.safetensors --report r.html --output array.csv"
    )
    assert "resumed after 256 rows" in run(command, "a.npy")
    assert Path("array.csv").read_bytes().startswith(earlier)
    assert {line.count(",") for line in Path("array.csv").read_text().splitlines()} == {6}
    assert [row["frame"] for row in rows("array.csv")] == list(map(str, range(320)))
    assert "a.npy, frame 191</figcaption>" in Path("r.html").read_text()
    assert "10 of 320 rows" in audit("--pick 10", "array.csv")
