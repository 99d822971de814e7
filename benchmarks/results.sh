#!/usr/bin/env bash
# The runs behind docs/results.md, sized for a CPU. Stop it at any time; it resumes.
#
#   benchmarks/results.sh DATA OUTPUT [EXPERIMENT...]
#
# DATA holds cifar{10,100}_test.npz, cifar{10,100}_train2000.npz, models/ and imagenet/.
set -euo pipefail
data=$1 output=$2
shift 2

# on DATASET EXPERIMENT PRESET OPTIONS...
on() {
    local -A models=([cifar10]=resnet20 [cifar100]=resnet32)
    staysharp bench --preset "$3" --output "$output/$2-$1" --data "$data/$1_test.npz" \
        --model "$1-${models[$1]}" --weights "$data/models/$1_${models[$1]}.safetensors" "${@:4}"
}
# As `on`, with the clean training images for the methods that need them.
with_source() { on "$@" --source-data "$data/$1_train2000.npz"; }

light=source,bn,lame,tent,rpl,slr,cpl,aad,eta,eata,rdumb,abr,sar,deyo,roid,roid+asr,rotta,sata
heavy=cotta,rmt,tca
short=(--stream continual --option order=standard)

long() {
    local stream=(--stream recurring --images-per-domain 1280 --seeds 0)
    on cifar10 long abr-table1 "${stream[@]}" --option laps=5 --method bn,tent,tent+abr,tent+dss,rpl,eta,eta+abr
    on cifar10 long abr-table1 "${stream[@]}" --option laps=2 --method tent,tent+abr,tent+dss --lr 3e-3
}

timing() {
    local stream=(--option images=32000 --seeds 0,1,2 --lr 3e-3)
    on cifar10 timing abr-figure4 "${stream[@]}" --reset none,abr,replay --option offset=-25,25
    on cifar10 timing abr-figure3 "${stream[@]}" --reset periodic,random --option every=250
}

methods() {
    for set in cifar10 cifar100; do
        with_source $set methods abr-table1 "${short[@]}" --seeds 0 --images-per-domain 640 \
            --method "${light/,abr,/,eta+abr,}"
    done
}

teachers() {
    local options=(--images-per-domain 192 --method bn,tent+dss,eata+dss,aad+dss,sata,$heavy --option aad.lr=1e-4)
    with_source cifar10 teachers dss-table2 "${options[@]}" --seeds 0
    with_source cifar100 teachers dss-table2 "${options[@]}" --seeds 0
    with_source cifar10 close dss-table2 --images-per-domain 192 --method tent+dss,sata --seeds 1,2
}

oracle() {
    local options=(--images-per-domain 1280 --method tent,aad,eata --reset oracle,dss --option aad.lr=1e-4)
    with_source cifar10 oracle dss-table2 "${options[@]}" --seeds 0,1,2
}

signal() {
    on cifar100 signal dss-figure1 --images-per-domain 3200
}

noise() {
    with_source cifar10 noise dss-table3 --images-per-domain 2000 --method "$light,$heavy"
}

speed() {
    with_source cifar10 speed dss-figure3 --corruptions gaussian_noise --images-per-domain 640 \
        --method "$light,$heavy,tent+dss,aad+dss,eata+dss"
}

photos() {
    staysharp bench --preset abr-table1 --output "$output/photos" --data "$data/imagenet" \
        --model timm:resnet18.tv_in1k "${short[@]}" --corruptions gaussian_noise,defocus_blur,fog --seeds 0 \
        --images-per-domain 384 --method source,bn,tent+dss,eta+abr,roid
}

for experiment in ${@:-long timing methods teachers oracle signal noise speed photos}; do
    $experiment
done
