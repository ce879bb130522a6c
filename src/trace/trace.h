/* A trace as it was read and checked. docs/traces.md describes the format. */
#ifndef SC_TRACE_TRACE_H
#define SC_TRACE_TRACE_H

#include "base/file.h"
#include "tensor/tensor.h"
#include "trace/arithmetic.h"
#include "trace/calls.h"
#include "trace/course.h"
#include "trace/doubts.h"
#include "trace/segments.h"
#include "trace/state.h"

enum { SC_TRACE_FORMAT = 3, SC_FORMAT_WITH_BYPASS = 3 };
enum { SC_MAX_RANKS = 1 << 16, SC_MAX_STEPS = 1000, SC_MAX_INDEX_LINE = 16 << 20 };

#define SC_TRACE_DAMAGED "the trace is damaged: record it again, or copy it again"

typedef enum {
    SC_AT_START,
    SC_AT_WEIGHT,
    SC_AT_INPUT,
    SC_AT_LABEL,
    SC_AT_FORWARD,
    SC_AT_RECOMPUTE,
    SC_AT_BACKWARD,
    SC_AT_LOSS,
    SC_AT_GRAD,
    SC_AT_ROUTE,
    SC_AT_BANDS,
    SC_AT_HEAD,
    SC_AT_OUTPUT,
    SC_AT_DRAW,
    SC_AT_TOKENS,
    SC_AT_COUNT
} sc_moment;
extern const char *const sc_moment_names[SC_AT_COUNT];

typedef SC_VEC(int) sc_ids;
typedef SC_VEC(sc_bytes) sc_step_files; /* the data section of each step's file */

/* One recorded tensor. A large job has millions, so it is kept small. */
typedef struct {
    const sc_tensor *tensor; /* shared with the entries that have the same */
    uint64_t hash;
    int64_t offset;
    int file; /* 0 once its bytes are in a pool */
    sc_moment moment;
    int rank, step;
    int parameter, module, pass, call; /* -1 where they do not apply */
    bool output;                       /* role `out` */
    bool early;
    bool derived;                 /* a frozen model ran just before, and it may come from that */
    bool absent;                  /* its values were not kept: see trace/sketches.h */
    int32_t sketch_rows, buckets; /* a row for each whole that it lies in */
    int classes;
    const char *sketch; /* or NULL */
    const char *slot;   /* or a route's role */
    int64_t first;      /* -1 unless the tensor is a run of its parameter */
    double scale, backward_norm;
    const sc_json *partial, *ranges, *settings;
} sc_entry;
typedef SC_VEC(const sc_entry *) sc_entries;

/* How a block was joined to the others in the bypassed step. */
typedef struct {
    int streams; /* the tensors that it hands on; 0 if it was not bypassed */
    enum { SC_FIRST_STREAM, SC_DIRECT_STREAM, SC_CHANGED_STREAM } source; /* since the block before it */
} sc_bypass;

/* Over a bypassed block's calls: see `hand_over` in docs/traces.md. NaN if one could not be measured. */
typedef struct {
    double square, gradient_square, input_sum;
} sc_hand_over_sums;

typedef struct {
    int id, parent;
    const char *name, *class_name;
    sc_ids parameters;
    const sc_json *settings;
    bool keeps_shape, comes_first; /* its output could be its input; and no activation comes before it */
    sc_bypass bypass;
    sc_hand_over_sums hands_over[2]; /* forward, and backward */
} sc_module;

typedef struct {
    int id;
    const char *name;
    bool trainable, gathered;
    bool frozen;    /* its model feeds the steps, without gradients */
    sc_entry start; /* its `ranges` and `first` place it in `whole` */
    sc_shape whole; /* the part's own shape, unless declared */
    const sc_json *split;
    bool stirred, sketched; /* see the `placed` event */
    uint64_t key;
    sc_entry *outline;   /* in place of the starting values, or NULL: see align/outline.h */
    SC_VEC(int64_t) map; /* where its run found it in the reference: the numbers of its blocks */
} sc_parameter;

typedef struct {
    int id, step;
    int root;                        /* the module that was called, or -1 */
    bool training, frozen, compiled; /* see frozen.h */
    bool rehearsal; /* gradients were enabled, but unlike its module's others in that step it had no backward
                     */
    bool has_gradient; /* a backward reached it */
    bool cleared;      /* and its gradients were dropped again */
    sc_arithmetic arithmetic;
    sc_ids random_modules;
    uint64_t host_state; /* of the generators of NumPy and Python after it, if it moved any; else 0 */
} sc_pass;

typedef struct {
    const char *class_name;
    const sc_json *settings;
    sc_ids parameters;
    sc_dtype dtype;
    bool reduces, draws;
    bool blockwise; /* it was told to take each shard for a whole matrix */
    int state_bits; /* 0 unless the state is quantised */
} sc_optimizer_group;

typedef struct {
    SC_VEC(sc_entry) entries;
    size_t first_kept; /* entries before it belong to passes that were cleared */
    SC_VEC(sc_optimizer_group) groups;
    double loss_factor, max_norm; /* max_norm is NaN where no known clip ran */
    double max_value;             /* of a known clip by value, or 0 */
    int overflows;
    SC_VEC(sc_carried) carried;
    sc_course course;
} sc_step;

