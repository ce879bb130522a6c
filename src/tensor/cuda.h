/* Sketches and stand-in gradients on an NVIDIA GPU. The driver and NVRTC are loaded at run time.
 * Work is queued on the caller's stream, and results wait on the device until sc_cuda_collect().
 * The calls are exported for the benchmark and the tests, and are no public API. */
#ifndef SC_TENSOR_CUDA_H
#define SC_TENSOR_CUDA_H

#include "tensor/sketch.h"

typedef struct sc_cuda sc_cuda;

/* The shape of a launch: threads in a block, blocks on a multiprocessor, the bytes that a thread asks for
 * before it uses any, and in how many parts it uses them. */
typedef struct {
    int threads, blocks, in_flight, stages;
} sc_cuda_tuning;

typedef struct {
    sc_sketch sketch;
    uint64_t more_digests[3]; /* to be added to its own */
} sc_cuda_sketch;

enum { SC_CUDA_RESULT_BYTES = 16 << 20 };

/* Each kernel is compiled when it is first needed. `nvrtc` is a library to try before the usual names; it and
 * `tuning` may be NULL. Like all calls here, it leaves the thread's current context as it was. */
SC_API sc_status sc_cuda_open(int device, const char *nvrtc, const sc_cuda_tuning *tuning, sc_cuda **out,
                              sc_error *err);
SC_API void sc_cuda_free(sc_cuda *cuda); /* accepts NULL */
/* Begins to compile the usual kernels for weights of one type, each on its own thread. Only the first call
 * counts. */
SC_API void sc_cuda_prepare(sc_cuda *cuda, sc_dtype dtype);
/* Waits for those threads, which must not be in NVRTC when the process exits. Accepts NULL. */
void sc_cuda_settle(sc_cuda *cuda);

/* Sketches a patch of device memory into the sc_cuda_sketch at offset `result` of the results.
 * `add`: adds it to the sketch of the call before, whose `result` is the same. */
SC_API sc_status sc_cuda_sketch_patch(sc_cuda *cuda, void *stream, const sc_patch *patch, sc_dtype dtype,
                                      size_t result, bool add, sc_error *err);
/* Sketches and stand-ins of aligned rows wait for this call, so that many share a launch. Until then they run
 * in no order, and all calls must name one stream. */
SC_API sc_status sc_cuda_launch(sc_cuda *cuda, sc_error *err);
/* Copies device memory to offset `result` of the results. */
sc_status sc_cuda_keep(sc_cuda *cuda, void *stream, const void *data, size_t bytes, size_t result,
                       sc_error *err);
/* Queues the copying of the results' first `bytes`, so that collecting them waits for no later work. */
sc_status sc_cuda_send(sc_cuda *cuda, size_t bytes, sc_error *err);
/* Waits for those bytes. They stay at `out` until the next of these two calls. */
SC_API sc_status sc_cuda_collect(sc_cuda *cuda, size_t bytes, char **out, sc_error *err);
/* Sets each element to `size * sc_stand_in_at(seed, corner, place)`. `size` is a power of two, or zero. */
SC_API sc_status sc_cuda_fill(sc_cuda *cuda, void *stream, const sc_patch *patch, sc_dtype dtype,
                              uint32_t seed, float size, const sc_corner *corner, sc_error *err);

/* Moves each value of a contiguous row up or down by `unit` times its power of two. Zeros and subnormals
 * stay. */
SC_API sc_status sc_cuda_nudge(sc_cuda *cuda, void *stream, const sc_patch *run, sc_dtype dtype,
                               uint32_t seed, float unit, sc_error *err);

#endif
