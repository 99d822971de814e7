import bz2
import io
import json
import os
import select
import struct
import sys
import tarfile
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from run_kit import COMPARISON, column, drifting, film, pack, rows, start, status_of

from staysharp.apps.run.frames import MOST_UNREADABLE, Frame, in_batches
from staysharp.apps.run.inputs import videos

LEARNING = "--method tent --option lr=0.1 --overwrite"
NAMES = [f"frame_{index}.png" for index in range(12)]


def pictures():
    return np.stack([Image.open(f"in/{name}") for name in NAMES])


def contents():
    return {name: Path("in", name).read_bytes() for name in NAMES}


def answers():
    return [(row["class_index"], row["confidence"]) for row in rows() if not row["error"]]


@pytest.fixture
def expected(run):
    """What a method that learns makes of the folder."""
    run(LEARNING)
    return answers()


def test_video_rows_name_the_frame_and_its_time(run, expected):
    film("a_b.MOV", pictures())
    Path("a_b.MOV").rename("a:b.MOV")  # FFmpeg would take this name for an address
    run(LEARNING, "a:b.MOV")
    assert answers() == expected
    assert list(rows()[0])[5:] == ["error", "frame", "time", *COMPARISON]
    assert [rows()[5][name] for name in ("file", "frame", "time")] == ["a:b.MOV", "5", "1.250000"]


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_video_is_turned_as_a_player_turns_it(tmp_path, turns, mirrored):
    stored = drifting(2)[:, :2].copy()
    film(
        str(tmp_path / "a.mov"), stored, prepare=lambda s: s.set_display_rotation(90 * turns, hflip=mirrored)
    )
    shown = np.rot90(stored, turns, axes=(1, 2))
    read = np.stack([frame.load(1) for frame in videos.read(tmp_path / "a.mov")])
    np.testing.assert_array_equal(read, shown[:, :, ::-1] if mirrored else shown)


def test_h264_keeps_its_order_and_gets_square_pixels(run):
    def widen(stream):
        stream.codec_context.sample_aspect_ratio = 2

    film("a.mp4", pictures().repeat(8, 1).repeat(8, 2), "libx264", "yuv420p", widen)
    run("--method source", "a.mp4")
    assert column("class_name") == ["red", "green", "blue"] * 4
    assert list(map(float, column("time"))) == [index / 4 for index in range(12)]
    assert next(videos.read(Path("a.mp4"))).load(1).size == (32, 16)


