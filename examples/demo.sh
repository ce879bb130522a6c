#!/bin/sh
# Runs the six experiments, then checks a tensor-parallel run with a planted fault. All on the built-in engine.
set -u
shardcheck experiments -o shardcheck-out/experiments || exit

job="shardcheck train --num-layers 4 --vocab-size 1024 --use-cpu-initialization --hidden-dropout 0 --attention-dropout 0"
printf '\nOne rank against two, where one layer forgets an all-reduce in its backward pass:\n'
shardcheck check -o shardcheck-out/fault --ref "$job" \
    --test "$job --tensor-model-parallel-size 2 --fault input_grad_not_reduced --fault-layer 2"
[ $? -eq 1 ]
