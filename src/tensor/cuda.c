#include "tensor/cuda.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/file.h"
#include "base/hash.h"
#include "base/text.h"

extern const unsigned char sc_cuda_source[]; /* keys.h and sketch.cu; the build makes it */

enum { RUN, ROWS, SHIFTED, ANY, FILL, NUDGE, KERNEL_KINDS, TYPES = 3, SLICES = 4, WARP = 32, BATCH = 32 };
enum { NO_TIMING = 2 };                                                           /* CUevent_flags */
enum { MULTIPROCESSOR_COUNT = 16, CAPABILITY_MAJOR = 75, CAPABILITY_MINOR = 76 }; /* CUdevice_attribute */

static const sc_cuda_tuning best_tuning = {512, 1, 128, 2}; /* from bench/sketch_kernel.py --tune */

typedef struct {
    int (*init)(unsigned), (*error_text)(int, const char **), (*device)(int *, int),
        (*attribute)(int *, int, int);
    int (*retain)(void **, int), (*release)(int), (*push)(void *), (*pop)(void **), (*synchronize)(void);
    int (*load)(void **, const void *), (*unload)(void *), (*function)(void **, void *, const char *);
    int (*allocate)(char **, size_t), (*free)(char *);
    int (*copy)(char *, const void *, size_t, void *), (*read)(void *, const char *, size_t);
    int (*new_event)(void **, unsigned), (*free_event)(void *), (*mark)(void *, void *),
        (*await)(void *, void *, unsigned);
    int (*launch)(void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void *,
                  void **, void **);
} driver;

typedef struct {
    int (*create)(void **, const char *, const char *, int, const char *const *, const char *const *);
    int (*compile)(void *, int, const char *const *), (*destroy)(void **);
    int (*log_size)(void *, size_t *), (*log)(void *, char *), (*code_size)(void *, size_t *),
        (*code)(void *, char *);
} compiler;

/* In the order of the members above. */
static const char *const driver_symbols[] = {"cuInit",
                                             "cuGetErrorString",
                                             "cuDeviceGet",
                                             "cuDeviceGetAttribute",
                                             "cuDevicePrimaryCtxRetain",
                                             "cuDevicePrimaryCtxRelease_v2",
                                             "cuCtxPushCurrent_v2",
                                             "cuCtxPopCurrent_v2",
                                             "cuCtxSynchronize",
                                             "cuModuleLoadData",
                                             "cuModuleUnload",
                                             "cuModuleGetFunction",
                                             "cuMemAlloc_v2",
                                             "cuMemFree_v2",

                                             "cuMemcpyDtoDAsync_v2",
                                             "cuMemcpyDtoH_v2",
                                             "cuEventCreate",
                                             "cuEventDestroy_v2",
                                             "cuEventRecord",
                                             "cuStreamWaitEvent",
                                             "cuLaunchKernel"};
static const char *const compiler_symbols[] = {
    "nvrtcCreateProgram", "nvrtcCompileProgram", "nvrtcDestroyProgram", "nvrtcGetProgramLogSize",
    "nvrtcGetProgramLog", "nvrtcGetCUBINSize",   "nvrtcGetCUBIN"};
_Static_assert(sizeof driver_symbols == sizeof(driver) && sizeof compiler_symbols == sizeof(compiler),
               "each function has a name");

/* A sketch kernel leaves a share for every SLICES blocks. One more kernel adds them up for a batch of
 * launches, which is what lets a 64 MB tensor be read at nearly the full rate. */
typedef struct {
    struct {
        char *out, *shares;
        int count, add;
    } launches[BATCH];
    int count;
} batch;

struct sc_cuda {
    driver cu;
    sc_cuda_tuning tuning;
    int device, shares; /* a launch has at most SLICES blocks for each share */
    void *context, *module, *kernels[KERNEL_KINDS][TYPES];
    void *gather, *event, *stream; /* of the latest sketch */
    char *results;                 /* followed by room for a batch's shares */
    batch open;
};

static sc_status load(const char *const *names, size_t name_count, const char *const *symbols, size_t count,
                      void *table, sc_error *err) {
    void *library = NULL;
    for (size_t i = 0; i < name_count && !library; i++)
        library = names[i] ? dlopen(names[i], RTLD_NOW) : NULL;
    if (!library) return sc_fail(err, SC_ERR_IO, NULL, "`%s` was not found", names[name_count - 1]);
    for (size_t i = 0; i < count; i++) {
        void *symbol = dlsym(library, symbols[i]);
        if (!symbol) return sc_fail(err, SC_ERR_IO, NULL, "CUDA is too old: it lacks `%s`", symbols[i]);
        memcpy((char *)table + i * sizeof symbol, (const void *)&symbol, sizeof symbol);
    }
    return SC_OK;
}

