"""The default recipe on a few classes under a shift, after it has seen all classes under that shift, and without.

    python benchmarks/skew_onset.py cifar10_test.npz --model cifar10-resnet20 --weights resnet20.safetensors

Each of the extra corruptions is tried with one, two and three classes, drawn at random.
"""

from itertools import product

import torch
from options import data_and_model

import staysharp
from staysharp import streams, zoo
from staysharp.streams.corruptions import EXTRA, corrupt

IMAGES = 7 * 64


def accuracy(adapter, images, labels):
    answers = torch.cat([adapter(batch) for batch in images.split(64)]).argmax(1)
    return 100 * float((answers == labels).float().mean())


def main():
    arguments = data_and_model(__doc__).parse_args()
    staysharp.tune_process()
    classifier = zoo.load(arguments.model, arguments.weights)
    clean = list(streams.open_stream("clean", arguments.data, classifier, images_per_domain=6000).batches())
    images, labels = torch.cat([b.images for b in clean]), torch.cat([b.labels for b in clean])
    generator, table = torch.Generator().manual_seed(0), []

    def shifted(rows, name):
        return classifier.preprocessing.normalize(
            corrupt(images[rows], name, 5, generator=generator)
        ), labels[rows]

    print(f"{'':16}Classes  Frozen  Skewed at once  Fair first")
    for name, count in product(EXTRA, (1, 2, 3)):
        classes = torch.randperm(int(labels.max()) + 1, generator=generator)[:count]
        skewed = shifted(IMAGES + torch.isin(labels[IMAGES:], classes).nonzero()[:IMAGES, 0], name)
        frozen, new, taught = (
            staysharp.adapt(classifier.module, method) for method in ("source", "auto", "auto")
        )
        accuracy(taught, *shifted(torch.arange(IMAGES), name))
        table.append([accuracy(adapter, *skewed) for adapter in (frozen, new, taught)])
        print("{:16}{:7}{:8.1f}{:16.1f}{:12.1f}".format(name, count, *table[-1]), flush=True)
    print("{:23}{:8.1f}{:16.1f}{:12.1f}".format("Mean", *torch.tensor(table).mean(0)))


if __name__ == "__main__":
    main()
