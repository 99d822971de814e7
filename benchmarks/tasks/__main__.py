"""Print each task's metric for the frozen model, and what each method adds to it and how long it takes.

cd benchmarks && python -m tasks camvid-resnet18 auto+reference auto tent --half tune --data DATA
"""

import argparse
import time
from pathlib import Path

from deployment.tasks import DEVICE

import staysharp
from tasks.models import CACHE, MODELS
from tasks.streams import SHIFTS, reference_images, streams


def reference(model, classifier, pools):
    path = CACHE / f"{model.name}.reference"
    if not path.exists():
        batches = (classifier.preprocessing.normalize(x.to(DEVICE)) for x in reference_images(pools).split(8))
        CACHE.mkdir(parents=True, exist_ok=True)
        staysharp.calibrate(classifier.module, batches, task=model.task).save(path)
    return path


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("methods", nargs="+", help="such as auto+reference, bn or tent+dss")
    parser.add_argument("--half", choices=SHIFTS, default="tune")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--only", nargs="+", default=[""], help="streams whose names end with any of these")
    parser.add_argument("--images", type=int, help="the most of each stream")
    parser.add_argument("--batch-size", type=int, default=16)
    arguments = parser.parse_args()
    staysharp.tune_process()
    model = MODELS[arguments.model]
    classifier, pools, adapters = model.load(arguments.data), model.pools(arguments.data), {}
    for name in ["source", *arguments.methods]:
        method, _, more = name.partition("+")
        options = (
            {"reference": reference(model, classifier, pools)}
            if more == "reference"
            else {"reset": more or None}
        )
        adapters[name] = staysharp.adapt(classifier.module, method, task=model.task, **options)
        adapters[name].predict(classifier.preprocessing.normalize(pools["source"].images[:1].to(DEVICE)))
    print(f"{model.name}: frozen; then for {', '.join(arguments.methods)} the gain, share adapted and time")
    for stream in streams(pools, arguments.half):
        if not stream.name.endswith(tuple(arguments.only)):
            continue
        images, truth = stream.made({stream.pool: pools[stream.pool].part(slice(arguments.images))})
        figures = []
        for adapter in adapters.values():
            adapter.reset()
            outputs, adapted, started = [], 0, time.process_time()
            for batch in images.split(arguments.batch_size):
                outputs.append(adapter(classifier.preprocessing.normalize(batch.to(DEVICE))))
                adapted += sum(adapter.last_step.adapted)
            figures.append(
                (time.process_time() - started, adapted / len(images), model.score(outputs, truth))
            )
        (seconds, _, frozen), *others = figures
        gains = (f"{score - frozen:+6.1f} {share:4.0%} {own / seconds:4.2f}×" for own, share, score in others)
        print(f"{stream.name:32}{frozen:5.1f}", *gains, sep="  ", flush=True)


if __name__ == "__main__":
    main()