static sc_status checked(const sc_cuda *cuda, int result, sc_error *err) {
    const char *text = NULL;
    if (!result) return SC_OK;
    cuda->cu.error_text(result, &text);
    return sc_fail_with(err, SC_ERR_IO, "`--trace full` runs no kernel of shardcheck's",
                        "CUDA failed with error %d: %s", result, text ? text : "unknown");
}

static sc_status leave(const sc_cuda *cuda, int result, sc_error *err) {
    void *context = NULL;
    cuda->cu.pop(&context);
    return checked(cuda, result, err);
}

static sc_status compile(const char *preferred, const char *const *options, int count, sc_text *code,
                         sc_error *err) {
    const char *names[] = {preferred, "libnvrtc.so.13", "libnvrtc.so.12", "libnvrtc.so.11.2", "libnvrtc.so"};
    compiler nvrtc;
    SC_TRY(load(names, SC_COUNT(names), compiler_symbols, SC_COUNT(compiler_symbols), &nvrtc, err));
    void *program = NULL;
    if (nvrtc.create(&program, (const char *)sc_cuda_source, "sketch.cu", 0, NULL, NULL))
        return sc_fail(err, SC_ERR_IO, NULL, "NVRTC could not start");
    bool failed = nvrtc.compile(program, count, options);
    (failed ? nvrtc.log_size : nvrtc.code_size)(program, &code->size);
    code->data = sc_alloc(code->arena, code->size + sizeof(uint64_t), 1);
    (failed ? nvrtc.log : nvrtc.code)(program, code->data);
    nvrtc.destroy(&program);
    return failed ? sc_fail(err, SC_ERR_IO, NULL, "NVRTC could not compile the kernels: %.400s", code->data)
                  : SC_OK;
}

/* Compiling takes seconds, so the launches of one output folder share the result. It lies beside their copy
 * of this library, whose folder's name changes with the source. The file ends with the hash of the code. */
static sc_status find_code(sc_arena *arena, const sc_cuda *cuda, const char *nvrtc, const char **out,
                           sc_error *err) {
    int major = 0, minor = 0;
    cuda->cu.attribute(&major, CAPABILITY_MAJOR, cuda->device);
    cuda->cu.attribute(&minor, CAPABILITY_MINOR, cuda->device);
    const char *options[] = {sc_format(arena, "--gpu-architecture=sm_%d%d", major, minor),
                             sc_format(arena, "-DTHREADS=%d", cuda->tuning.threads),
                             sc_format(arena, "-DBLOCKS=%d", cuda->tuning.blocks),
                             sc_format(arena, "-DIN_FLIGHT=%d", cuda->tuning.in_flight),
                             sc_format(arena, "-DSTAGES=%d", cuda->tuning.stages)};
    uint64_t key = sc_hash_string(nvrtc), hash = 0;
    for (size_t i = 0; i < SC_COUNT(options); i++) key = sc_hash_pair(key, sc_hash_string(options[i]));
    const char *library = getenv("SHARDCHECK_LIBRARY"),
               *path = library && strstr(library, "/.shardcheck/runtime-")
                           ? sc_format(arena, "%s/%016llx.cubin", sc_path_parent(arena, library),
                                       (unsigned long long)key)
                           : NULL;
    sc_bytes kept = {0};
    if (path && sc_file_map(arena, path, &kept, NULL) == SC_OK && kept.size > sizeof hash) {
        *out = kept.data;
        hash = sc_hash_bytes(kept.data, kept.size - sizeof hash);
        if (!memcmp(&hash, kept.data + kept.size - sizeof hash, sizeof hash)) return SC_OK;
    }
    sc_text code = {.arena = arena};
    SC_TRY(compile(nvrtc, options, (int)SC_COUNT(options), &code, err));
    *out = code.data;
    hash = sc_hash_bytes(code.data, code.size);
    memcpy(code.data + code.size, &hash, sizeof hash);
    if (path) (void)sc_file_write(path, code.data, code.size + sizeof hash, 0666, NULL);
    return SC_OK;
}

static size_t shares_bytes(const sc_cuda *cuda) { return (size_t)cuda->shares * sizeof(sc_cuda_sketch); }

