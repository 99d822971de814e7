"""Writing a folder that adapts without PyTorch. See `docs/edge.md`."""

import ast
import os
import re
import shutil
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from importlib import metadata
from pathlib import Path

import numpy as np
import torch

import staysharp
from staysharp.domains import BLOCK, LEAST_BLOCK
from staysharp.domains.alignment import Statistics
from staysharp.edge.folder import MEASURING, PREDICTING, WEIGHTS, Description, checksums, read
from staysharp.edge.graphs import Graphs
from staysharp.errors import ModelError, OptionError, StateError, import_extra
from staysharp.methods.auto.targets import Targets
from staysharp.model.inputs import Inputs
from staysharp.model.measuring import measure, strengths
from staysharp.model.network import CHUNK, Network
from staysharp.model.probe import alike, noise_like
from staysharp.monitor.reference import Reference, as_reference
from staysharp.runtimes import IMAGES, exporting, onnx_runtime
from staysharp.runtimes.compiled import MOST_ROWS, PIECE, ROUNDED_TOLERANCE, TOLERANCE
from staysharp.zoo import Classifier

LIBRARIES = ("numpy", "onnxruntime")
README = """# {name}, adapting without PyTorch

Written by staysharp {version}, whose code in `staysharp/` is under the MIT licence. It needs Python {python}.

```sh
pip install -r requirements.txt
```

```python
import sys

sys.path.insert(0, FOLDER)  # the path of this folder
from staysharp import edge

adapter = edge.load(FOLDER)
logits = adapter(images)  # call it on each frame or batch of one camera, in order
print(logits.argmax(1), adapter.class_names, adapter.health().alerts)
adapter.reset()
```

`images` is a NumPy array of {kind} pictures: uint8 of shape batch × {height} × {width} × {channels}, or floats of shape
batch × {channels} × {height} × {width} that are normalized as in `model.json`. Bring other pictures to that size first:
resize them {how} {resized[0]} × {resized[1]} ({resample}), and take the centre.
"""


def export(
    classifier: Classifier,
    output: Path,
    reference: Reference | Path | None = None,
    class_shares: Sequence[float] | None = None,
    *,
    overwrite: bool = False,
) -> Description:
    """Write the folder whole or not at all. `overwrite` replaces an earlier export that is as it was written."""
    require_free(output, overwrite=overwrite)
    onnx_runtime.load()
    import_extra("onnx", "onnxruntime")
    preprocessing, targets = classifier.preprocessing, Targets(as_reference(reference), class_shares)
    network = Network(classifier.module, "corrections", "float32", task=classifier.task)
    network = network.converted(
        lambda tensor: tensor.cpu().float() if tensor.is_floating_point() else tensor.cpu()
    )
    probe = network.paired(Inputs(noise_like(torch.empty(0, preprocessing.channels, *preprocessing.size), 2)))
    network.meet(probe)
    if not network.task.whole_images:
        raise ModelError(
            f"{classifier.name} is a {network.task.name} model, and only those that give an image one class can "
            "be exported. Adapt it with staysharp run or staysharp.adapt."
        )
    targets.start(network)
    targets.require_classes(network.anatomy.classes)
    if targets.are_stand_ins(network):
        raise ModelError(
            f"{classifier.name} has no BatchNorm statistics to align to, so it needs a reference. Make one with "
            "staysharp calibrate, and pass it as --reference."
        )
    with _replacing_folder(output, overwrite=overwrite) as scratch:
        model = _with_graphs(_described(classifier, network, targets, probe), network, probe, scratch)
        package = Path(staysharp.__file__).parent
        for file in _imported(package / "edge/__init__.py", package):
            copied = scratch / file.relative_to(package.parent)
            copied.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copied)
        (scratch / "requirements.txt").write_text(_requirements(), "utf-8")
        (scratch / "README.md").write_text(_readme(model), "utf-8")
        model.save(scratch)
    return model


def require_free(output: Path, *, overwrite: bool) -> None:
    target = Path(os.path.realpath(output))
    if os.path.lexists(target) and not target.is_dir():
        raise OptionError(f"{output} is not a folder. Name a new folder as --output.")
    if Path.cwd().is_relative_to(target):
        raise OptionError(f"The export takes the place of {output}, which you are in. Name a new folder.")
    if not target.parent.is_dir() or not os.access(target.parent, os.W_OK):
        raise OptionError(f"Cannot write {output}: its folder is missing or read-only.")
    if not target.exists() or not any(target.iterdir()):
        return
    try:
        exported = read(target)[1]
    except StateError:
        raise OptionError(
            f"{output} is not empty, and holds no export to replace. Name a new folder."
        ) from None
    if others := [name for name, checksum in checksums(target).items() if exported.get(name) != checksum]:
        raise OptionError(f"{output / others[0]} was added or changed after the export. Name a new folder.")
    if not overwrite:
        raise OptionError(f"{output} exists already. Choose another --output, or pass --overwrite.")


