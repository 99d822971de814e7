import json
import logging
import os
import shutil
import signal
import ssl
import subprocess
import time
from pathlib import Path

import av
import pytest
from camera_kit import PASSWORD, SECRETS, TOKEN, camera
from run_kit import before_call, column, rows, start, status_of

from staysharp.apps.run.address import Address, parse_inputs
from staysharp.apps.run.inputs import camera as live
from staysharp.apps.run.loop import Predictor
from staysharp.errors import InputError

FROZEN = "--method source --duration 60"
both = pytest.mark.parametrize("scheme", ["http", "rtsp"])


@pytest.fixture(autouse=True)
def _direct_and_quick(monkeypatch):
    for name in ("http_proxy", "https_proxy"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(live, "FIRST_PAUSE", 0.01)
    monkeypatch.setattr(live, "LONGEST_WAIT", 60)


def numbers(name):
    return list(map(int, column(name)))


def leaks(*texts):
    written = (path.read_bytes().decode("latin-1") for path in Path().iterdir() if path.is_file())
    return [secret for text in (*texts, *written) for secret in SECRETS if secret in text]


@both
def test_a_camera_gives_rows_and_no_secret(run, scheme, caplog):
    caplog.set_level(logging.NOTSET)
    av.logging.set_level(av.logging.TRACE)
    with camera(scheme) as server:
        summary = run(f"{FROZEN} --max-frames 6 --state s --report r.html", server.address)
    assert f"/live?token={TOKEN}" in server.requests[0]
    assert set(column("file")) == {f"{scheme}://{server.host}/live?token=***"}
    assert (numbers("frame"), numbers("class_index")) == ([0, 1, 2, 3, 4, 5], [0, 1, 2, 0, 1, 2])
    assert "Dropped: 0 frames, to keep up Reconnects: 0" in summary
    assert server.host in Path("r.html").read_text()
    assert not leaks(summary, caplog.text)


@both
def test_stride_and_region(run, scheme):
    with camera(scheme) as server:
        run(f"{FROZEN} --max-frames 3 --stride 2 --roi 0,0,16,16", server.address)
        error = run(f"{FROZEN} --roi 60,0,16,16 --output b.csv", server.address, status=1)
    assert (numbers("frame"), numbers("class_index")) == ([0, 2, 4], [1, 0, 2])
    assert "64 wide and 48 high" in error
    assert not Path("b.csv").exists()


@both
def test_it_connects_again_after_a_drop_and_a_stall(run, scheme, monkeypatch, caplog):
    monkeypatch.setattr(live, "STALL", 1)
    with camera(scheme, [(4, False), (0, False), (0, False), (4, True)]) as server:
        summary = run(f"{FROZEN} --max-frames 12", server.address)
    assert "Reconnects: 2" in summary
    assert numbers("frame") == list(range(12))
    assert [record.args[2] for record in caplog.records] == [0.01, 0.02, 0.04, 0.01]
    assert "no picture came for 1 s" in caplog.messages[-1]
    assert not leaks(summary, caplog.text)


@both
def test_frames_do_not_wait_for_a_full_batch(run, scheme):
    with camera(scheme, [(4, True)]) as server:  # FFmpeg knows that a frame is whole when the next begins
        assert "Reconnects: 0" in run(f"{FROZEN} --max-frames 3 --batch-size 64", server.address)


def test_a_slow_model_drops_frames_and_counts_them(run, monkeypatch):
    monkeypatch.setattr(live, "MOST_WAITING", 2)
    with camera() as server, before_call(Predictor, "__call__", 2, lambda: time.sleep(0.5)):
        run(f"{FROZEN} --max-frames 6", server.address)
    missing = numbers("frame")[-1] + 1 - 6
    assert 0 < missing <= json.loads(Path("predictions.csv.run.json").read_text())["dropped"]


def test_old_frames_give_way(monkeypatch):
    source, now = live.Camera(Address("rtsp://127.0.0.1/"), None), iter([0, 30, 61, 95])
    with monkeypatch.context() as patch:
        patch.setattr(live.time, "monotonic", lambda: next(now))
        for _ in range(4):
            source._put(live.Frame(""))
    assert [frame.number for _, frame in source._waiting] == [2, 3]
    assert (source.losses(), source.losses()) == ((2, 0), (0, 0))


@both
def test_a_failed_first_connection_says_why_and_leaves_nothing(run, scheme, monkeypatch):
    monkeypatch.setattr(live, "STALL", 1)
    with camera(scheme, [(0, True)]) as server:
        wrong = run("--state s", server.address.replace(PASSWORD, "hunter3"), status=1)
        silent = run("--state s", server.address, status=1)
    gone = run("--state s", server.address, status=1)
    assert "refused the user name, password or token" in wrong
    assert "no picture came" in silent
    assert "Connection refused" in gone
    assert not leaks(wrong, silent, gone)
    assert {path.name for path in Path().iterdir()} <= {"in", "mine.py", "__pycache__"}


def test_playlists_and_redirects_open_nothing_else(run):
    Path("local.mjpg").write_bytes(Path("in/frame_0.png").read_bytes())
    local = Path("local.mjpg").resolve()
    with camera() as other:
        bodies = [
            f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nhttp://{other.host}/a.ts\n#EXT-X-ENDLIST\n",
            f"ffconcat version 1.0\nfile 'file:{local}'\n",
            "<html>Log in</html>",
        ]
        for body in bodies:
            with camera(reply=f"HTTP/1.0 200 OK\r\n\r\n{body}".encode()) as server:
                assert "no MJPEG" in run("", f"http://{server.host}/list.m3u8", status=1)
        for place in (f"rtsp://{other.host}/", f"file://{other.host}{local}"):
            with camera(reply=f"HTTP/1.0 302 Found\r\nLocation: {place}\r\n\r\n".encode()) as server:
                assert "Cannot read" in run("", server.address, status=1)
    assert not other.requests


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
@pytest.mark.parametrize("scheme", ["https", "rtsps"])
def test_certificates_are_checked(run, scheme, monkeypatch):
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out cert"
    names = "-subj /CN=127.0.0.1 -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(f"{make} {names}".split(), check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain("cert", "key")
    with camera(scheme, tls=tls) as server:
        assert "SSL_CERT_FILE" in run(f"{FROZEN} --max-frames 3", server.address, status=1)
        assert not server.requests
        monkeypatch.setenv("SSL_CERT_FILE", "cert")
        run(f"{FROZEN} --max-frames 3", server.address)
    assert numbers("class_index") == [0, 1, 2]


def test_ctrl_c_ends_with_the_summary_and_the_state_goes_on(run):
    handler = signal.getsignal(signal.SIGINT)
    with camera() as server:
        with before_call(Predictor, "__call__", 2, lambda: signal.raise_signal(signal.SIGINT)):
            summary = run("--state s", server.address)
        earlier = rows()
        assert f"Images: {len(earlier)} " in summary
        assert signal.getsignal(signal.SIGINT) is handler
        summary = run("--state s --max-frames 3", server.address.replace(TOKEN, "renewed"))
        assert "exists already" in run("--state s --stride 2", server.address, status=1)
    assert f"Images: {len(earlier) + 3} " in summary
    assert rows()[:-3] == earlier


def test_duration_ends_a_stalled_stream(run):
    with camera("http", [(3, True)]) as server:
        assert "Reconnects: 0" in run("--duration 0.3", server.address)


@pytest.mark.usefixtures("run")
def test_rows_appear_at_once_and_survive_a_kill_and_sigterm():
    with camera("rtsp") as server:
        for number, status in ((signal.SIGKILL, -signal.SIGKILL), (signal.SIGTERM, 0)):
            earlier = rows() if Path("predictions.csv").exists() else []
            process = start(f"{server.address} {FROZEN} --state s", stdout="out.txt")
            while process.is_alive() and not (
                Path("predictions.csv").exists() and rows()[len(earlier) + 2 :]
            ):
                time.sleep(0.02)
            os.kill(process.pid, number)
            assert status_of(process) == status
    assert rows()[: len(earlier)] == earlier != []
    assert "Reconnects: 0" in Path("out.txt").read_text()
    assert not leaks()


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("RTSP://me:p@ss@cam:554/a/b", "rtsp://cam:554/a/b"),
        ("http://[::1]:80?a=1&secret&c2VjcmV0==&b=x=y", "http://[::1]:80?a=***&***&***&b=***"),
        ("rtsp://cam/user=me&password=x/y&channel=1.sdp", "rtsp://cam/user=***"),
    ],
)
def test_an_address_is_shown_without_secrets(text, shown):
    assert str(parse_inputs([text])[1]) == shown


@pytest.mark.parametrize(
    "texts",
    [
        ["rtmp://me:hunter@cam/"],
        ["rtsp:/me:hunter@cam/"],
        ["me:hunter@cam/live"],
        ["cam/live?token=hunter"],
        ["rtsp://me:12/hunter@cam/"],
        ["rtsp://me:hunter#1@cam/"],
        ["rtsp://me:hunter/live"],
        ["rtsp://me:hunter@cam/", "a.mp4"],
    ],
)
def test_a_mistyped_address_is_not_repeated(texts):
    with pytest.raises(InputError) as refusal:
        parse_inputs(texts)
    assert "hunter" not in str(refusal.value)