static int install(sc_cuda *cuda, const char *code) {
    static const char *const kinds[KERNEL_KINDS] = {"run", "rows", "shifted", "any", "fill", "nudge"};
    int result = cuda->cu.load(&cuda->module, code);
    for (int i = 0; i < KERNEL_KINDS * TYPES && !result; i++) {
        char name[32];
        if (i == SHIFTED * TYPES) continue; /* fp32 needs none */
        snprintf(name, sizeof name, "%s_%s", kinds[i / TYPES], sc_dtypes[SC_F32 + i % TYPES].label);
        result = cuda->cu.function(&cuda->kernels[i / TYPES][i % TYPES], cuda->module, name);
    }
    if (!result) result = cuda->cu.function(&cuda->gather, cuda->module, "gather");
    if (!result) result = cuda->cu.new_event(&cuda->event, NO_TIMING);
    return result ? result
                  : cuda->cu.allocate(&cuda->results, SC_CUDA_RESULT_BYTES + BATCH * shares_bytes(cuda));
}

typedef struct {
    sc_arena arena;
    sc_cuda *cuda;
    int ordinal;
    const char *nvrtc;
} opening;

static sc_status start(void *context, sc_error *err) {
    opening *o = context;
    sc_cuda *cuda = o->cuda;
    const char *code = NULL;
    const driver *cu = &cuda->cu;
    int multiprocessors = 0;
    SC_TRY(
        load((const char *[]){"libcuda.so.1"}, 1, driver_symbols, SC_COUNT(driver_symbols), &cuda->cu, err));
    SC_TRY(checked(cuda, cu->init(0), err));
    SC_TRY(checked(cuda, cu->device(&cuda->device, o->ordinal), err));
    SC_TRY(checked(cuda, cu->attribute(&multiprocessors, MULTIPROCESSOR_COUNT, cuda->device), err));
    cuda->shares = SC_MAX(multiprocessors * cuda->tuning.blocks / SLICES, 1);
    SC_TRY(find_code(&o->arena, cuda, o->nvrtc, &code, err));
    SC_TRY(checked(cuda, cu->retain(&cuda->context, cuda->device), err));
    SC_TRY(checked(cuda, cu->push(cuda->context), err));
    return leave(cuda, install(cuda, code), err);
}

sc_status sc_cuda_open(int device, const char *nvrtc, const sc_cuda_tuning *tuning, sc_cuda **out,
                       sc_error *err) {
    sc_cuda *cuda = calloc(1, sizeof *cuda);
    *out = NULL;
    if (!cuda) return sc_fail(err, SC_ERR_MEMORY, NULL, "out of memory");
    cuda->tuning = tuning ? *tuning : best_tuning;
    opening o = {.cuda = cuda, device, nvrtc};
    sc_status status = sc_guard(start, &o, err);
    sc_arena_free(&o.arena);
    if (status == SC_OK)
        *out = cuda;
    else
        sc_cuda_free(cuda);
    return status;
}

void sc_cuda_free(sc_cuda *cuda) {
    if (cuda && cuda->context && !cuda->cu.push(cuda->context)) {
        if (cuda->results) cuda->cu.free(cuda->results);
        if (cuda->event) cuda->cu.free_event(cuda->event);
        if (cuda->module) cuda->cu.unload(cuda->module);
        (void)leave(cuda, 0, NULL);
        cuda->cu.release(cuda->device);
    }
    free(cuda);
}

static int close_batch(sc_cuda *cuda) {
    enum { THREADS = 64 };
    if (!cuda->open.count) return 0;
    int result = cuda->cu.launch(cuda->gather, SC_BUCKETS / THREADS, (unsigned)cuda->open.count, 1, THREADS,
                                 1, 1, 0, cuda->stream, (void *[]){&cuda->open}, NULL);
    cuda->open.count = 0;
    return result;
}

/* All sketches share the batch's memory, so one on another stream waits for the earlier ones. The host does
 * not. */
static int move_to(sc_cuda *cuda, void *stream) {
    int result = stream == cuda->stream ? 0 : cuda->cu.mark(cuda->event, cuda->stream);
    if (!result && stream != cuda->stream) result = cuda->cu.await(stream, cuda->event, 0);
    cuda->stream = stream;
    return result;
}

/* Whether every group of places is 16 aligned bytes or 32, and lies wholly inside a row or outside. */
static bool is_packed(const sc_patch *p) {
    return p->column_stride == 1 && p->at_column_stride == 1 && (uintptr_t)p->data % 16 == 0 &&
           (p->columns | p->row_stride | p->at | p->at_row_stride) % SC_GROUP == 0;
}

