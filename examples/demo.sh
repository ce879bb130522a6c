#!/bin/sh
# Builds shardcheck, finds a planted fault, and answers the question that began the project. It needs no Python.
set -u
cd "$(dirname "$0")/.." || exit
out=build/demo
PATH="$PWD/build:$PATH"

# Runs a command with its output in a log, and a dot for each second. It must exit with the given code.
quietly() {
    title=$1 log=$2 expected=$3
    shift 3
    printf '%s ' "$title"
    "$@" >"$log" 2>"$log.progress" &
    while kill -0 $! 2>/dev/null; do
        printf .
        sleep 1
    done
    wait $!
    status=$?
    echo
    [ $status -eq "$expected" ] && return
    tail -n 30 "$log" "$log.progress"
    exit 1
}

mkdir -p $out
quietly "Building shardcheck" $out/build.txt 0 "${MAKE:-make}" all

cat <<TEXT

1. Can it find a bug that the loss hides?

A small GPT trains on one rank, and split over two. In the split run, layer 2 forgets one all-reduce in its
backward pass. The first loss is the same in every digit.

TEXT
job="shardcheck train --num-layers 4 --vocab-size 1024 --use-cpu-initialization --hidden-dropout 0 --attention-dropout 0"
quietly "shardcheck check --ref ONE-RANK --test TWO-RANKS" $out/fault.txt 1 \
    shardcheck check -o $out/check --html $out/report.html --ref "$job" \
    --test "$job --tensor-model-parallel-size 2 --fault input_grad_not_reduced --fault-layer 2"
echo
cat $out/fault.txt

cat <<TEXT

2. Is every gap in the loss a bug?

A Megatron-LM user saw another loss with tensor parallelism (TP) than on one GPU, in six experiments, and
asked: does the all-reduce cause it? Here they run again, with one cause removed at a time.

TEXT
quietly "shardcheck experiments" $out/experiments.txt 0 shardcheck experiments -o $out/six-experiments
echo
sed -n '/^experiment /,/^$/p; /^Softmax/q; /^Answer/,$p' $out/experiments.txt

cat <<TEXT

The bug's report, with charts:  $out/report.html
The experiments in full:        $out/experiments.txt
Next, on your own program:      build/shardcheck check --ref "python train.py" --test "torchrun ... train.py"
Or follow a real bug:           docs/tutorial.md
TEXT
