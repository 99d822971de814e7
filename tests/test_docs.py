"""Runs the Python blocks and `staysharp` commands of the manual, on small stand-ins for what they name."""

import io
import re
import shlex
import sys
from dataclasses import replace
from functools import partial
from itertools import product, takewhile
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
from nets import Net, batches, make
from PIL import Image
from run_kit import film, pack
from safetensors.torch import save_file

import staysharp
from staysharp import cli, zoo
from staysharp.bench import grid, plan
from staysharp.bench.results import read_runs
from staysharp.streams.corruptions import EXTRA, STANDARD
from staysharp.streams.sources import THREE_D
from staysharp.zoo.hubs import HUBS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)

FENCED = r"^ *```(?P<language>\w*)\n(?P<block>.*?)^ *```"
SNIPPET = re.compile(FENCED + r"|`(?P<inline>staysharp [^`]+)`", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(r"(?:^|[|&;])\s*(?:\w+=\S+ +)*(?:\S+/)?staysharp (.+)", re.MULTILINE)
IMAGES = np.random.default_rng(0).integers(0, 256, (8, 32, 32, 3), dtype=np.uint8)
LABELS = np.arange(len(IMAGES)) % 2
WNIDS = ["n01440764", "n01443537"]


def jpeg(image):
    file = io.BytesIO()
    Image.fromarray(image).save(file, "JPEG")
    return file.getvalue()


def write_photos(folder, classes=("", "")):
    for index, image in enumerate(IMAGES):
        (folder / classes[LABELS[index]]).mkdir(parents=True, exist_ok=True)
        (folder / classes[LABELS[index]] / f"{index}.jpg").write_bytes(jpeg(image))


def write_imagenet_c(folder, corruptions):
    for corruption in corruptions:
        write_photos(folder / corruption / "5", WNIDS)
        for severity in "1234":
            (folder / corruption / severity).symlink_to("5")


def write_cifar_c(folder):
    folder.mkdir()
    np.save(folder / "labels.npy", np.tile(LABELS, 5))
    for corruption in STANDARD + EXTRA:
        np.save(folder / f"{corruption}.npy", np.concatenate([IMAGES] * 5))


def write_ccc(folder):
    members = {}
    for index, (image, label) in enumerate(zip(IMAGES, LABELS, strict=True)):
        members[f"sample_{index}.info"] = f"dir++{WNIDS[label]}++n1++fog++s1++4++n2++snow++s2++1".encode()
        members[f"sample_{index}.input.jpg"] = jpeg(image)
        members[f"sample_{index}.output.cls"] = str(label).encode()
    for choice in product((0, 20, 40), (1000, 2000, 5000), (43, 44, 45)):
        stream = folder / "baseline_{}_transition+speed_{}_seed_{}".format(*choice)
        stream.mkdir(parents=True)
        pack(stream / "serial_00000.tar", members)


def write_weights(file, classes):
    (save_file if file.suffix == ".safetensors" else torch.save)(make(classes=classes).state_dict(), file)


def write_results(folder):
    command(f"bench --data val --model timm:resnet18 --method source,tent+dss --output {folder}".split())


def write_filled(file):
    header, *rows = Path("labels.csv").read_text("utf-8-sig").splitlines()
    file.write_text("\n".join([header, *(f"{row}0" for row in rows)]))


WEIGHTS = r"\.(safetensors|pth?)"
STAND_INS = {  # by the end of a path; the first match counts
    r"photos|frames|monday|tuesday|FOLDER": write_photos,
    r"val|train|imagenet": partial(write_photos, classes=WNIDS),
    r"ImageNet-C": partial(write_imagenet_c, corruptions=STANDARD + EXTRA),
    r"ImageNet-3DCC": partial(write_imagenet_c, corruptions=THREE_D),
    r"CIFAR-100?-C": write_cifar_c,
    r"CCC": write_ccc,
    r"DIR": write_results,
    r"filled\.csv": write_filled,
    r"clean\.npz": partial(np.savez, images=np.concatenate([IMAGES] * 4), labels=np.tile(LABELS, 4)),
    r".+\.npz": partial(np.savez, images=IMAGES, labels=LABELS),
    r".+\.npy": partial(np.save, arr=IMAGES),
    r".+\.tar": lambda file: pack(file, {f"{n}.jpg": jpeg(image) for n, image in enumerate(IMAGES)}),
    r".+\.(mp4|mkv|mov|avi)": lambda file: film(str(file), IMAGES, "mpeg4", "yuv420p"),
    r".*(resnet20|wrn28)" + WEIGHTS: partial(write_weights, classes=10),
    r".*(resnet32|resnext29)" + WEIGHTS: partial(write_weights, classes=100),
    r".+" + WEIGHTS: partial(write_weights, classes=1000),
}


def provide(names):
    """Write a stand-in for each of these paths that has one and does not exist yet."""
    for path in map(Path, names):
        write = next((write for name, write in STAND_INS.items() if re.fullmatch(name, path.name)), None)
        if write and not path.exists():
            assert path.resolve().is_relative_to(Path.cwd()), f"{path} is outside the scratch folder"
            path.parent.mkdir(parents=True, exist_ok=True)
            write(path)


def quoted(code):
    return re.findall(r'"([\w./-]+)"', code)


def small_model(hub, name, checkpoint):
    if hub == "timm":
        assert timm.get_pretrained_cfg(name)
    elif hub == "torchvision":
        assert name.partition(".")[0] in torchvision.models.list_models()
    return zoo.Classifier(make(classes=1000), zoo.Preprocessing((32, 32)))


def shortened(job):
    """The job on a stream that is no longer than the stand-ins."""
    stream = dict(job.of("stream"))
    real_size = 10_000 if "cifar" in Path(job.data).name.lower() else 50_000
    if job.stream == "ccc":
        stream.pop("images_per_domain", None)
        stream["images"] = len(IMAGES)
    else:
        assert stream.pop("images_per_domain", 0) <= real_size, f"{job} is longer than the real dataset"
    return replace(job, options=job.options | {"stream": stream}, device="cpu")


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """An empty working folder, in which every named model is tiny and every sweep is short."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("STAYSHARP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(staysharp, "tune_process", lambda: None)
    monkeypatch.setattr(
        "staysharp.apps.serve.server.serve",
        lambda settings, *_, **__: settings.adapter(settings.classifier()),
    )
    for hub in HUBS:
        monkeypatch.setitem(HUBS, hub, partial(small_model, hub))
    for name, built_in in zoo.BUILT_IN.items():
        monkeypatch.setitem(zoo.BUILT_IN, name, replace(built_in, network=lambda count: Net(classes=count)))
    expand, check = grid.expand, plan.plan
    monkeypatch.setattr(grid, "expand", lambda sweep: [shortened(job) for job in expand(sweep)])
    # Every job of a sweep is built and checked, and the first few run.
    monkeypatch.setattr(plan, "plan", lambda jobs: check(jobs)[: 2 if "--preset" in sys.argv else 8])
    with torch.random.fork_rng():
        yield
    sys.modules.pop("mine", None)


def command(words):
    """Run `staysharp` on this machine's CPU, with the paths of some photographs on standard input."""
    kept = []
    for before, word in zip(["", *words], words, strict=False):
        if before not in ("--output", "--state", "--report"):
            provide([word])
        assert "://" not in word, f"{word} has no stand-in"
        if not {before, word} & {"--workers", "--address", "--device"}:
            kept.append(word)
    provide(["frames"])
    paths = "\n".join(map(str, Path("frames").iterdir()))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["staysharp", *kept])
        patch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(paths.encode())))
        with pytest.raises(SystemExit) as stop:
            cli.main()
    assert stop.value.code == 0, f"staysharp {shlex.join(words)}"


