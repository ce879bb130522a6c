#include <stdio.h>
#include <stdlib.h>

#include "base/json.h"
#include "cli/cli.h"
#include "lab/engine/engine.h"
#include "launch/launch.h"

extern const sc_command sc_train_command;

static void show_help(const sc_call *call) {
    sc_text out = {.arena = call->arena};
    sc_text_printf(&out, "shardcheck train: %s\n\nUsage: shardcheck train %s\n\n", sc_train_command.summary,
                   sc_train_command.usage);
    sc_engine_help(&out);
    sc_text_printf(&out, "\nExample:\n  %s\n", sc_train_command.examples);
    sc_emit(&call->out, sc_text_string(&out));
}

static void put_series(sc_text *out, const char *key, const sc_engine_series *series) {
    sc_json_open(out, key, '[');
    SC_EACH (const double, value, series) sc_json_put_number(out, NULL, *value);
    sc_json_close(out, ']');
}

static void print_json(const sc_call *call, const sc_engine_result *result) {
    sc_text out = {.arena = call->arena};
    sc_json_open_document(&out);
    put_series(&out, "losses", &result->losses);
    put_series(&out, "grad_norms", &result->grad_norms);
    put_series(&out, "validation", &result->validation);
    put_series(&out, "step_seconds", &result->step_seconds);
    sc_text_add(&out, "}\n");
    sc_emit(&call->out, sc_text_string(&out));
}

static sc_status run(sc_call *call, sc_error *err) {
    if (call->rest.count && sc_equal(call->rest.items[0], "--help")) {
        show_help(call);
        return SC_OK;
    }
    sc_engine_config config;
    sc_engine_result result;
    SC_TRY(sc_engine_parse(call->arena, call->rest.items, call->rest.count, &config, err));
    const char *plan = getenv(SC_PLAN_VARIABLE);
    if (plan && *plan) config.plan = plan;
    SC_TRY(sc_engine_run(call->arena, &config, call->json ? &call->progress : &call->out, &result, err));
    if (call->json) print_json(call, &result);
    if (config.plan && fflush(stdout) == 0) sc_launch_await_end(call->arena, config.plan);
    return SC_OK;
}

const sc_command sc_train_command = {
    .name = "train",
    .usage = "[FLAGS...] [--json]",
    .summary = "train the built-in GPT, with Megatron-LM's flags and log format",
    .examples = "shardcheck train --tensor-model-parallel-size 2 --bf16 --train-iters 20",
    .run = run,
};
