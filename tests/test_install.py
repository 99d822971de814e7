"""Installs the package outside the checkout, into environments that borrow only its declared dependencies."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from importlib.metadata import distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from run_kit import COMMON, PLUGIN, paint, rows

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
OFFLINE = ["--no-index", "--no-build-isolation", "--no-cache-dir"]

RUN = f"run in {COMMON}"
BENCH = "bench --data in --model mine.py:colours --stream clean --method source"
NEEDS = {
    "demo": "demo",
    "run in --model hf:./folder": "hf",
    "run in --model timm:resnet18": "timm",
    f"run clip.mp4 {COMMON}": "video",
    f"run photo.heic {COMMON} --output photo.csv": "heic",
    f"{RUN} --report page.html": "report",
    f"{BENCH} --output results": None,
    f"{BENCH} --output parallel --workers 1": "ray",
    "report results": "report",
    f"{RUN} --runtime openvino --output fast.csv": "openvino",
    "export --model mine.py:colours --output folder": "onnxruntime",
    "serve --model mine.py:colours": "serve",
    f"{RUN} --task multilabel --labels tags.csv --output tags.jsonl": "metrics",
}
# One process for the library and all of those commands, since PyTorch is slow to import.
TRIAL = """
import contextlib, io, json, sys, torch, mine, staysharp.cli

assert staysharp.__file__.startswith(sys.prefix)
adapter = staysharp.adapt(mine.colours().module, "tent")
assert adapter(torch.randn(8, 3, 4, 4)).shape == (8, 3) and adapter.last_step.updated
outcomes = {}
for command in sys.argv[1:]:
    sys.argv = ["staysharp", *command.split()]
    with contextlib.redirect_stderr(io.StringIO()) as errors:
        try:
            staysharp.cli.main()
        except SystemExit as stop:
            outcomes[command] = stop.code, errors.getvalue().splitlines()[-1]
print(json.dumps(outcomes))
"""


def call(*words, cwd=None):
    own = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "GIT_"))}
    done = subprocess.run(words, cwd=cwd, env=own, capture_output=True, text=True, timeout=600, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def packages(environment):
    return Path(sysconfig.get_path("purelib", "venv", {"base": environment}))


def borrow(environment, requirements):
    """Link these packages, and what they require, from the environment that runs the tests."""
    waiting, seen = [Requirement(text) for text in requirements], set()
    while waiting:
        requirement = waiting.pop()
        if (key := (requirement.name, *requirement.extras)) in seen:
            continue
        seen.add(key)
        installed = distribution(requirement.name)
        for name in {file.parts[0] for file in installed.files} - {"..", "__pycache__"}:
            if not (link := packages(environment) / name).is_symlink():
                link.symlink_to(installed.locate_file(name))
        extras = [{"extra": extra} for extra in ("", *requirement.extras)]
        needs = map(Requirement, installed.requires or ())
        waiting += [need for need in needs if not need.marker or any(map(need.marker.evaluate, extras))]


def shipped(folder):
    files = (file for file in folder.rglob("*") if file.is_file() and "__pycache__" not in file.parts)
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


@pytest.fixture
def clone(tmp_path):
    """A repository with the working tree's package, as far as git would keep it."""
    clone = tmp_path / "clone"
    shutil.copytree(ROOT / "src", clone / "src")
    for name in (".gitignore", "LICENSE", "README.md", "pyproject.toml"):
        shutil.copy(ROOT / name, clone)
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for words in (["init"], ["add", "."], ["commit", "--message", "Copy"]):
        call(*git, *words, cwd=clone)
    return clone


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_copy_works(origin, clone, tmp_path, monkeypatch):
    environment, source = tmp_path / "environment", shipped(clone / "src/staysharp")
    venv.create(environment, symlinks=True)
    python, staysharp = environment / "bin/python", environment / "bin/staysharp"
    borrow(environment, PROJECT["dependencies"])
    if origin == "wheel":
        call(*PIP, "wheel", *OFFLINE, "--no-deps", "--wheel-dir", tmp_path, clone)
        (package,) = tmp_path.glob("*.whl")
    else:
        borrow(environment, ["hatchling"])
        package = f"git+{clone.as_uri()}"
    call(*PIP, "--python", python, "install", *OFFLINE, package)
    shutil.rmtree(clone)
    assert {"py.typed", "apps/pages/page.html", "bench/presets/abr-table1.toml"} < source.keys()
    assert shipped(packages(environment) / "staysharp") == source

    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    Path("mine.py").write_text(PLUGIN)
    Path("clip.mp4").touch()
    Path("tags.csv").write_text("file,labels\nred/frame.png,red\n")
    Path("photo.heic").write_bytes(b"\0\0\0\x18ftypheic")
    for channel, colour in enumerate(("red", "green", "blue")):
        paint(f"in/{colour}/frame.png", channel)
    call(staysharp, *RUN.split(), "--output", "colours.csv")
    assert [row["class_name"] for row in rows("colours.csv")] == ["blue", "green", "red"]
    if origin == "git":  # its files are the wheel's, byte for byte, so the slow rest is done once
        return

    outcomes = json.loads(call(python, "-c", TRIAL, *NEEDS).splitlines()[-1])
    for command, extra in NEEDS.items():
        status, message = outcomes[command]
        assert status == bool(extra), message
        assert not extra or f'pip install ".[{extra}]"' in message, message
    assert {*NEEDS.values(), "all", "dev"} - {None} == PROJECT["optional-dependencies"].keys()

    borrow(environment, PROJECT["optional-dependencies"]["demo"])
    assert "Tent + DSS" in call(staysharp, "demo")