def commands_in(shell):
    """The arguments of each `staysharp` command. Of a synopsis, the optional parts are kept."""
    for line in COMMAND.findall(shell.replace("\\\n", "")):
        line = re.sub(r"\[(--.+?)\]", r"\1", line)
        words = takewhile(lambda word: not re.match(r"[|&;<]|\d?>", word), shlex.split(line, comments=True))
        yield ["0" if word == "N" else word.replace("*", "0") for word in words]


def run_python(code, page):
    given = (
        {"model": make(), "clean_batches": batches(2), "images": batches(1)[0]}
        if page.name == "README.md"
        else {}
    )
    names = {"MyNetwork": partial(Net, classes=2), **given}
    provide(quoted(code))
    exec(compile(code, page.name, "exec"), names)
    if "factory" in names:
        names["factory"]().check()


def run_page(page):
    """Run a page from top to bottom, as a reader would."""
    text = page.read_text("utf-8")
    for name, code in re.findall(r"as `(\w+\.py)`:\s+```python\n(.*?)```", text, re.DOTALL):
        Path(name).write_text(code, "utf-8")
    for settings in re.findall(r"```toml\n(.*?)```", text, re.DOTALL):
        Path("sweep.toml").write_text(settings, "utf-8")
        provide(quoted(settings))
    for snippet in SNIPPET.finditer(text):
        if snippet["language"] == "python":
            run_python(snippet["block"], page)
            continue
        for words in commands_in(snippet["block"] or " ".join(snippet["inline"].split())):
            is_whole = "--data" in words or (len(words) > 1 and not words[1].startswith("-"))
            command(words if snippet["block"] or is_whole else [*words, "--help"])


@each_page
@pytest.mark.usefixtures("scratch")
def test_the_code_and_commands_run(page):
    run_page(page)
    if page.name == "extending.md":
        names = {(Path(run.method).name, Path(run.reset).name) for run in read_runs(Path("mine"))}
        assert names == set(product(("mine.py:gini", "tent"), ("none", "mine.py:Doubt")))


@pytest.mark.usefixtures("scratch")
@pytest.mark.parametrize(
    "fault",
    [
        "```python\nimport staysharp\nstaysharp.adopt\n```",
        "```sh\nls photos/* | staysharp run - \\\n    --model timm:resnet18 --method tint\n```",
        "```\nstaysharp report nowhere\n```",
        "Use `staysharp run\n--no-such-option`.",
    ],
)
def test_a_fault_in_a_page_is_noticed(fault):
    Path("page.md").write_text(fault)
    with pytest.raises((AssertionError, AttributeError), match=r"adopt|tint|nowhere|no-such"):
        run_page(Path("page.md"))


def prose(page):
    return re.sub(FENCED, "", page.read_text("utf-8"), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    """GitHub's names for a page's headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@each_page
def test_relative_links_resolve(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in prose(PAGES[0])] == []
