import io
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from PIL import Image
from streams.stream_kit import contents, greys, labels_of, model

from staysharp.errors import InputError, OptionError
from staysharp.streams import open_stream, remote

FOLDER = "baseline_20.0_transition+speed_1000_seed_43"
WNIDS = ["n01440764", "n01443537"]


def write_shard(folder, index, count=5, **replaced):
    """Sample n of the stream has the grey 10n and the label n % 2. `replaced` alters each shard's third."""
    folder.mkdir(exist_ok=True)
    with tarfile.open(folder / f"serial_{index:05d}.tar", "w") as archive:
        for n in range(count):
            number, jpeg = 5 * index + n, io.BytesIO()
            Image.new("RGB", (16, 16), (10 * number,) * 3).save(jpeg, "JPEG", quality=85)
            severities = (4, 1) if number < 8 else (0.25, 3)
            info = "++dir++{}++name++a.JPEG++n1++elastic++s1++{}++n2++jpeg++s2++{}"
            members = {
                "info": info.format(WNIDS[number % 2], *severities).encode(),
                "input.jpg": jpeg.getvalue(),
                "output.cls": str(number % 2).encode(),
            }
            for suffix, content in members.items():
                content = replaced.get(suffix.rpartition(".")[2], content) if n == 2 else content
                if content is not None:
                    member = tarfile.TarInfo(f"sample_{n}.{suffix}")
                    member.size = len(content)
                    archive.addfile(member, io.BytesIO(content))


@pytest.fixture
def folder(tmp_path):
    for index, count in enumerate((5, 5, 3)):
        write_shard(tmp_path / FOLDER, index, count)
    return tmp_path / FOLDER


def ccc(data, **options):
    return open_stream("ccc", data, model(1000), batch_size=4, **options)


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        server, file = self.server, self.server.root / self.path.lstrip("/")
        if server.failures:
            return self.send_error(server.failures.pop())
        if not file.is_file():
            return self.send_error(404)
        ranged = server.takes_ranges and "Range" in self.headers
        start = int(self.headers["Range"].removeprefix("bytes=").rstrip("-")) if ranged else 0
        body = file.read_bytes()[start:]
        self.send_response(206 if ranged else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            server.requests.append((file.name, start))
            self.wfile.write(body[: server.cuts.pop() if server.cuts else None])
        return None

    do_GET = do_HEAD

    def log_message(self, *_):
        pass


@pytest.fixture
def server(folder, monkeypatch):
    """Serves the shards on the loopback interface. `cuts` and `failures` spoil the next answers."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(remote, "RETRY_WAITS", (0, 0, 0))
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.root, server.url = folder.parent, f"http://127.0.0.1:{server.server_port}/"
        server.takes_ranges, server.cuts, server.failures, server.requests = True, [], [], []
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_batches_span_shards_in_order(folder):
    stream = ccc(folder)
    assert greys(stream) == list(range(0, 130, 10))
    assert labels_of(stream) == [number % 2 for number in range(13)]
    assert [batch.domain for batch in stream] == ["elastic_transform"] * 2 + ["jpeg_compression"] * 2
    assert (len(stream), stream.boundaries(), stream.describe()["generated"]) == (4, None, False)
    assert greys(ccc(folder, images=7)) == list(range(0, 70, 10))


def test_a_later_start_leaves_earlier_shards_unopened(folder):
    stream = ccc(folder)
    whole = contents(stream)
    (folder / "serial_00000.tar").unlink()
    assert contents(stream.batches(2)) == whole[2:]


def test_options_pick_a_stream_from_the_folder_above(folder):
    write_shard(folder.parent / "baseline_0_transition+speed_2000_seed_44", 0, 2)
    assert ccc(folder.parent).describe()["images"] == 13
    for seed in (1, 44):
        assert ccc(folder.parent, difficulty="hard", speed=2000, seed=seed).describe()["images"] == 2
    with pytest.raises(InputError, match=r"baseline_40_transition\+speed_1000_seed_43"):
        ccc(folder.parent, difficulty="easy")
    with pytest.raises(OptionError, match="not the difficulty"):
        ccc(folder, difficulty="easy")
    with pytest.raises(InputError, match="only the ccc stream"):
        open_stream("continual", folder, model(1000))


def test_cut_missing_and_too_few_shards_are_named_on_opening(folder):
    with pytest.raises(InputError, match="hold 13"):
        ccc(folder, images=14)
    with pytest.raises(InputError, match="not a class of toy"):
        open_stream("ccc", folder, model(10))
    shard = folder / "serial_00001.tar"
    shard.write_bytes(shard.read_bytes()[:4096])
    with pytest.raises(InputError, match=r"serial_00001\.tar is damaged"):
        ccc(folder)
    shard.unlink()
    with pytest.raises(InputError, match=r"serial_00001\.tar is missing"):
        ccc(folder)


@pytest.mark.parametrize(
    ("replaced", "message"),
    [
        ({"cls": b"7"}, "sample_2: its label is 7, but n01443537 is class 1"),
        ({"cls": b"cat"}, "sample_2: its label or its info"),
        ({"jpg": b"junk"}, "sample_2: not an image"),
        ({"jpg": None}, "sample_2 of its 5 is missing"),
    ],
)
def test_a_bad_sample_is_named_after_the_batches_before_it(folder, replaced, message):
    write_shard(folder, 1, **replaced)
    batches = ccc(folder).batches()
    assert greys([next(batches)]) == [0, 10, 20, 30]
    with pytest.raises(InputError, match=f"serial_00001.tar.*{message}"):
        next(batches)


def test_a_spoilt_header_does_not_end_a_shard_silently(folder):
    shard = folder / "serial_00001.tar"
    shard.write_bytes(shard.read_bytes().replace(b"sample_3.info", b"sample_3.oops"))
    with pytest.raises(InputError, match=r"serial_00001\.tar is damaged: sample_3"):
        list(ccc(folder))


def test_a_dropped_connection_resumes_at_its_byte(folder, server):
    stream = ccc(server.url + FOLDER)
    server.requests, server.cuts, server.failures = [], [1000] * 6, [503, 503]
    assert contents(stream) == contents(ccc(folder))
    assert server.requests[:7] == [("serial_00000.tar", 1000 * step) for step in range(7)]


def test_a_server_without_ranges_gives_the_same_stream(folder, server):
    server.takes_ranges = False
    stream = ccc(server.url)
    server.cuts = [500, 1000]
    assert contents(stream) == contents(ccc(folder))


def test_retries_are_bounded_and_refusals_are_not_retried(server):
    stream = ccc(server.url)
    server.requests, server.cuts = [], [0] * 10
    with pytest.raises(InputError, match=r"serial_00000\.tar cannot be read after 4 attempts"):
        list(stream)
    assert len(server.requests) == 4
    server.cuts, server.failures = [], [403]
    with pytest.raises(InputError, match="403"):
        list(stream)


def test_a_shard_missing_from_a_server_is_named_on_opening(folder, server):
    (folder / "serial_00001.tar").unlink()
    with pytest.raises(InputError, match=r"serial_00001\.tar is missing"):
        ccc(server.url + FOLDER)
