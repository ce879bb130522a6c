#!/bin/sh
# Checks the fine-tuning example: healthy, then with its planted bug. It downloads DistilGPT2 (350 MB) once,
# and keeps its traces in build/example.
set -u
program="$(dirname "$0")/finetune.py"
parallel="torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 $program"

echo "Tensor parallelism on two ranks, against one process:"
shardcheck check -o build/example/healthy --ref "python $program" --test "$parallel" || exit

printf '\nThe same with one sum forgotten in the backward pass of layer 3:\n'
shardcheck check -o build/example/bug --ref build/example/healthy --test "$parallel --bug"
[ $? -eq 1 ]
