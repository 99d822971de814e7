"""How many of the continual stream's shifts each input-watching reset policy finds.

python benchmarks/detection.py cifar10_test.npz --model cifar10-resnet20 --weights resnet20.safetensors
"""

from options import data_and_model

import staysharp
from staysharp import streams, zoo


def main():
    parser = data_and_model(__doc__)
    parser.add_argument("--images-per-domain", type=int, default=1280)
    arguments = parser.parse_args()
    staysharp.tune_process()
    classifier = zoo.load(arguments.model, arguments.weights)
    stream = streams.open_stream(
        "continual", arguments.data, classifier, images_per_domain=arguments.images_per_domain
    )
    shifts = set(stream.boundaries())
    for reset in ("dss", "pixels"):
        adapter, fired = staysharp.adapt(classifier.module, "source", reset=reset), set()
        for index, batch in enumerate(stream.batches()):
            adapter(classifier.preprocessing.normalize(batch.images))
            if adapter.last_step.reset:
                fired.add(index)
        print(f"{reset}: {len(fired & shifts)} of {len(shifts)} shifts, {len(fired - shifts)} false alarms")


if __name__ == "__main__":
    main()