static int form_of(const sc_patch *p, sc_dtype dtype) {
    if (is_packed(p)) return p->rows > 1 ? ROWS : RUN;
    return dtype != SC_F32 && p->column_stride == 1 && p->at_column_stride == 1 ? SHIFTED : ANY;
}

static uint32_t bands_of_a_row(const sc_patch *p) {
    int64_t lead = p->at_row_stride % SC_BUCKETS ? SC_BUCKETS - 1 : p->at % SC_BUCKETS;
    return (uint32_t)((lead + (p->columns - 1) * p->at_column_stride) / SC_BUCKETS + 1);
}

sc_status sc_cuda_sketch_patch(sc_cuda *cuda, void *stream, const sc_patch *patch, sc_dtype dtype,
                               size_t result, bool add, sc_error *err) {
    sc_patch p = sc_patch_upright(patch);
    uint32_t bands = bands_of_a_row(&p);
    int64_t a_round = (int64_t)cuda->tuning.threads / WARP * 4;
    int count = (int)SC_MIN(p.rows * bands / a_round + 1, cuda->shares), form = form_of(&p, dtype);
    char *shares = cuda->results + SC_CUDA_RESULT_BYTES + (size_t)cuda->open.count * shares_bytes(cuda);
    SC_TRY(checked(cuda, cuda->cu.push(cuda->context), err));
    int status = move_to(cuda, stream), slot = cuda->open.count++;
    cuda->open.launches[slot].out = cuda->results + result;
    cuda->open.launches[slot].shares = shares;
    cuda->open.launches[slot].count = count;
    cuda->open.launches[slot].add = add;
    if (!status)
        status = cuda->cu.launch(cuda->kernels[form][dtype - SC_F32], (unsigned)count * SLICES, 1, 1,
                                 (unsigned)cuda->tuning.threads, 1, 1, 0, stream,
                                 (void *[]){&p, &bands, (void *)&shares}, NULL);
    int closed = cuda->open.count == BATCH ? close_batch(cuda) : 0;
    return leave(cuda, status ? status : closed, err);
}

/* The first of the kernel's arguments is the patch that it changes. */
static sc_status change(sc_cuda *cuda, void *kernel, void *stream, void **arguments, sc_error *err) {
    enum { MOST_BLOCKS = 2048, EACH = 8 };
    sc_patch p = *(const sc_patch *)arguments[0];
    int64_t across = SC_MIN(p.columns / cuda->tuning.threads / EACH + 1, MOST_BLOCKS),
            down = SC_MIN(p.rows, MOST_BLOCKS / across);
    SC_TRY(checked(cuda, cuda->cu.push(cuda->context), err));
    return leave(cuda,
                 cuda->cu.launch(kernel, (unsigned)across, (unsigned)down, 1, (unsigned)cuda->tuning.threads,
                                 1, 1, 0, stream, arguments, NULL),
                 err);
}

sc_status sc_cuda_fill(sc_cuda *cuda, void *stream, const sc_patch *patch, sc_dtype dtype, uint32_t seed,
                       float size, const sc_corner *corner, sc_error *err) {
    return change(cuda, cuda->kernels[FILL][dtype - SC_F32], stream,
                  (void *[]){(void *)patch, &seed, &size, (void *)corner}, err);
}

sc_status sc_cuda_nudge(sc_cuda *cuda, void *stream, const sc_patch *run, sc_dtype dtype, uint32_t seed,
                        float unit, sc_error *err) {
    return change(cuda, cuda->kernels[NUDGE][dtype - SC_F32], stream, (void *[]){(void *)run, &seed, &unit},
                  err);
}

sc_status sc_cuda_keep(sc_cuda *cuda, void *stream, const void *data, size_t bytes, size_t result,
                       sc_error *err) {
    SC_TRY(checked(cuda, cuda->cu.push(cuda->context), err));
    return leave(cuda, cuda->cu.copy(cuda->results + result, data, bytes, stream), err);
}

sc_status sc_cuda_collect(sc_cuda *cuda, void *into, size_t bytes, sc_error *err) {
    SC_TRY(checked(cuda, cuda->cu.push(cuda->context), err));
    int result = close_batch(cuda);
    if (!result) result = cuda->cu.synchronize();
    return leave(cuda, result ? result : cuda->cu.read(into, cuda->results, bytes), err);
}
