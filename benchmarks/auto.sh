#!/usr/bin/env bash
# The default recipe's runs in docs/results.md. Arguments are as for results.sh.
set -euo pipefail
data=$1 output=$2
shift 2

# on DATASET OPTIONS...
on() {
    local -A models=([cifar10]=resnet20 [cifar100]=resnet32)
    staysharp bench --output "$output/auto-$1" --data "$data/$1_test.npz" --images-per-domain 5000 \
        --model "$1-${models[$1]}" --weights "$data/models/$1_${models[$1]}.safetensors" "${@:2}"
}
both() { on cifar10 "$@" && on cifar100 "$@"; }

clean() {
    both --stream clean --method source,auto --option sort=false,true
    both --stream clean --method auto --batch-size 1
}
continual() { both --method source,auto; }
sorted() { both --stream correlated --method auto; }
rival() { on cifar10 --method eta; }
photos() {
    staysharp bench --output "$output/auto-photos" --data "$data/imagenet" --model timm:resnet18.tv_in1k \
        --stream clean --images-per-domain 768 --option sort=false,true --method source,auto
}

for experiment in ${@:-clean continual sorted rival photos}; do
    $experiment
done
