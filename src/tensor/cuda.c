#include "tensor/cuda.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/file.h"
#include "base/hash.h"
#include "base/text.h"

extern const unsigned char sc_cuda_source[]; /* keys.h and sketch.cu; the build makes it */

enum { RUN, ROWS, FILL_GROUPS, SHIFTED_RUN, SHIFTED, ANY, FILL, NUDGE, KERNEL_KINDS };
enum { TYPES = 3, USUAL_KERNELS = 5, SLICES = 4, WARP = 32, BATCH = 32 };
enum { NO_TIMING = 2 };                                                           /* CUevent_flags */
enum { MULTIPROCESSOR_COUNT = 16, CAPABILITY_MAJOR = 75, CAPABILITY_MINOR = 76 }; /* CUdevice_attribute */

/* For the macros at the end of sketch.cu. */
static const struct {
    const char *macro, *name, *rest;
} kinds[KERNEL_KINDS] = {{"JOBS", "runs", ""},
                         {"SKETCH", "rows", ", ROWS"},
                         {"JOBS", "fill_groups", ""},
                         {"SKETCH", "shifted_run", ", SHIFTED_RUN"},
                         {"SKETCH", "shifted", ", SHIFTED"},
                         {"SKETCH", "any", ", ANY"},
                         {"FILL", "fill", ""},
                         {"NUDGE", "nudge", ""}};

static const sc_cuda_tuning best_tuning = {512, 1, 128, 2}; /* from bench/sketch_kernel.py --tune */

