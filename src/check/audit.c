#include "check/audit.h"

#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "audit/judge.h"
#include "base/threads.h"
#include "check/record.h"

enum { USUAL_DIRECTIONS = 6, AWAIT_RANKS_SECONDS = 120 };

/* Other machines' writers move their ranks into a shared folder when their commands have ended. */
static void await_ranks(sc_arena *arena, const sc_recording *recording, int world) {
    const char *incoming = sc_path_join(arena, recording->output, ".shardcheck/incoming");
    double deadline = sc_seconds() + AWAIT_RANKS_SECONDS;
    for (int rank = 0; rank < world; rank++) {
        const char *path = sc_trace_index_path(arena, recording->output, rank);
        if (!sc_path_exists(sc_trace_index_path(arena, incoming, rank)) && !sc_path_exists(path)) return;
        while (!sc_path_exists(path) && sc_seconds() < deadline &&
               !(recording->interrupt && *recording->interrupt)) {
            SC_SCRATCH(scratch);
            nanosleep(&(struct timespec){.tv_nsec = 100000000}, NULL);
            (void)sc_folder_list(scratch, recording->output, &(sc_strings){0},
                                 NULL); /* NFS remembers a miss */
        }
    }
}

/* `closer_look` stays 0 where other writers hold some ranks, since they could not follow. */
static sc_status launch_and_judge(const sc_recording *recording, sc_verdict **out, int *closer_look,
                                  sc_error *err) {
    SC_SCRATCH(scratch); /* which holds the output folder */
    sc_recorded recorded = {0};
    SC_TRY(sc_recording_run(scratch, recording, &recorded, err));
    await_ranks(scratch, recording, recorded.world);
    bool alone = recorded.ranks.count == (size_t)recorded.world;
    int wanted = 0;
    SC_TRY(sc_judge_audit(recording->output, out, &wanted, err));
    if (recorded.guard) sc_verdict_fact(*out, "guard", "%s", recorded.guard);
    if (wanted && !alone)
        sc_verdict_note(*out, "`--directions %d` would place it, with one for each weight", wanted);
    *closer_look = alone ? wanted : 0;
    return SC_OK;
}

/* Other writers would not follow a second launch. */
static bool has_peers(void) {
    return getenv("RANK") || getenv("SHARDCHECK_RUN") ||
           (getenv("SLURM_STEP_ID") && !sc_equal(getenv("SLURM_NTASKS"), "1"));
}

static bool may_try_again(sc_status status, const sc_error *failure) {
    return status == SC_ERR_COMMAND && strstr(failure->message, "failed") && !has_peers();
}

/* A program may rely on what is true only of its own batches, such as rows that are sorted by length. */
static sc_status launch_dealt(sc_arena *arena, sc_recording *recording, sc_verdict **out, int *closer_look,
                              sc_error *err) {
    sc_status status = launch_and_judge(recording, out, closer_look, err);
    if (!recording->plan.deals || !may_try_again(status, err) ||
        !sc_trace_reached(arena, recording->output, "probed"))
        return status;
    sc_emit(&recording->progress, "the command failed in its last steps: again, without dealing its rows\n");
    recording->plan.deals = false;
    return launch_and_judge(recording, out, closer_look, err);
}

static sc_status look_closer(sc_recording *recording, int directions, sc_verdict **verdict, sc_error *err) {
    sc_verdict *closer = NULL;
    sc_emit(&recording->progress, "the gradient is off: again, with a direction for each weight\n");
    recording->plan.audit = directions;
    sc_status status = launch_and_judge(recording, &closer, &directions, err);
    if (status == SC_ERR_INTERRUPTED || status == SC_ERR_MEMORY) return status;
    if (status != SC_OK) {
        sc_verdict_note(*verdict, "a second launch, to place it, did not finish: %s", err->message);
    } else if (closer->answer != SC_BUG && (*verdict)->answer == SC_BUG) {
        sc_find(&(*verdict)->findings, SC_UNCONFIRMED, SC_KIND_UNEXPLAINED, NULL, 0, SC_PHASE_INIT,
                "unconfirmed")
            ->next =
            "a second launch did not confirm it: audit again, and look for a race if it comes and goes";
        sc_verdict_decide(*verdict, false);
        (*verdict)->summary =
            sc_format(&(*verdict)->arena, "only one of two launches showed this: %s", (*verdict)->summary);
        sc_verdict_free(closer);
    } else {
        sc_verdict_free(*verdict);
        *verdict = closer;
    }
    return SC_OK;
}

sc_status sc_audit_words(sc_arena *arena, const sc_strings *words, const sc_audit_options *options,
                         sc_verdict **out, sc_error *err) {
    if (options->directions < 0 || options->directions == 1 || options->directions > SC_MOST_DIRECTIONS)
        return sc_refuse(err, "6 find a wrong gradient, and one for each weight places it",
                         "`--directions` must be from 2 to %d", SC_MOST_DIRECTIONS);
    sc_recording recording = {
        .output = options->output,
        .words = *words,
        .plan = {.steps = SC_AUDIT_STEPS,
                 .audit = options->directions ? options->directions : USUAL_DIRECTIONS,
                 .deals = !has_peers(),
                 .in_fp32 = !options->own_types},
        .keep_stdout = true,
        .timeout = options->timeout,
        .progress = options->progress,
        .interrupt = options->interrupt,
        .no_guard = options->no_guard,
        .allow_write = {(const char **)options->allow_write, options->allow_write_count}};
    int closer_look = 0;
    sc_status status = launch_dealt(arena, &recording, out, &closer_look, err);
    const char *lift_failure =
        recording.plan.in_fp32 && may_try_again(status, err) ? sc_strdup(arena, err->message) : NULL;
    if (lift_failure) {
        sc_emit(&recording.progress, "the command breaks in fp32: again, in its own types\n");
        recording.plan.in_fp32 = false;
        status = launch_dealt(arena, &recording, out, &closer_look, err);
    }
    SC_TRY(status);
    if (closer_look) SC_TRY(look_closer(&recording, closer_look, out, err));
    if (lift_failure) sc_verdict_note(*out, "it could not be lifted to fp32: %s", lift_failure);
    sc_text command = {.arena = &(*out)->arena};
    SC_EACH (const char *, word, words)
        sc_text_printf(&command, "%s%s", command.size ? " " : "", sc_shell_quote(arena, *word));
    (*out)->test = words->count == 3 && sc_equal(words->items[1], "-c") && sc_ends_with(words->items[0], "sh")
                       ? sc_strdup(command.arena, words->items[2])
                       : command.data;
    return SC_OK;
}