def test_broken_videos_say_so_and_the_next_is_read(run):
    film("cut.mkv", drifting(40).repeat(8, 1).repeat(8, 2), "ffv1", "bgr0")
    Path("cut.mkv").write_bytes(Path("cut.mkv").read_bytes()[: Path("cut.mkv").stat().st_size // 2])
    film("hole.mov", pictures())
    head, _, tail = Path("hole.mov").read_bytes().rpartition(b"\x89PNG")
    Path("hole.mov").write_bytes(head + b"oops" + tail)
    Path("list.mp4").write_text("ffconcat version 1.0\nfile hole.mov\n")
    run("--method source", "cut.mkv list.mp4 hole.mov")
    cut, playlist, hole = (row for row in rows() if row["error"])
    assert "cut short" in cut["error"]
    assert (playlist["file"], playlist["error"][:17]) == ("list.mp4", "not a whole video")
    assert (hole["frame"], hole["error"][:13]) == ("11", "damaged frame")
    assert (column("file").count("hole.mov"), column("file").count("list.mp4")) == (12, 1)
    assert 10 < column("file").count("cut.mkv") < 30


def test_a_video_whose_tags_are_not_utf8_is_read(run):
    film("a.mkv", pictures(), "ffv1", "bgr0", lambda stream: stream.metadata.update(title="Cafe-terrace"))
    Path("a.mkv").write_bytes(Path("a.mkv").read_bytes().replace(b"Cafe-terrace", b"Caf\xe9-terrace"))
    assert b"Caf\xe9" in Path("a.mkv").read_bytes()
    run("--method source", "a.mkv")
    assert column("error") == [""] * 12


def test_video_needs_its_extra(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    Path("a.mp4").touch()
    assert 'pip install ".[video]"' in run(folder="a.mp4", status=1)
    assert not Path("predictions.csv").exists()


@pytest.mark.parametrize(("name", "mode"), [("a.tar", "w"), ("a.TGZ", "w:gz"), ("a.tar.xz", "w:xz")])
def test_a_tar_file_gives_the_rows_of_its_folder(run, expected, name, mode):
    litter = {"._frame_0.png": b"x", "__MACOSX/a.png": b"x", "frame_0.cls": b"1"}
    pack(name, litter | {f"./{path}": content for path, content in contents().items()}, mode)
    run(LEARNING, name)
    assert (column("file"), answers()) == (NAMES, expected)


def test_shards_form_one_stream(run, expected):
    Path("shards").mkdir()
    members = list(contents().items())
    pack("shards/2.tar", dict(members[:5]))
    pack("shards/10.tar", dict(members[5:]))
    for inputs, fifth in [("shards", "10.tar"), ("shards/2.tar shards/10.tar", "shards/10.tar")]:
        run(LEARNING, inputs)
        assert (answers(), column("file")[5]) == (expected, f"{fifth}/frame_5.png")


def test_bad_members_keep_their_rows(run, expected):
    pack("a.tar", {"empty.png": b"", "text.jpg": b"no", "inner.tar.gz": b"x", "../up.png": b"x"} | contents())
    with tarfile.open("a.tar", "a") as archive:
        link = tarfile.TarInfo("link.png")
        link.type, link.linkname = tarfile.SYMTYPE, "in/frame_0.png"
        archive.addfile(link)
    assert "Images: 12 Unreadable: 5" in run(LEARNING, "a.tar")
    causes = ["empty file", "not an image", "an archive inside", "not an image", "a link"]
    assert all(map(str.startswith, filter(None, column("error")), causes, strict=True))
    assert answers() == expected


@pytest.mark.parametrize("size", [3 * 1024, 3 * 1024 + 100, 3 * 1024 + 520])
def test_a_tar_file_that_is_cut_short_never_looks_whole(run, size):
    pack("a.tar", contents())
    os.truncate("a.tar", size)
    assert "Images: 3" in run(folder="a.tar")
    assert (rows()[-1]["file"], rows()[-1]["error"][:20]) == ("a.tar", "not a whole tar file")


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("a.npy", np.save),
        ("a.npy", lambda name, x: np.save(name, (x.transpose(0, 3, 1, 2) / 255).astype(">f4"))),
        ("a.npz", lambda name, x: np.savez_compressed(name, masks=x * 0, images=x)),
        ("a.npz", lambda name, x: np.savez(name, np.arange(12), x)),
    ],
)
def test_arrays_give_the_answers_of_their_pictures(run, expected, name, save):
    save(name, pictures())
    run(LEARNING, name)
    assert (answers(), column("frame")) == (expected, [str(index) for index in range(12)])


def test_grey_single_and_unusable_arrays(run):
    images = pictures()
    arrays = {
        "grey": (images[:1, ..., 0], ""),
        "single": (images[0], ""),
        "floats": (images[:1] * 1.0, "from 0 to 1"),
        "deep": (images.astype(int), "int64"),
        "flat": (np.zeros((5, 9), np.uint8), "shape (5, 9)"),
        "objects": (images.astype(object), "object"),
        "fortran": (np.asfortranarray(images), "Fortran"),
        "none": (images[:0], "no images"),
        "cut": (images[:1], "ends after 0 of its 1"),
    }
    Path("arrays").mkdir()
    for name, (array, _) in arrays.items():
        np.save(f"arrays/{name}.npy", array)
    os.truncate("arrays/cut.npy", 150)
    np.savez("arrays/two.npz", a=images, b=images)
    Path("arrays/text.npz").write_text("hello")
    assert "Images: 2 Unreadable: 9" in run("--method source", "arrays")
    errors = {Path(row["file"]).stem: row["error"] for row in rows()}
    for name, (_, cause) in (arrays | {"two": (0, "call it 'images'"), "text": (0, "NumPy")}).items():
        assert cause in errors[name]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_input_past_the_limits_is_refused_in_little_memory(run):
    def header(name, size, kind=tarfile.REGTYPE):
        info = tarfile.TarInfo(name)
        info.size, info.type = size, kind
        return info.tobuf()

    png = bytearray(contents()[NAMES[0]])
    png[16:24] = struct.pack(">II", 11_000, 11_000)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    Path("pixels.png").write_bytes(png)
    zeros = bz2.compress(bytes(2**23))
    Path("bomb.tar.bz2").write_bytes(bz2.compress(header("a.png", 2**32)) + zeros * 2**9)
    Path("name.tar.bz2").write_bytes(
        bz2.compress(header("a", 2**32, tarfile.GNUTYPE_LONGNAME)) + zeros * 2**9
    )
    pack("good.tar", contents())
    with Path("sparse.tar").open("wb") as file:
        file.write(header("huge.png", 2**29))
        file.seek(2**29, os.SEEK_CUR)
        file.write(Path("good.tar").read_bytes())
    array = io.BytesIO()
    shape = {"shape": (9, 11_000, 11_000, 3), "descr": "u1", "fortran_order": False}
    np.lib.format.write_array_header_1_0(array, shape)
    with zipfile.ZipFile("wide.npz", "w") as archive:
        archive.writestr("images.npy", array.getvalue())
    Path("wide.y4m").write_bytes(b"YUV4MPEG2 W11000 H11000 F1:1 C420\nFRAME\n" + bytes(99))
    inputs = "pixels.png bomb.tar.bz2 name.tar.bz2 wide.npz wide.y4m sparse.tar"
    assert status_of(start(f"{inputs} --method source", spare_memory=150 * 2**20)) == 0
    assert [(row["file"], row["error"].partition("limit of ")[2]) for row in rows() if row["error"]] == [
        ("pixels.png", "120 million pixels"),
        ("bomb.tar.bz2/a.png", "256 MiB"),
        ("bomb.tar.bz2", "256 MiB"),
        ("name.tar.bz2", "1 MiB"),
        ("wide.npz", "120 million pixels"),
        ("wide.y4m", "120 million pixels"),
        ("sparse.tar/huge.png", "256 MiB"),
    ]
    assert len(answers()) == 12


def test_unreadable_frames_do_not_pile_up():
    frames = [Frame("a", error="empty file")] * (MOST_UNREADABLE + 1)
    assert list(map(len, in_batches(frames, 4))) == [MOST_UNREADABLE, 1]


def test_a_list_of_paths_as_people_save_it(run, expected):
    os.mkfifo("pipe.png")
    lines = [*(f"in/{name}" for name in NAMES), "", "absent 猫.png", "pipe.png", "x" * 300]
    run(f"{LEARNING} --output predictions.csv", "-", stdin="\r\n".join(lines).encode("utf-8-sig"))
    assert answers() == expected
    assert column("file") == list(filter(None, lines))
    assert column("error")[12:] == ["No such file or directory", "not a regular file", "File name too long"]
    assert "in UTF-8" in run(folder="-", status=1, stdin="in/frame_0.png\n".encode("utf-16"))


@pytest.mark.parametrize("spelling", ['"{}"\r\n', "'{}' \n", " {} \t\n", "{}\r"])
def test_quotes_and_spaces_around_paths_are_dropped(run, expected, spelling):
    paths = [f"in/{name}" for name in NAMES]
    run(f"{LEARNING} --output predictions.csv", "-", stdin="".join(map(spelling.format, paths)).encode())
    assert (column("file"), answers()) == (paths, expected)


def test_quotes_and_spaces_that_belong_to_a_name_are_kept(run):
    names = ['"a"', "a ", "it's.png", "a.mjpg"]
    for name in names:
        Path(name).write_bytes(contents()[NAMES[0]])
    run("--output predictions.csv", "-", stdin=b"\"a\"\na \n'it'\\''s.png'\na.mjpg")
    assert (column("file"), column("class_name")) == (names, ["red", "red", "red", ""])
    assert "on the command line" in column("error")[-1]


def test_what_cannot_be_reached_in_a_folder_keeps_a_row(run, monkeypatch):
    def scandir(path, real=os.scandir):  # permissions would not stop root
        if str(path).endswith("locked"):
            raise PermissionError(13, "Permission denied")
        return real(path)

    Path("set/locked").mkdir(parents=True)
    Path("in").rename("set/red")
    os.mkfifo("set/red/pipe.png")
    Path("set/red/self.png").symlink_to("self.png")
    monkeypatch.setattr(os, "scandir", scandir)
    summary = run("--method source", "set")
    assert "Images: 12 Unreadable: 3" in summary
    assert "33.3" in summary
    assert {row["file"]: row["error"] for row in rows() if row["error"]} == {
        "locked": "Permission denied",
        "red/pipe.png": "not a regular file",
        "red/self.png": "Too many levels of symbolic links",
    }


@pytest.mark.parametrize("given", ["deep", "deep/a.png", "deep.tar", "deep.npy", "-"])
def test_the_bit_depth_reaches_every_kind_of_input(run, given):
    grey = pictures()[0, ..., 0]
    np.save("shallow.npy", grey[None])
    run(LEARNING, "shallow.npy")
    right, values = answers(), grey.astype(np.uint16) * 16
    Path("deep").mkdir()
    Image.fromarray(values).save("deep/a.png")
    pack("deep.tar", {"a.png": Path("deep/a.png").read_bytes()})
    np.save("deep.npy", values[None])
    assert "--bit-depth 12" in run("--output refused.csv", given, status=1, stdin=b"deep/a.png")
    run(f"{LEARNING} --bit-depth 12 --output predictions.csv", given, stdin=b"deep/a.png")
    assert answers() == right


def test_each_path_is_answered_before_the_next_is_sent(run):
    os.mkfifo("paths")
    os.mkfifo("answers")
    process = start("- --format jsonl", stdin="paths", stdout="answers")
    with Path("paths").open("w") as paths, Path("answers").open() as replies:
        for name, colour in [("in/frame_1.png", "green"), ("absent.png", None), ("in/frame_2.png", "blue")]:
            print(name, file=paths, flush=True)
            assert select.select([replies], [], [], 60)[0]
            reply = json.loads(replies.readline())
            assert (reply["file"], reply["class_name"]) == (name, colour)
        paths.close()
        assert replies.read() == ""
    assert status_of(process) == 0
    assert "Images:     2" in Path("stderr.txt").read_text()
