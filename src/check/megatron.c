#include "check/megatron.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum { OLD_MINOR = 14, NEW_MINOR = 19, OLDEST_MINOR = 9, NEWEST_MINOR = 20, LONGEST_CAUSE = 300 };

static const char TESTED_VERSIONS[] =
    "check out commit d338252b or the tag core_v0.19.0 of NVIDIA/Megatron-LM";

static const char *find(sc_bytes text, const char *wanted) {
    return memmem(text.data, text.size, wanted, strlen(wanted));
}

static long constant(const char *source, const char *assignment) {
    const char *at = strstr(source, assignment);
    return at ? strtol(at + strlen(assignment), NULL, 10) : -1;
}

static bool file_holds(sc_arena *arena, const char *folder, const char *name, const char *wanted) {
    sc_bytes text;
    return sc_file_map(arena, sc_path_join(arena, folder, name), &text, NULL) == SC_OK && find(text, wanted);
}

sc_status sc_megatron_open(sc_arena *arena, const char *folder, sc_megatron *out, sc_error *err) {
    *out = (sc_megatron){.folder = sc_path_absolute(arena, folder)};
    out->pretrain_gpt = sc_path_join(arena, out->folder, "pretrain_gpt.py");
    const char *info = sc_path_join(arena, folder, "megatron/core/package_info.py");
    if (!sc_path_exists(out->pretrain_gpt) || !sc_path_exists(info))
        return sc_fail_at(err, SC_ERR_USAGE, folder, TESTED_VERSIONS,
                          "this is no Megatron-LM checkout: it has no `%s`",
                          sc_path_exists(info) ? "pretrain_gpt.py" : "megatron/core/package_info.py");
    sc_bytes text;
    SC_TRY(sc_file_map(arena, info, &text, err));
    const char *source = sc_strndup(arena, text.data, text.size);
    long major = constant(source, "\nMAJOR = "), minor = constant(source, "\nMINOR = ");
    const sc_diag unknown = {.file = info, .hint = TESTED_VERSIONS};
    if (major < 0 || minor < 0)
        return sc_fail(err, SC_ERR_USAGE, &unknown, "this Megatron-LM states no version");
    out->version = sc_format(arena, "%ld.%ld", major, minor);
    if (major > 0 || minor < OLDEST_MINOR || minor > NEWEST_MINOR)
        return sc_fail(err, SC_ERR_USAGE, &unknown,
                       "shardcheck does not know the flags of Megatron-LM version %s", out->version);
    out->tested = minor == OLD_MINOR || minor == NEW_MINOR;
    /* The newer model builder leaves a model that was initialised on the CPU there. */
    out->cpu_initialization_works = !file_holds(arena, folder, "megatron/training/models/dist_utils.py",
                                                "and not use_cpu_initialization");
    out->null_tokenizer_adds =
        !file_holds(arena, folder, "megatron/core/tokenizers/text/libraries/null_tokenizer.py",
                    "self._vocab_size = int(vocab_size)");
    return SC_OK;
}

/* Runs in each rank. NCCL refuses two ranks on one GPU, unless it takes them for two machines. */
static const char SHARE_GPUS[] =
    "gpus=$(nvidia-smi -L 2>/dev/null | grep -c ^GPU); "
    "[ -z \"$CUDA_VISIBLE_DEVICES\" ] || gpus=$(echo \"$CUDA_VISIBLE_DEVICES\" | tr , \"\\n\" | grep -c .); "
    "[ $gpus -gt 0 ] || gpus=1; "
    "[ $gpus -ge $LOCAL_WORLD_SIZE ] || export NCCL_HOSTID=rank$RANK NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1 "
    "LOCAL_RANK=$((LOCAL_RANK % gpus)); "
    "exec \"$@\"";

const char *sc_megatron_launcher(sc_arena *arena, int64_t ranks, const sc_strings *flags) {
    /* Tensor parallelism asserts one connection, and either FSDP asserts more. */
    bool fsdp = sc_flag_text(flags, "--use-megatron-fsdp") || sc_flag_text(flags, "--use-custom-fsdp") ||
                sc_flag_text(flags, "--use-torch-fsdp2");
    return sc_format(
        arena,
        "%s\"${PYTHON:-python3}\" -m torch.distributed.run "
        "--nproc-per-node %" PRId64 " --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 "
        "--no-python sh -c '%s' sh \"${PYTHON:-python3}\" -u",
        fsdp ? "" : "CUDA_DEVICE_MAX_CONNECTIONS=\"${CUDA_DEVICE_MAX_CONNECTIONS:-1}\" ", ranks, SHARE_GPUS);
}

const char *sc_flag_text(const sc_strings *flags, const char *name) {
    size_t length = strlen(name);
    for (size_t i = flags->count; i-- > 0;) {
        const char *word = flags->items[i];
        if (!sc_starts_with(word, name)) continue;
        if (word[length] == '=') return word + length + 1;
        if (!word[length]) return i + 1 < flags->count ? flags->items[i + 1] : "";
    }
    return NULL;
}

double sc_flag_number(const sc_strings *flags, const char *name, double fallback) {
    const char *text = sc_flag_text(flags, name);
    double value = 0;
    return text && sc_parse_double(text, &value) ? value : fallback;
}

static const struct {
    const char *sign, *remedy;
} failures[] = {
    {"unrecognized arguments:", "this Megatron-LM has no such flag; `pretrain_gpt.py --help` lists them"},
    {"error: argument ", "correct that flag; `pretrain_gpt.py --help` lists its values"},
    {"out of memory", "free the GPU, run fewer jobs or ranks on it, or make the model or batch smaller"},
    {"Megatron requires CUDA", "run it on a machine with an NVIDIA GPU, and a PyTorch built for CUDA"},
    {"Found no NVIDIA driver", "run it on a machine with an NVIDIA GPU"},
    {"Failed to compile the C++ dataset helper",
     "Megatron-LM builds that in its checkout, with make, g++, python3-config and pybind11"},
    {"sequence parallel not supported by torch LayerNorm",
     "install Transformer Engine or Apex, or leave out sequence parallelism"},
    {"No module named 'megatron",
     "name the program inside a whole Megatron-LM checkout, or put one on PYTHONPATH"},
    {"ModuleNotFoundError: ", "install that module, or set PYTHON to an interpreter that runs Megatron-LM"},
    {"SyntaxError: ", "set PYTHON to an interpreter that is new enough for this Megatron-LM"},
    {"command not found", "set PYTHON to an interpreter that runs Megatron-LM"},
    {"ZeroDivisionError: float division", "Megatron-LM divides by `--num-layers`, so that must be 1 or more"},
    {"AssertionError: ", "Megatron-LM refuses these flags together; change the one that it names"},
};

bool sc_megatron_diagnose(sc_arena *arena, sc_bytes output, const char **cause, const char **remedy) {
    for (size_t i = 0; i < SC_COUNT(failures); i++) {
        const char *start = find(output, failures[i].sign), *end = start;
        if (!start) continue;
        while (start > output.data && start[-1] != '\n' && end - start < LONGEST_CAUSE / 3) start--;
        while (end < output.data + output.size && *end != '\n' && end - start < LONGEST_CAUSE) end++;
        *cause = sc_printable(arena, sc_strndup(arena, start, (size_t)(end - start)), false);
        *remedy = failures[i].remedy;
        return true;
    }
    return false;
}