typedef struct {
    int (*init)(unsigned), (*error_text)(int, const char **), (*device)(int *, int),
        (*attribute)(int *, int, int);
    int (*retain)(void **, int), (*release)(int), (*push)(void *), (*pop)(void **), (*wait)(void *);
    int (*load)(void **, const void *), (*unload)(void *), (*function)(void **, void *, const char *);
    int (*allocate)(char **, size_t), (*free)(char *), (*allocate_host)(char **, size_t),
        (*free_host)(char *);
    int (*copy)(char *, const void *, size_t, void *), (*read)(void *, const char *, size_t, void *);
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
                                             "cuEventSynchronize",
                                             "cuModuleLoadData",
                                             "cuModuleUnload",
                                             "cuModuleGetFunction",
                                             "cuMemAlloc_v2",
                                             "cuMemFree_v2",
                                             "cuMemAllocHost_v2",
                                             "cuMemFreeHost",
                                             "cuMemcpyDtoDAsync_v2",
                                             "cuMemcpyDtoHAsync_v2",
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

typedef struct {
    sc_arena arena;
    pthread_mutex_t lock; /* of the arena and the code */
    const char *code;
    void *module, *function;
} kernel;

typedef struct {
    sc_cuda *cuda;
    int kind, type;
} wanted;

typedef struct {
    pthread_t thread;
    wanted kernel;
} helper;

struct sc_cuda {
    driver cu;
    sc_cuda_tuning tuning;
    const char *nvrtc;
    int device, major, minor;
    int shares; /* a launch has at most SLICES blocks for each share */
    kernel gather, kernels[KERNEL_KINDS][TYPES];
    void *context, *event, *stream; /* of the latest sketch */
    char *results;                  /* followed by room for a batch's shares */
    char *fetched;                  /* their copy in pinned memory, which is whole at `arrival` */
    void *arrival;
    size_t sent; /* the bytes of it that nothing later has changed */
    helper helpers[USUAL_KERNELS];
    int helper_count;
    batch open;
    struct {
        sc_jobs jobs;
        void *function, *stream;
        unsigned count, blocks;
    } waiting;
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

static sc_status compile(const sc_cuda *cuda, const char *line, const char *const *options, int count,
                         sc_text *code, sc_error *err) {
    const char *names[] = {cuda->nvrtc, "libnvrtc.so.13", "libnvrtc.so.12", "libnvrtc.so.11.2",
                           "libnvrtc.so"};
    compiler nvrtc;
    SC_TRY(load(names, SC_COUNT(names), compiler_symbols, SC_COUNT(compiler_symbols), &nvrtc, err));
    void *program = NULL;
    if (nvrtc.create(&program, sc_format(code->arena, "%s%s\n", (const char *)sc_cuda_source, line),
                     "sketch.cu", 0, NULL, NULL))
        return sc_fail(err, SC_ERR_IO, NULL, "NVRTC could not start");
    bool failed = nvrtc.compile(program, count, options);
    (failed ? nvrtc.log_size : nvrtc.code_size)(program, &code->size);
    code->data = sc_alloc(code->arena, code->size + sizeof(uint64_t), 1);
    (failed ? nvrtc.log : nvrtc.code)(program, code->data);
    nvrtc.destroy(&program);
    return failed ? sc_fail(err, SC_ERR_IO, NULL, "NVRTC could not compile the kernels: %.400s", code->data)
                  : SC_OK;
}

/* The launches of one output folder share what was compiled. It lies beside their copy of this library,
 * whose folder's name changes with the source. The file ends with the hash of the code. */
static sc_status find_code(const sc_cuda *cuda, const char *line, kernel *out, sc_error *err) {
    sc_arena *arena = &out->arena;
    const char *options[] = {sc_format(arena, "--gpu-architecture=sm_%d%d", cuda->major, cuda->minor),
                             sc_format(arena, "-DTHREADS=%d", cuda->tuning.threads),
                             sc_format(arena, "-DBLOCKS=%d", cuda->tuning.blocks),
                             sc_format(arena, "-DIN_FLIGHT=%d", cuda->tuning.in_flight),
                             sc_format(arena, "-DSTAGES=%d", cuda->tuning.stages)};
    uint64_t key = sc_hash_pair(sc_hash_string(cuda->nvrtc), sc_hash_string(line)), hash = 0;
    for (size_t i = 0; i < SC_COUNT(options); i++) key = sc_hash_pair(key, sc_hash_string(options[i]));
    const char *library = getenv("SHARDCHECK_LIBRARY"),
               *path = library && strstr(library, "/.shardcheck/runtime-")
                           ? sc_format(arena, "%s/%016llx.cubin", sc_path_parent(arena, library),
                                       (unsigned long long)key)
                           : NULL;
    sc_bytes kept = {0};
    if (path && sc_file_map(arena, path, &kept, NULL) == SC_OK && kept.size > sizeof hash) {
        hash = sc_hash_bytes(kept.data, kept.size - sizeof hash);
        if (!memcmp(&hash, kept.data + kept.size - sizeof hash, sizeof hash)) out->code = kept.data;
    }
    if (out->code) return SC_OK;
    sc_text code = {.arena = arena};
    SC_TRY(compile(cuda, line, options, (int)SC_COUNT(options), &code, err));
    out->code = code.data;
    hash = sc_hash_bytes(code.data, code.size);
    memcpy(code.data + code.size, &hash, sizeof hash);
    if (path) (void)sc_file_write(path, code.data, code.size + sizeof hash, 0666, NULL);
    return SC_OK;
}

static int install(const sc_cuda *cuda, kernel *one, const char *name) {
    int result = cuda->cu.load(&one->module, one->code);
    return result ? result : cuda->cu.function(&one->function, one->module, name);
}

static sc_status find_kind(void *context, sc_error *err) {
    const wanted *w = context;
    kernel *one = &w->cuda->kernels[w->kind][w->type];
    const char *line = sc_format(&one->arena, "%s(%s, %s%s)", kinds[w->kind].macro, kinds[w->kind].name,
                                 sc_dtypes[SC_F32 + w->type].label, kinds[w->kind].rest);
    return find_code(w->cuda, line, one, err);
}

static sc_status find_once(wanted w, sc_error *err) {
    kernel *one = &w.cuda->kernels[w.kind][w.type];
    pthread_mutex_lock(&one->lock);
    sc_status status = one->code ? SC_OK : sc_guard(find_kind, &w, err);
    pthread_mutex_unlock(&one->lock);
    return status;
}

/* A failure comes again where the kernel is used. */
static void *find_ahead(void *context) {
    sc_error unused;
    (void)find_once(*(const wanted *)context, &unused);
    return NULL;
}

void sc_cuda_prepare(sc_cuda *cuda, sc_dtype dtype) {
    /* The bands of a wide matrix are unaligned. Weights in fp32 most often have outputs in bf16. */
    int own = (int)dtype - SC_F32;
    const wanted usual[USUAL_KERNELS] = {{cuda, ROWS, own},
                                         {cuda, RUN, own},
                                         {cuda, FILL_GROUPS, own},
                                         {cuda, dtype == SC_F32 ? ANY : SHIFTED, own},
                                         dtype == SC_F32 ? (wanted){cuda, ROWS, SC_BF16 - SC_F32}
                                                         : (wanted){cuda, SHIFTED_RUN, own}};
    for (; cuda->helper_count < USUAL_KERNELS; cuda->helper_count++) {
        helper *next = &cuda->helpers[cuda->helper_count];
        next->kernel = usual[cuda->helper_count];
        if (pthread_create(&next->thread, NULL, find_ahead, &next->kernel)) return;
    }
}

void sc_cuda_settle(sc_cuda *cuda) {
    while (cuda && cuda->helper_count) pthread_join(cuda->helpers[--cuda->helper_count].thread, NULL);
}

/* Enters the context, unless it fails. */
static sc_status enter_for(sc_cuda *cuda, int kind, sc_dtype dtype, void **function, sc_error *err) {
    kernel *one = &cuda->kernels[kind][dtype - SC_F32];
    if (!one->function) SC_TRY(find_once((wanted){cuda, kind, (int)dtype - SC_F32}, err));
    SC_TRY(checked(cuda, cuda->cu.push(cuda->context), err));
    if (!one->function) {
        char name[32];
        snprintf(name, sizeof name, "%s_%s", kinds[kind].name, sc_dtypes[dtype].label);
        int result = install(cuda, one, name);
        if (result) return leave(cuda, result, err);
    }
    *function = one->function;
    return SC_OK;
}

static size_t shares_bytes(const sc_cuda *cuda) { return (size_t)cuda->shares * sizeof(sc_cuda_sketch); }

static sc_status start(void *context, sc_error *err) {
    sc_cuda *cuda = context;
    const driver *cu = &cuda->cu;
    int multiprocessors = 0;
    cuda->nvrtc = sc_strdup(&cuda->gather.arena, cuda->nvrtc);
    SC_TRY(
        load((const char *[]){"libcuda.so.1"}, 1, driver_symbols, SC_COUNT(driver_symbols), &cuda->cu, err));
    SC_TRY(checked(cuda, cu->init(0), err));
    SC_TRY(checked(cuda, cu->device(&cuda->device, cuda->device), err));
    SC_TRY(checked(cuda, cu->attribute(&multiprocessors, MULTIPROCESSOR_COUNT, cuda->device), err));
    cu->attribute(&cuda->major, CAPABILITY_MAJOR, cuda->device);
    cu->attribute(&cuda->minor, CAPABILITY_MINOR, cuda->device);
    cuda->shares = SC_MAX(multiprocessors * cuda->tuning.blocks / SLICES, 1);
    SC_TRY(find_code(cuda, "", &cuda->gather, err));
    SC_TRY(checked(cuda, cu->retain(&cuda->context, cuda->device), err));
    SC_TRY(checked(cuda, cu->push(cuda->context), err));
    int result = install(cuda, &cuda->gather, "gather");
    if (!result) result = cu->new_event(&cuda->event, NO_TIMING);
    if (!result) result = cu->new_event(&cuda->arrival, NO_TIMING);
    if (!result) result = cu->allocate_host(&cuda->fetched, SC_CUDA_RESULT_BYTES);
    if (!result) result = cu->allocate(&cuda->results, SC_CUDA_RESULT_BYTES + BATCH * shares_bytes(cuda));
    return leave(cuda, result, err);
}

sc_status sc_cuda_open(int device, const char *nvrtc, const sc_cuda_tuning *tuning, sc_cuda **out,
                       sc_error *err) {
    sc_cuda *cuda = malloc(sizeof *cuda);
    *out = NULL;
    if (!cuda) return sc_fail(err, SC_ERR_MEMORY, NULL, "out of memory");
    *cuda = (sc_cuda){.tuning = tuning ? *tuning : best_tuning, .device = device, .nvrtc = nvrtc};
    for (int i = 0; i < KERNEL_KINDS * TYPES; i++)
        cuda->kernels[i / TYPES][i % TYPES].lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    sc_status status = sc_guard(start, cuda, err);
    if (status == SC_OK)
        *out = cuda;
    else
        sc_cuda_free(cuda);
    return status;
}

static void unload(const sc_cuda *cuda, kernel *one, bool in_context) {
    if (one->module && in_context) cuda->cu.unload(one->module);
    sc_arena_free(&one->arena);
}

void sc_cuda_free(sc_cuda *cuda) {
    if (!cuda) return;
    sc_cuda_settle(cuda);
    bool entered = cuda->context && !cuda->cu.push(cuda->context);
    unload(cuda, &cuda->gather, entered);
    for (int i = 0; i < KERNEL_KINDS * TYPES; i++)
        unload(cuda, &cuda->kernels[i / TYPES][i % TYPES], entered);
    if (entered) {
        if (cuda->results) cuda->cu.free(cuda->results);
        if (cuda->fetched) cuda->cu.free_host(cuda->fetched);
        if (cuda->event) cuda->cu.free_event(cuda->event);
        if (cuda->arrival) cuda->cu.free_event(cuda->arrival);
        (void)leave(cuda, 0, NULL);
        cuda->cu.release(cuda->device);
    }
    free(cuda);
}

static int launch_waiting(sc_cuda *cuda) {
    unsigned count = cuda->waiting.count, blocks = cuda->waiting.blocks;
    cuda->waiting.count = cuda->waiting.blocks = 0;
    return count ? cuda->cu.launch(cuda->waiting.function, blocks, count, 1, (unsigned)cuda->tuning.threads,
                                   1, 1, 0, cuda->waiting.stream, (void *[]){&cuda->waiting.jobs}, NULL)
                 : 0;
}

static int add_job(sc_cuda *cuda, void *function, void *stream, unsigned blocks, const sc_job_on_gpu *job) {
    bool fits = function == cuda->waiting.function && cuda->waiting.count < SC_MOST_JOBS;
    int result = fits ? 0 : launch_waiting(cuda);
    cuda->waiting.function = function;
    cuda->waiting.stream = stream;
    cuda->waiting.blocks = SC_MAX(cuda->waiting.blocks, blocks);
    cuda->waiting.jobs.each[cuda->waiting.count++] = *job;
    return result;
}

sc_status sc_cuda_launch(sc_cuda *cuda, sc_error *err) {
    if (!cuda->waiting.count) return SC_OK;
    SC_TRY(checked(cuda, cuda->cu.push(cuda->context), err));
    return leave(cuda, launch_waiting(cuda), err);
}

static int close_batch(sc_cuda *cuda) {
    enum { THREADS = 64 };
    if (!cuda->open.count) return 0;
    int result = launch_waiting(cuda);
    if (!result)
        result = cuda->cu.launch(cuda->gather.function, SC_BUCKETS / THREADS, (unsigned)cuda->open.count, 1,
                                 THREADS, 1, 1, 0, cuda->stream, (void *[]){&cuda->open}, NULL);
    cuda->open.count = 0;
    return result;
}

/* All sketches share the batch's memory, so one on another stream waits for the earlier ones. The host does
 * not. */
static int move_to(sc_cuda *cuda, void *stream) {
    int result = stream == cuda->stream ? 0 : cuda->cu.mark(cuda->event, cuda->stream);
    if (!result && stream != cuda->stream) result = cuda->cu.await(stream, cuda->event, 0);
    cuda->stream = stream;
    cuda->sent = 0;
    return result;
}

/* Whether every group of places is 16 aligned bytes or 32, and lies wholly inside a row or outside. */
static bool is_packed(const sc_patch *p) {
    return p->column_stride == 1 && p->at_column_stride == 1 && (uintptr_t)p->data % 16 == 0 &&
           (p->columns | p->row_stride | p->at | p->at_row_stride) % SC_GROUP == 0;
}

static int form_of(const sc_patch *p, sc_dtype dtype) {
    if (is_packed(p)) return p->rows > 1 ? ROWS : RUN;
    bool fits =
        p->columns >= SC_GROUP && p->row_stride >= 0 && p->rows * p->row_stride + p->columns < INT32_MAX / 2;
    if (dtype == SC_F32 || p->column_stride != 1 || p->at_column_stride != 1 || !fits) return ANY;
    return p->rows > 1 ? SHIFTED : SHIFTED_RUN;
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
    void *function = NULL;
    SC_TRY(enter_for(cuda, form, dtype, &function, err));
    int status = move_to(cuda, stream), slot = cuda->open.count++;
    cuda->open.launches[slot].out = cuda->results + result;
    cuda->open.launches[slot].shares = shares;
    cuda->open.launches[slot].count = count;
    cuda->open.launches[slot].add = add;
    if (!status && form == RUN)
        status = add_job(cuda, function, stream, (unsigned)count * SLICES,
                         &(sc_job_on_gpu){p, .out = shares, .bands = bands, .shares = (uint32_t)count});
    else if (!status)
        status = cuda->cu.launch(function, (unsigned)count * SLICES, 1, 1, (unsigned)cuda->tuning.threads, 1,
                                 1, 0, stream, (void *[]){&p, &bands, (void *)&shares}, NULL);
    int closed = cuda->open.count == BATCH ? close_batch(cuda) : 0;
    return leave(cuda, status ? status : closed, err);
}

/* The first of the kernel's arguments is the patch that it changes. */
static sc_status change(sc_cuda *cuda, int kind, sc_dtype dtype, void *stream, void **arguments,
                        sc_error *err) {
    enum { MOST_BLOCKS = 2048, EACH = 8 };
    sc_patch p = *(const sc_patch *)arguments[0];
    int64_t across = SC_MIN(p.columns / cuda->tuning.threads / EACH + 1, MOST_BLOCKS),
            down = SC_MIN(p.rows, MOST_BLOCKS / across);
    void *function = NULL;
    SC_TRY(enter_for(cuda, kind, dtype, &function, err));
    return leave(cuda,
                 cuda->cu.launch(function, (unsigned)across, (unsigned)down, 1,
                                 (unsigned)cuda->tuning.threads, 1, 1, 0, stream, arguments, NULL),
                 err);
}

sc_status sc_cuda_fill(sc_cuda *cuda, void *stream, const sc_patch *patch, sc_dtype dtype, uint32_t seed,
                       float size, const sc_corner *corner, sc_error *err) {
    sc_patch p = sc_patch_upright(patch);
    if (!is_packed(&p) || corner->end % SC_GROUP || corner->width % (2L * SC_GROUP))
        return change(cuda, FILL, dtype, stream, (void *[]){(void *)patch, &seed, &size, (void *)corner},
                      err);
    /* All jobs get as many blocks as the largest. */
    int64_t blocks =
        SC_MIN(p.rows * p.columns / SC_GROUP / cuda->tuning.threads + 1, 4L * SLICES * cuda->shares);
    void *function = NULL;
    SC_TRY(enter_for(cuda, FILL_GROUPS, dtype, &function, err));
    return leave(cuda,
                 add_job(cuda, function, stream, (unsigned)blocks,
                         &(sc_job_on_gpu){p, *corner, .seed = seed, .size = size}),
                 err);
}

sc_status sc_cuda_nudge(sc_cuda *cuda, void *stream, const sc_patch *run, sc_dtype dtype, uint32_t seed,
                        float unit, sc_error *err) {
    return change(cuda, NUDGE, dtype, stream, (void *[]){(void *)run, &seed, &unit}, err);
}

sc_status sc_cuda_keep(sc_cuda *cuda, void *stream, const void *data, size_t bytes, size_t result,
                       sc_error *err) {
    SC_TRY(checked(cuda, cuda->cu.push(cuda->context), err));
    int status = move_to(cuda, stream);
    return leave(cuda, status ? status : cuda->cu.copy(cuda->results + result, data, bytes, stream), err);
}

sc_status sc_cuda_send(sc_cuda *cuda, size_t bytes, sc_error *err) {
    SC_TRY(checked(cuda, cuda->cu.push(cuda->context), err));
    int result = close_batch(cuda);
    if (!result) result = cuda->cu.read(cuda->fetched, cuda->results, bytes, cuda->stream);
    if (!result) result = cuda->cu.mark(cuda->arrival, cuda->stream);
    cuda->sent = result ? 0 : bytes;
    return leave(cuda, result, err);
}

sc_status sc_cuda_collect(sc_cuda *cuda, size_t bytes, char **out, sc_error *err) {
    if (cuda->sent < bytes) SC_TRY(sc_cuda_send(cuda, bytes, err));
    *out = cuda->fetched;
    SC_TRY(checked(cuda, cuda->cu.push(cuda->context), err));
    return leave(cuda, cuda->cu.wait(cuda->arrival), err);
}
