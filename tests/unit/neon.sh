#!/bin/sh
# Runs the kernels' tests on arm64, under qemu-user. Needs gcc-aarch64-linux-gnu and qemu-user.
set -eu
cd "$(dirname "$0")/../.."
out=build/arm64
mkdir -p "$out"
flags="-std=c11 -O2 -Wall -Wextra -Werror -Wno-missing-field-initializers -ffp-contract=off -D_GNU_SOURCE"
flags="$flags -DSC_VERSION=\"test\" -Iinclude -Isrc -Itests/unit/c/cross"

# shellcheck disable=SC2086
aarch64-linux-gnu-gcc $flags -r -o "$out/kernels.o" src/base/arena.c src/base/error.c src/base/file.c src/base/text.c \
    src/base/threads.c src/tensor/cpu.c src/tensor/diff.c src/tensor/dtype.c src/tensor/matmul.c src/tensor/simd_neon.c
for name in diff matmul; do
    # shellcheck disable=SC2086
    aarch64-linux-gnu-gcc $flags -static -o "$out/test_$name" "tests/unit/c/test_$name.c" "$out/kernels.o" -lm -pthread
    qemu-aarch64 "$out/test_$name" >"$out/$name.log" || { cat "$out/$name.log"; exit 1; }
    cat "$out/$name.log"
    grep -q "testing neon" "$out/$name.log"
done
