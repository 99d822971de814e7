"""Count false alarms on clean stills and video, and the images that each alert takes.

cd benchmarks && python alerts.py DATA
"""

import argparse
from pathlib import Path

import torch
from deployment.cells import cell
from deployment.scoring import classifier, reference

import staysharp

MODEL, RARE, BATCH = "cifar10-resnet20", "ships-resnet20-tuned", 16


def alarms(adapter, model, images):
    """Each alert as it arises, with how many images had come."""
    standing = set()
    for number, batch in enumerate(images.split(BATCH), 1):
        adapter(model.preprocessing.normalize(batch))
        now = {(alert.kind, alert.class_index) for alert in adapter.health().alerts}
        yield from ((kind, number * BATCH) for kind, _ in sorted(now - standing, key=str))
        standing = now


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    data = parser.parse_args().data
    staysharp.tune_process()

    def stream(name, shift, images, seed=1, **options):
        return cell("", name, shift, images, **options).frames(data, classifier(name, data), seed)

    def adapter(name, method="auto", known=True, **options):
        known = reference(name, data) if known else None
        return staysharp.adapt(classifier(name, data).module, method, reference=known, **options)

    for name, options, known in [
        (MODEL, {}, True),
        (MODEL, {"dwell": 8}, False),
        (MODEL, {"dwell": 64, "pan": 0}, True),
        ("cifar100-resnet32", {}, False),
        (RARE, {"class_mix": "rare:0.03"}, True),
        (RARE, {"class_mix": "rare:0.03", "dwell": 8}, True),
        ("usps-cnn", {"dwell": 4}, False),
    ]:
        count = 3072 if name == RARE and "dwell" not in options else 10_000
        images = stream(name, "clean", count, **options)[0]
        found = list(alarms(adapter(name, known=known), classifier(name, data), images))
        print(f"{len(found)} false alarms in {len(images)} images: {name} {options} {found}", flush=True)

    (clean, labels), noisy = stream(MODEL, "clean", 10_000), stream(MODEL, "speckle_noise", 1024)[0]
    start, rest, later = clean[:2048], clean[2048:], labels[2048:]
    halved = (later != 8) | (torch.arange(len(later)) % 2 == 0)
    covered = (
        (8 + 4 * torch.randn(clean[:256].shape, generator=torch.Generator().manual_seed(0))).clamp(0).byte()
    )
    for title, made, images in [
        ("noise", adapter(MODEL), noisy),
        ("noise, frozen model", adapter(MODEL, "source"), noisy),
        ("noise, tent at lr=0.3", adapter(MODEL, "tent", lr=0.3), noisy),
        ("a class of 10% disappears", adapter(MODEL), rest[later != 8][:1024]),
        ("a class of 10% halves", adapter(MODEL), rest[halved][:3072]),
        ("covered", adapter(MODEL), covered),
        ("stuck", adapter(MODEL), rest[:1].expand(256, -1, -1, -1)),
    ]:
        first = start[:256] if "tent" in title else start
        found = list(alarms(made, classifier(MODEL, data), torch.cat([first, images.to(first)])))
        print(f"{title}:", {kind: at - len(first) for kind, at in reversed(found)}, flush=True)


if __name__ == "__main__":
    main()
