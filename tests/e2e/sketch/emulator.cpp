// Stands in for CUDA's driver and NVRTC, and runs the sketch kernels' own source on the CPU: a block at a time, each
// thread a coroutine. It shows that they compute the right thing, and nothing about their speed.
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <dlfcn.h>
#include <ucontext.h>

#define __device__
#define __global__
#define __forceinline__ inline
#define __noinline__
#define __shared__ static
#define __launch_bounds__(...)

enum { THREADS = 256, BLOCKS = 1, IN_FLIGHT = 128, STAGES = 2, MULTIPROCESSORS = 8, STACK = 64 << 10 };

struct uint4 { uint32_t x, y, z, w; };
static struct { unsigned x, y; } threadIdx, blockIdx, blockDim, gridDim;
static ucontext_t scheduler, threads[THREADS];

static uint4 make_uint4(uint32_t x, uint32_t y, uint32_t z, uint32_t w) { return {x, y, z, w}; }
static uint32_t __float_as_uint(float value) { return *(uint32_t *)&value; }
static float __uint_as_float(uint32_t bits) { return *(float *)&bits; }
static uint32_t __funnelshift_r(uint32_t low, uint32_t high, uint32_t by) { return ((uint64_t)high << 32 | low) >> by % 32; }
static void __syncthreads() { swapcontext(&threads[threadIdx.x], &scheduler); }

template <class T> static T __ldg(const T *at) {
    if ((uintptr_t)at % sizeof(T)) abort(); // a GPU refuses these
    return *at;
}

static uint64_t __shfl_xor_sync(unsigned, uint64_t value, int away) {
    static uint64_t offered[THREADS];
    offered[threadIdx.x] = value;
    __syncthreads();
    value = offered[threadIdx.x ^ away];
    __syncthreads();
    return value;
}

static float from_fp16(unsigned bits) {
    float size = ldexpf((bits & 1023) + (bits & 0x7c00 ? 1024 : 0), (bits & 0x7c00 ? bits >> 10 & 31 : 1) - 25);
    return bits & 0x8000 ? -size : size;
}

#include "tensor/keys.h"
#include "sketch.cu" // the test's copy, with C in place of the lines of assembly
#define KERNELS(T) \
    JOBS(runs, T) SKETCH(rows, T, ROWS) SKETCH(any, T, ANY) FILL(fill, T) JOBS(fill_groups, T) NUDGE(nudge, T)
KERNELS(fp32) KERNELS(bf16) KERNELS(fp16) SKETCH(shifted, bf16, SHIFTED) SKETCH(shifted, fp16, SHIFTED)
SKETCH(shifted_run, bf16, SHIFTED_RUN) SKETCH(shifted_run, fp16, SHIFTED_RUN)

static void *kernel, **arguments;
static unsigned finished;
static bool takes_jobs;

static void run_thread() {
    if (takes_jobs)
        ((decltype(&runs_fp32))kernel)(*(sc_jobs *)arguments[0]);
    else
        ((decltype(&any_fp32))kernel)(*(sc_patch *)arguments[0], *(uint32_t *)arguments[1], *(result **)arguments[2]);
    finished++;
}

// These kernels' threads never meet.
static bool run_alone(const char *name) {
    for (threadIdx.x = 0; threadIdx.x < blockDim.x; threadIdx.x++)
        if (*name == 'g')
            gather(*(batch *)arguments[0]);
        else if (*name == 'f' && takes_jobs)
            ((decltype(&fill_groups_fp32))kernel)(*(sc_jobs *)arguments[0]);
        else if (*name == 'f')
            ((decltype(&fill_fp32))kernel)(*(sc_patch *)arguments[0], *(uint32_t *)arguments[1], *(float *)arguments[2],
                                           *(sc_corner *)arguments[3]);
        else if (*name == 'n')
            ((decltype(&nudge_fp32))kernel)(*(sc_patch *)arguments[0], *(uint32_t *)arguments[1], *(float *)arguments[2]);
        else
            return false;
    return true;
}

static void run_block() {
    static char stacks[THREADS][STACK];
    for (unsigned i = 0; i < blockDim.x; i++) {
        getcontext(&threads[i]);
        threads[i].uc_stack = {stacks[i], 0, STACK};
        threads[i].uc_link = &scheduler;
        makecontext(&threads[i], run_thread, 0);
    }
    for (finished = 0; !finished;)
        for (threadIdx.x = 0; threadIdx.x < blockDim.x; threadIdx.x++) swapcontext(&scheduler, &threads[threadIdx.x]);
}

extern "C" {
int cuLaunchKernel(void *function, unsigned across, unsigned down, unsigned, unsigned width, unsigned, unsigned,
                   unsigned, void *, void **given, void **) {
    kernel = function, arguments = given, gridDim = {across, down}, blockDim = {width, 1};
    Dl_info symbol;
    dladdr(function, &symbol);
    takes_jobs = strstr(symbol.dli_sname, "runs") || strstr(symbol.dli_sname, "groups");
    for (blockIdx.y = 0; blockIdx.y < down; blockIdx.y++)
        for (blockIdx.x = 0; blockIdx.x < across; blockIdx.x++)
            if (!run_alone(symbol.dli_sname)) run_block();
    return 0;
}
int cuModuleGetFunction(void **out, void *, const char *name) {
    return !(*out = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name));
}
int cuDeviceGetAttribute(int *out, int, int) { return *out = MULTIPROCESSORS, 0; }
int cuMemAlloc_v2(void **out, size_t bytes) { return !(*out = malloc(bytes)); }
int cuMemAllocHost_v2(void **out, size_t bytes) { return !(*out = malloc(bytes)); }
int cuMemcpyDtoHAsync_v2(void *to, const void *from, size_t bytes) { return !memcpy(to, from, bytes); }
int cuMemcpyDtoDAsync_v2(void *to, const void *from, size_t bytes) { return !memcpy(to, from, bytes); }
int succeed() { return 0; } // all other calls are linked to this
}
