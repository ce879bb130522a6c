/* The scripts of a plan. Users' words reach them only through sc_shell_quote(). */
#include <string.h>
#include <unistd.h>

#include "lab/experiments/experiments.h"

enum { LINE_WIDTH = 100 };

static const char SHEBANG[] = "#!/usr/bin/env bash\n";

static void add_flags(sc_text *script, const sc_strings *flags) {
    size_t line_start = 0;
    SC_EACH (const char *, flag, flags) {
        if (!line_start ||
            (sc_starts_with(*flag, "--") && script->size - line_start + strlen(*flag) > LINE_WIDTH)) {
            sc_text_add(script, " \\\n   ");
            line_start = script->size;
        }
        sc_text_printf(script, " %s", sc_shell_quote(script->arena, *flag));
    }
}

static void add_program(sc_text *script, const sc_experiment_plan *plan) {
    sc_text_printf(script, "[ -n \"${SHARDCHECK:-}\" ] || SHARDCHECK=%s\n",
                   sc_shell_quote(script->arena, plan->options->program));
    sc_text_add(script, "command -v \"$SHARDCHECK\" >/dev/null || SHARDCHECK=shardcheck\n");
}

static int64_t rank_count(const sc_strings *flags) {
    double ranks = sc_flag_number(flags, "--tensor-model-parallel-size", 1) *
                   sc_flag_number(flags, "--pipeline-model-parallel-size", 1) *
                   sc_flag_number(flags, "--context-parallel-size", 1);
    return ranks >= 1 && ranks <= INT16_MAX ? (int64_t)ranks : 1;
}

static sc_status write_script(sc_arena *arena, const sc_experiment_plan *plan, const sc_experiment_run *run,
                              const char *folder, sc_error *err) {
    sc_text script = {.arena = arena};
    sc_text_printf(&script, "%s# Runs %s, and keeps its output in %s.\n", SHEBANG, run->label, run->log);
    sc_text_add(&script, "set -euo pipefail\ncd \"$(dirname \"$0\")/..\"\nmkdir -p logs\n");
    if (plan->megatron) {
        sc_text_add(&script, "export NCCL_ALGO=Ring NCCL_PROTO=Simple CUBLAS_WORKSPACE_CONFIG=:4096:8\n");
        sc_text_printf(&script, "%s \\\n    %s",
                       sc_megatron_launcher(arena, rank_count(&run->flags), &run->flags),
                       sc_shell_quote(arena, plan->megatron->pretrain_gpt));
    } else {
        add_program(&script, plan);
        sc_text_add(&script, "\"$SHARDCHECK\" train");
    }
    add_flags(&script, &run->flags);
    sc_text_printf(&script, " \\\n    \"$@\" 2>&1 | tee %s\n", run->log);
    return sc_file_write(sc_path_join(arena, folder, run->script), script.data, script.size, 0777, err);
}

static sc_status write_batch(sc_arena *arena, const sc_experiment_plan *plan, const char *folder,
                             sc_error *err) {
    sc_text script = {.arena = arena};
    sc_text_printf(
        &script, "%s# Runs every experiment, then the analysis. A run that fails does not stop the others.\n",
        SHEBANG);
    sc_text_add(&script, "cd \"$(dirname \"$0\")\" || exit 2\n");
    add_program(&script, plan);
    sc_text_add(
        &script,
        "run() {\n    echo \"running $1\" >&2\n    bash \"$1\" >/dev/null || echo \"failed: $1\" >&2\n}\n\n");
    SC_EACH (const sc_experiment, experiment, &plan->experiments) {
        if (experiment->obstacle)
            sc_text_printf(&script, "# %s: %s\n", experiment->name, experiment->obstacle);
        SC_EACH (const sc_experiment_run, run, &experiment->runs)
            sc_text_printf(&script, "run %s\n", run->script);
    }
    sc_text_add(&script, "\n\"$SHARDCHECK\" experiments --analyze .");
    for (size_t i = 0; plan->options->only.count && i < plan->experiments.count; i++)
        sc_text_printf(&script, " --only %s", plan->experiments.items[i].name);
    sc_text_add(&script, "\n");
    return sc_file_write(sc_path_join(arena, folder, "run_all_softmax_tests.sh"), script.data, script.size,
                         0777, err);
}

void sc_experiment_remove(sc_arena *arena, const char *folder, const char *name, const char *prefix,
                          const char *ending) {
    for (sc_side side = SC_SIDE_SINGLE; side < SC_SIDES; side++) {
        unlink(sc_format(arena, "%s/%s%s_%s.%s", folder, prefix, name, sc_side_names[side], ending));
        for (sc_cause cause = SC_CAUSE_PADDING; cause < SC_SETUP_CAUSES; cause++)
            unlink(sc_format(arena, "%s/attribution/%s_%s.%s", folder, name, sc_causes[cause].reruns[side],
                             ending));
    }
}

sc_status sc_experiments_write(sc_arena *arena, const sc_experiment_plan *plan, const char *folder,
                               sc_error *err) {
    SC_TRY(sc_folder_make(sc_path_join(arena, folder, "scripts"), err));
    SC_TRY(sc_folder_make(sc_path_join(arena, folder, "attribution"), err));
    SC_EACH (const sc_experiment, experiment, &plan->experiments) {
        /* The analysis trusts the reruns that have scripts, so none may stay from an earlier plan. */
        sc_experiment_remove(arena, folder, experiment->name, "scripts/test_", "sh");
        const char *note = sc_format(arena, "%s/scripts/test_%s.unsupported", folder, experiment->name);
        if (experiment->obstacle)
            SC_TRY(sc_file_write(note, experiment->obstacle, strlen(experiment->obstacle), 0666, err));
        else
            unlink(note);
        SC_EACH (const sc_experiment_run, run, &experiment->runs)
            SC_TRY(write_script(arena, plan, run, folder, err));
    }
    return write_batch(arena, plan, folder, err);
}