/* Over the first axis of an activation, at step 1: see `statistic` in docs/traces.md. */
typedef struct {
    int64_t rows;
    int module, call; /* -1 outside any module, and before the first call */
} sc_statistic;

typedef struct {
    int rank;
    bool sketched;
    const char *index_path;
    sc_step_files files;
    sc_arena *growing; /* while it is read: for the lists and tensors that are then moved */
    SC_VEC(sc_module) modules;
    SC_VEC(sc_parameter) parameters;
    SC_VEC(sc_pass) passes;
    SC_VEC(sc_statistic) statistics;
    SC_VEC(sc_optimizer_group) optimizers; /* all that exist at the end, with their trainable parameters */
    SC_VEC(sc_step) steps; /* items[s - 1] is step s; one more than were taken, for the last weights */
    sc_ledger ledger;
    sc_calls code;
} sc_record;

typedef struct sc_trace {
    const char *folder, *run, *framework, *device;
    const char *map; /* of a test: the text of the user's map, or NULL */
    int world;
    int steps; /* ordinary optimizer steps that every rank finished; 0 for a program that only infers */
    int bypassed_step;  /* one more, in which each repeated block ran alone; or 0 */
    int bypass_follows; /* the step after which that one was due, or 0 */
    bool ended_before_bypass;
    const char *no_bypass; /* why the plan left it out, or NULL */
    int64_t lead_in;       /* optimizer steps that ran before them, unrecorded */
    bool moved;            /* and changed some weights */
    bool steer, stir, pinned, dropout_off, norms_frozen, host_seeded, in_fp32;
    int64_t twin;
    bool of_test;                       /* a twin of the test */
    bool opaque;                        /* of an engine that declares no weights */
    bool unmoved;                       /* a twin that found nothing to move */
    const char *quantised, *unrecorded; /* see the `engine` event; or NULL */
    int format;
    bool sketched;      /* on any rank */
    bool outlined;      /* some starting values were not kept */
    int64_t focus_step; /* at which some modules' activations were kept in full, or 0 */
    uint64_t against;   /* the reference that a test's sketches are keyed to, or 0 */
    uint64_t bytes;
    sc_record *ranks;
    sc_seam seam;
    const sc_json *environment; /* rank 0's event, or NULL */
    double replayed;            /* top-k choices that were replaced with the reference's, over all ranks */
    bool random_forward;        /* some random numbers were drawn before a forward ended */
    bool unseen_draws;          /* in training, whose values the trace lacks */
    bool is_fed;                /* by a frozen model */
    bool pools_rows;            /* by its graph, the loss is more than a sum over the batch's rows */
    sc_strings notes;
    sc_strings unreadable;    /* trained weights whose values or gradients the capture could not read */
    sc_strings stayed_narrow; /* kernels that `in_fp32` could not lift */
    sc_doubts doubts, stir_doubts;
} sc_trace;

/* Reads the indexes and maps the tensors. Fails, with the remedy, unless every rank's record is whole. */
sc_status sc_trace_open(sc_arena *arena, const char *folder, sc_trace **out, sc_error *err);
/* The same for one segment, without its first `skipped` steps. */
sc_status sc_trace_open_from(sc_arena *arena, const char *folder, int skipped, sc_trace **out, sc_error *err);
/* Reads every tensor, and checks it against its hash. */
sc_status sc_trace_verify(const sc_trace *trace, sc_error *err);
sc_status sc_record_verify(const sc_trace *trace, const sc_record *record, sc_error *err);
/* Gives back the pages that reading a rank's tensors has mapped. They can be read again. */
void sc_record_release(const sc_record *record);
/* Lists all of a record's entries: starting values and outlines too. */
typedef SC_VEC(sc_entry *) sc_own_entries;
sc_own_entries sc_record_entries(sc_arena *arena, const sc_record *record);

char *sc_trace_index_path(sc_arena *arena, const char *folder, int rank);
char *sc_trace_step_path(sc_arena *arena, const char *folder, int rank, int step);
/* The hash that the index holds for a tensor. `mapped`: release its pages on the way. */
uint64_t sc_trace_hash(const sc_tensor *tensor, bool mapped);
uint64_t sc_trace_hash_and_copy(const sc_tensor *tensor, void *copy); /* which may be NULL */
/* Whether a rank's index ends with its closing mark; it is not checked any further. */
bool sc_trace_rank_closed(const char *folder, int rank);
/* Whether rank 0 of a trace, whole or not, got as far as to write this event. */
bool sc_trace_reached(sc_arena *arena, const char *folder, const char *event);

static inline int sc_steps_taken(const sc_trace *trace) { return SC_MAX(trace->steps, trace->bypassed_step); }
/* NULL past the last step. */
const sc_step *sc_trace_step(const sc_trace *trace, int rank, int step);
/* Whether a tensor belongs to the work of its step: not to an evaluation, a warm-up or a skipped attempt. */
bool sc_entry_counts(const sc_trace *trace, const sc_entry *entry, bool even_if_dropped);
/* The coarsest that its passes computed in, and the type of that. */
sc_arithmetic sc_trace_arithmetic(const sc_trace *trace);
sc_dtype sc_trace_compute(const sc_trace *trace);

#endif
