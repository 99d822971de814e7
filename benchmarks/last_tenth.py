"""The accuracy of a new default adapter on the last tenth of `auto.sh`'s million images.

    python benchmarks/last_tenth.py cifar10_test.npz --model cifar10-resnet20 --weights resnet20.safetensors

Stretches of a walk differ in difficulty, so decay shows only against a fresh start on the same images.
"""

from options import data_and_model

import staysharp
from staysharp import streams, zoo

IMAGES, FIRST_BATCH = 1_000_000, 14_062


def main():
    arguments = data_and_model(__doc__).parse_args()
    staysharp.tune_process()
    classifier = zoo.load(arguments.model, arguments.weights)
    adapter, right, seen = staysharp.adapt(classifier.module), 0, 0
    for batch in streams.open_stream("ccc", arguments.data, classifier, images=IMAGES).batches(FIRST_BATCH):
        right += int(
            (adapter(classifier.preprocessing.normalize(batch.images)).argmax(1) == batch.labels).sum()
        )
        seen += len(batch.labels)
    print(f"{100 * right / seen:.2f}% of {seen:,} images")


if __name__ == "__main__":
    main()
