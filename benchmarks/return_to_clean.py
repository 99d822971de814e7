"""How soon the default recipe is back at the frozen model's accuracy when a long corrupted stretch ends.

    python benchmarks/return_to_clean.py cifar10_test.npz --model cifar10-resnet20 --weights resnet20.safetensors

After each domain of the continual stream, a copy of the adapter sees clean batches.
"""

import copy
from itertools import groupby

from options import data_and_model

import staysharp
from staysharp import streams, zoo


def main():
    parser = data_and_model(__doc__)
    parser.add_argument("--images-per-domain", type=int, default=5000)
    parser.add_argument("--clean-batches", type=int, default=10)
    arguments = parser.parse_args()
    staysharp.tune_process()
    classifier = zoo.load(arguments.model, arguments.weights)
    normalize = classifier.preprocessing.normalize

    def stream(name, count):
        return streams.open_stream(name, arguments.data, classifier, images_per_domain=count).batches()

    def right(adapter, batch):
        return int((adapter(normalize(batch.images)).argmax(1) == batch.labels).sum())

    clean = list(stream("clean", 64 * arguments.clean_batches))
    adapter, frozen = staysharp.adapt(classifier.module), staysharp.adapt(classifier.module, "source")
    expected = [right(frozen, batch) for batch in clean]
    print("Images right, less those of the frozen model, in each clean batch after")
    for domain, batches in groupby(stream("continual", arguments.images_per_domain), lambda b: b.domain):
        for batch in batches:
            right(adapter, batch)
        twin = copy.deepcopy(adapter)
        leads = [right(twin, batch) - count for batch, count in zip(clean, expected, strict=True)]
        print(f"{domain:18}", *(f"{lead:3}" for lead in leads), flush=True)


if __name__ == "__main__":
    main()
