#include "launch/ahead.h"

#include <signal.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/threads.h"
#include "launch/job.h"
#include "trace/sketches.h"

enum { MOST_WAITING = 3 };
/* Bytes of free memory. Importing PyTorch and transformers takes under 1 GB a process. */
static const double ENOUGH_TO_START = 8e9, ENOUGH_TO_WAIT = 4e9;

/* Only Python can be made to wait, so the command must be one Python program and nothing else. */
static bool can_wait(sc_arena *arena, const char *command) {
    static const char *const launchers[] = {"torchrun", "accelerate", "deepspeed"}, *const harmless[] = {
                                                                                        "-u", "-m"};
    if (strpbrk(command, ";&|<>`(\n")) return false;
    char *rest = NULL;
    const char *word = strtok_r(sc_strdup(arena, command), " \t", &rest);
    while (word && strchr(word, '=')) word = strtok_r(NULL, " \t", &rest);
    if (!word) return false;
    const char *program = strrchr(word, '/') ? strrchr(word, '/') + 1 : word;
    if (sc_strings_hold(SC_STRINGS_OF(launchers), program)) return true;
    if (!sc_starts_with(program, "python") || program[strspn(program, "python0123456789.")]) return false;
    do word = strtok_r(NULL, " \t", &rest);
    while (sc_strings_hold(SC_STRINGS_OF(harmless), word));
    return word && *word != '-'; /* other flags may keep our code out */
}

static const char *users_wish(void) {
    const char *wish = getenv("SHARDCHECK_START_AHEAD");
    return wish && *wish ? wish : NULL;
}

/* A launch that may really write can prepare something for the next, which must not look too early. */
static bool is_allowed(const sc_launcher *launcher) {
    const char *wish = users_wish();
    if (launcher->one_at_a_time || launcher->shares_start || launcher->guard.off ||
        launcher->guard.allowed.count)
        return false;
    return wish ? !sc_equal(wish, "0") : sc_core_count() > 1 && sc_free_memory() > ENOUGH_TO_START;
}

/* What a launch was asked to do, less what each fills in for itself. */
static const char *order_of(sc_arena *arena, const sc_job *job) {
    sc_plan plan = job->plan;
    plan.folder = plan.run = plan.scratch = NULL;
    plan.from_step += !plan.from_step;
    plan.trace = NULL; /* it follows its reference in this */
    return sc_format(arena, "%s%s", sc_plan_text(arena, &plan), job->words.items[job->words.count - 1]);
}

static void end(void *context) {
    sc_job *job = context;
    if (job->started) sc_process_cut(&job->process);
    job->started = false;
}

static void drop(sc_launcher *launcher, sc_job **listed) {
    sc_job *job = *listed;
    *listed = launcher->waiting.items[--launcher->waiting.count];
    end(job);
    sc_file_guard_discard(&launcher->guard, job->scratch);
    sc_workspace_remove_launch(launcher->workspace, job->name);
}

void sc_ahead_drop(sc_launcher *launcher) {
    while (launcher->waiting.count) drop(launcher, launcher->waiting.items);
}

/* An early one may be done already. */
static bool has_failed(sc_arena *arena, sc_job *job) {
    if (!sc_process_wait(&job->process, 0)) return false;
    return !job->early ||
           (job->process.wait_status && !sc_path_exists(sc_path_join(arena, job->signs, "stopped")));
}

/* The one that waits under this name, if it still fits. One that does not is ended. */
static sc_job **find(sc_launcher *launcher, const char *name, const sc_job *wanted) {
    SC_EACH (sc_job *, listed, &launcher->waiting) {
        sc_job *job = *listed;
        if (!sc_equal(job->name, name)) continue;
        if (!launcher->shares_start && job->guarded.level == launcher->guard.level &&
            sc_equal(order_of(launcher->arena, job), order_of(launcher->arena, wanted)) &&
            !has_failed(launcher->arena, job))
            return listed;
        drop(launcher, listed);
        break;
    }
    return NULL;
}