def _described(classifier: Classifier, network: Network, targets: Targets, probe: Inputs) -> Description:
    preprocessing, corrections, numbers = (
        classifier.preprocessing,
        network.corrections,
        probe.images[0].numel(),
    )
    columns = corrections.paths, corrections.widths, strengths(network), strengths(network, early=True)
    return Description(
        name=classifier.name,
        class_names=classifier.class_names,
        classes=network.anatomy.classes,
        preprocessing={
            **{name: list(getattr(preprocessing, name)) for name in ("size", "resized", "mean", "std")},
            "squash": preprocessing.squash,
            "resample": preprocessing.resample.name.lower(),
        },
        points=[
            {"path": path, "channels": channels, "strength": strength, "early": early > 0}
            for path, channels, strength, early in zip(*columns, strict=True)
        ],
        rows={
            PREDICTING: min(MOST_ROWS, max(1, PIECE // numbers)),
            MEASURING: min(BLOCK, max(LEAST_BLOCK, int(CHUNK / (network.anatomy.growth * numbers)))),
        },
        any_batch=True,
        class_shares=None if targets.class_shares is None else list(targets.class_shares),
        source=torch.cat(corrections.split(corrections.source)[:2]).numpy(),
        target=torch.stack(targets.expected(network)).numpy(),
        reference=targets.reference,
    )


def _with_graphs(model: Description, network: Network, probe: Inputs, folder: Path) -> Description:
    """Write graphs that give PyTorch's answers, and return the description that fits them."""
    predicting, measuring = (
        exporting.Predicting(network, probe),
        exporting.Measuring(network, probe, strengths(network)),
    )
    source, target = torch.from_numpy(model.source), torch.from_numpy(model.target)

    def written(model: Description, predicted: int, measured: int) -> Description:
        free = [IMAGES] if model.any_batch else []
        traced = {
            PREDICTING: predicting.graph(noise_like(probe.images, predicted), {"correction": source}, free),
            MEASURING: measuring.graph(noise_like(probe.images, measured), {"target": target}, free),
        }
        exporting.save({folder / name: graph for name, graph in traced.items()}, folder / WEIGHTS)
        trial = probe.showing(noise_like(probe.images, measured + 3 * model.any_batch))
        _compare(Graphs(folder, model, torch.get_num_threads()), network, trial)
        return model

    try:
        if not network.separable(probe):
            raise ModelError("its output for a batch is not that for each image alone, row by row")
        predicting.watched(probe.images, {"correction": source})
        measuring(probe.images, {"target": target})
        points = [p if at in measuring.seen else p | {"strength": 0.0} for at, p in enumerate(model.points)]
        model = replace(model, points=points)
        with suppress(Exception):  # a trace holds `len(x)` fixed
            return written(model, 2, 2)
        return written(
            replace(model, rows={PREDICTING: 1, MEASURING: LEAST_BLOCK}, any_batch=False), 1, LEAST_BLOCK
        )
    except OSError, MemoryError:
        raise
    except Exception as error:  # the exporter and the runtime raise classes of their own
        cause = " ".join(str(error).split())[:500].rstrip(".")
        raise ModelError(f"{model.name} cannot be exported: {cause}.") from error


def _compare(graphs: Graphs, network: Network, trial: Inputs) -> None:
    """Aligning noise magnifies rounding, so the measuring pass is allowed more of it."""
    model, images = graphs.model, trial.images.numpy()
    correction = model.source * np.linspace(0.97, 1.03, len(model.source), dtype=np.float32)
    whole = torch.cat([torch.from_numpy(correction), network.corrections.own.source])
    aligned = measure(network, trial, Statistics(*torch.from_numpy(model.target)), strengths(network))
    for expected, actual, tolerance in [
        (network.run(trial, whole), graphs.predict(images, correction)[0], TOLERANCE),
        (aligned.result, graphs.measure(images, Statistics(*model.target)).logits, ROUNDED_TOLERANCE),
    ]:
        if not alike([expected.logits.clamp(min=-1e4)], [torch.from_numpy(actual)], tolerance):
            raise ModelError(
                "its graph's output differs from PyTorch's, as when an operation is converted wrongly"
            )


def _imported(start: Path, package: Path) -> set[Path]:
    """The files of the package that run when this one is imported."""
    found, waiting = set(), [start]
    while waiting:
        if (file := waiting.pop()) in found or not file.is_file() or not file.is_relative_to(package):
            continue
        found.add(file)
        waiting += [parent / "__init__.py" for parent in file.parents]
        for node in ast.parse(file.read_bytes()).body:
            if isinstance(node, ast.ImportFrom) and node.module:
                module = package.parent.joinpath(*node.module.split("."))
                for path in (module, *(module / alias.name for alias in node.names)):
                    waiting += [path.with_suffix(".py"), path / "__init__.py"]
    return found


def _requirements() -> str:
    """The package's own bounds, since the folder holds its code."""
    named = {line.partition(";")[0].strip() for line in metadata.requires("staysharp") or ()}
    return "".join(f"{line}\n" for line in sorted(named) if re.split(r"[^\w-]", line)[0] in LIBRARIES)


def _readme(model: Description) -> str:
    (height, width), channels = model.preprocessing["size"], len(model.preprocessing["mean"])
    return README.format(
        name=model.name,
        version=staysharp.__version__,
        python=metadata.metadata("staysharp")["Requires-Python"],
        kind="grey" if channels == 1 else "RGB",
        height=height,
        width=width,
        channels=channels,
        how="to" if model.preprocessing["squash"] else "in proportion, to at least",
        **model.preprocessing,
    )


@contextmanager
def _replacing_folder(output: Path, *, overwrite: bool) -> Iterator[Path]:
    """Yield a scratch folder, which takes the place of `output` if the block succeeds."""
    target = output.resolve()
    scratch, earlier = (target.with_name(f".{uuid.uuid4().hex}.{end}") for end in ("partial", "earlier"))
    scratch.mkdir()
    try:
        yield scratch
        for file in filter(Path.is_file, scratch.rglob("*")):
            with file.open("rb+") as written:
                os.fsync(written.fileno())
        require_free(output, overwrite=overwrite)  # something may have appeared meanwhile
        if target.exists():
            target.rename(earlier)
        scratch.rename(target)
    finally:
        if earlier.exists() and not target.exists():
            earlier.rename(target)
        for folder in (scratch, earlier):
            shutil.rmtree(folder, ignore_errors=True)
