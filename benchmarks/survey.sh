#!/usr/bin/env bash
# The survey of models and batch sizes in docs/performance.md. Usage: survey.sh DATA [OPTIONS OF speed.py]
# DATA is as for results.sh. `auto` meets one shift, and only its first batch goes untimed.
set -euo pipefail
data=$1
shift

# survey IMAGES_FOR_AUTO IMAGES_FOR_OTHERS OPTIONS...
survey() {
    for size in 64 8 1; do
        cases="plain:source,source,auto*$(($1 / size))"
        if ((size > 1)); then cases+=",plain:tent,tent"; fi
        python "$(dirname "$0")/speed.py" --batch-size "$size" --batches $(($2 / size)) --cases "$cases" "${@:3}"
    done
}

survey 4992 1280 "$data/cifar10_test.npz" --model cifar10-resnet20 --weights "$data/models/cifar10_resnet20.safetensors" "$@"
for model in mobilenetv3_large_100.ra_in1k resnet18.tv_in1k vit_tiny_patch16_224.augreg_in21k_ft_in1k; do
    survey 1024 128 "$data/imagenet" --model "timm:$model" "$@"
done