void sc_launch_ahead(sc_launcher *launcher, const char *name, const char *command, sc_plan plan) {
    sc_job *job = SC_NEW(launcher->arena, sc_job, 1);
    *job = sc_job_for(launcher, name, command, plan);
    job->scratch = sc_format(launcher->arena, "ahead-%s", job->plan.run);
    job->ahead = true;
    job->held = !users_wish() && (int)launcher->waiting.count + 1 >= sc_core_count();
    if (find(launcher, name, job) || launcher->waiting.count == MOST_WAITING || !is_allowed(launcher) ||
        !can_wait(launcher->arena, command) ||
        sc_workspace_add_launch(launcher->workspace, name, &job->plan.folder, NULL) != SC_OK)
        return;
    SC_PUSH(launcher->arena, &launcher->waiting, job);
    if (sc_job_start(launcher, job, NULL) != SC_OK)
        drop(launcher, &launcher->waiting.items[launcher->waiting.count - 1]);
    sc_arena_defer(launcher->arena, end, job); /* if memory runs out */
}

static void let_import(sc_arena *arena, sc_job *job) {
    if (job->held) unlink(sc_path_join(arena, job->signs, SC_SIGN_HOLD));
    job->held = false;
}

static void let_train(sc_arena *arena, sc_job *job) {
    let_import(arena, job);
    unlink(sc_path_join(arena, job->signs, SC_SIGN_WAIT));
}

/* The test reads nothing of the last twin's. Where the user has set how threads wait, they may spin. */
static void let_test_train_beside(sc_launcher *launcher, const sc_job *twin) {
    if (!launcher->has_light_reference || launcher->waiting.count != 1 || getenv("OMP_WAIT_POLICY")) return;
    sc_job *test = launcher->waiting.items[0];
    test->early = !test->plan.twin && sc_equal(test->plan.reference, twin->plan.reference);
    if (test->early) let_train(launcher->arena, test);
}

/* Any launch but a twin may replace the reference that an early test has read. */
static void drop_early(sc_launcher *launcher) {
    for (size_t i = launcher->waiting.count; i-- > 0;)
        if (launcher->waiting.items[i]->early) drop(launcher, &launcher->waiting.items[i]);
}

bool sc_ahead_take(sc_launcher *launcher, const char *name, sc_job *job) {
    sc_job **listed = find(launcher, name, job);
    if (listed) {
        (*listed)->role = job->role;
        *job = **listed;
        (*listed)->started = false; /* the caller ends it now */
        *listed = launcher->waiting.items[--launcher->waiting.count];
        let_train(launcher->arena, job);
    }
    if (!job->plan.twin)
        drop_early(launcher);
    else if (listed)
        let_test_train_beside(launcher, job);
    return listed != NULL;
}

bool sc_ahead_is_light(sc_arena *arena, const sc_job *job, const sc_trace *trace) {
    return trace->world == 1 && !trace->sketched && (double)trace->bytes <= sc_full_trace_limit() &&
           sc_path_exists(sc_path_join(arena, job->signs, "light"));
}

bool sc_ahead_was_in_the_way(const sc_launcher *launcher, const sc_job *job, const char *output) {
    static const char *const symptoms[] = {"ddress already in use", "out of memory", "MemoryError",
                                           "allocate memory", "SIGKILL"};
    if (!job->ahead && !launcher->waiting.count) return false;
    int status = job->process.wait_status;
    bool found = job->ended_by_itself && WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL;
    for (size_t i = 0; i < SC_COUNT(symptoms); i++) found |= strstr(output, symptoms[i]) != NULL;
    return found;
}

void sc_ahead_mind_memory(sc_launcher *launcher) {
    if (launcher->waiting.count && !users_wish() && sc_free_memory() < ENOUGH_TO_WAIT)
        sc_ahead_drop(launcher);
}

void sc_ahead_mind_cores(sc_launcher *launcher, sc_arena *arena, const sc_job *running) {
    SC_EACH (sc_job *, job, &launcher->waiting)
        if ((*job)->held && sc_path_exists(sc_path_join(arena, running->signs, "opened")))
            let_import(arena, *job);
}
