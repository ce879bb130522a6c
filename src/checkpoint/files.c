/* Which files make up a checkpoint, and whether they are all there. */
#include <stdlib.h>

#include "base/hash.h"
#include "checkpoint/checkpoint.h"
#include "trace/safetensors_read.h"

#define FORMATS "safetensors, `.pt`, `.npy` or `.npz`"

static bool begins(sc_bytes file, const char *start) {
    return file.size >= strlen(start) && memcmp(file.data, start, strlen(start)) == 0;
}

static void add_safetensor(sc_arena *arena, sc_checkpoint *out, const sc_named_tensor *named) {
    sc_shape shape = named->tensor.shape;
    const char *type = named->type;
    if (sc_equal(type, "C64") && shape.axes < SC_MAX_AXES) {
        type = "F32";
        shape.size[shape.axes++] = 2;
    }
    size_t count = (size_t)sc_shape_count(&shape), size = count ? named->bytes / count : 1;
    sc_stored tensor = sc_stored_new(arena, named->name, type, size, shape);
    if (!size || tensor.size * count != named->bytes) /* several values share a byte */
        tensor =
            (sc_stored){named->name, named->type, named->type, false, SC_U8, 1, {1, {(int64_t)named->bytes}}};
    if (named->bytes) SC_PUSH(arena, &tensor.chunks, sc_whole_chunk(named->tensor.data, &tensor.shape));
    SC_PUSH(arena, &out->tensors, tensor);
}

static sc_status add_file(sc_arena *arena, const char *path, sc_checkpoint *out, sc_error *err) {
    sc_bytes file;
    SC_TRY(sc_file_map(arena, path, &file, err));
    bool has_header = file.size > 8 && file.data[8] == '{' && !file.data[7];
    if (!has_header && (begins(file, "PK\3\4") || begins(file, "\x80") || begins(file, "\x93NUMPY"))) {
        SC_PUSH(arena, &out->pickled, path);
        return SC_OK;
    }
    if (begins(file, "version https://git-lfs"))
        return sc_fail_at(err, SC_ERR_FORMAT, path, "fetch the file itself with `git lfs pull`",
                          "this is a Git LFS pointer, and holds no tensors");
    if (file.size <= 8)
        return sc_fail_at(err, SC_ERR_FORMAT, path, SC_CHECKPOINT_DAMAGED,
                          "the file is cut, or is not a safetensors file: it has %zu bytes", file.size);
    if (file.data[8] != '{')
        return sc_fail_at(err, SC_ERR_FORMAT, path, "save the tensors as " FORMATS,
                          "this is not a safetensors file, nor one of PyTorch or NumPy");
    sc_named_tensors tensors;
    SC_TRY(sc_safetensors_parse(arena, file, path, &tensors, err));
    SC_EACH (const sc_named_tensor, named, &tensors) add_safetensor(arena, out, named);
    return SC_OK;
}

static sc_status add_shard(sc_arena *arena, const char *folder, const char *name, sc_strings *read,
                           sc_checkpoint *out, sc_error *err) {
    const char *path = sc_path_join(arena, folder, name);
    if (sc_strings_hold(read, name)) return SC_OK;
    SC_PUSH(arena, read, name);
    if (sc_path_exists(path)) return add_file(arena, path, out, err);
    return sc_fail_at(err, SC_ERR_FORMAT, path, SC_CHECKPOINT_DAMAGED, "the shard `%s` is missing", name);
}

static sc_status add_index(sc_arena *arena, const char *path, sc_strings *read, sc_checkpoint *out,
                           sc_error *err) {
    sc_bytes file;
    sc_json *index = NULL;
    sc_error cause = {0};
    SC_TRY(sc_file_map(arena, path, &file, err));
    size_t mark = begins(file, "\xef\xbb\xbf") ? 3 : 0;
    if (sc_json_parse(arena, file.data + mark, file.size - mark, &index, NULL, &cause) != SC_OK)
        return sc_fail_at(err, SC_ERR_FORMAT, path, SC_CHECKPOINT_DAMAGED, "the index is cut or damaged: %s",
                          cause.message);
    const sc_json *map = sc_json_get(index, "weight_map");
    if (!map || map->type != SC_JSON_OBJECT)
        return sc_fail_at(err, SC_ERR_FORMAT, path, SC_CHECKPOINT_DAMAGED, "the index has no `weight_map`");
    SC_JSON_EACH (entry, map) {
        const char *shard = sc_json_string(entry, "");
        if (!*shard || *shard == '/' || strstr(sc_format(arena, "/%s/", shard), "/../"))
            return sc_fail_at(err, SC_ERR_FORMAT, path, SC_CHECKPOINT_DAMAGED,
                              "the index gives `%s` no file within its folder", entry->key);
        SC_TRY(add_shard(arena, sc_path_parent(arena, path), shard, read, out, err));
        SC_PUSH(arena, &out->promised, entry->key);
    }
    return SC_OK;
}

/* With no index, `model-00002-of-00003` still says which others there are. */
static sc_status add_with_siblings(sc_arena *arena, const char *folder, const char *name, sc_strings *read,
                                   sc_checkpoint *out, sc_error *err) {
    enum { DIGITS = 5 };
    const char *of = strstr(name, "-of-");
    long count = of && of - name >= DIGITS && strspn(of - DIGITS, "0123456789") == DIGITS &&
                         strspn(of + 4, "0123456789") == DIGITS
                     ? strtol(of + 4, NULL, 10)
                     : 0;
    if (sc_strings_hold(read, name)) return SC_OK;
    int stem = count ? (int)(of - name - DIGITS) : 0;
    bool from_zero = count && sc_path_exists(sc_format(arena, "%s/%.*s00000%s", folder, stem, name, of));
    for (long number = !from_zero; number < count + !from_zero; number++)
        SC_TRY(add_shard(arena, folder, sc_format(arena, "%.*s%05ld%s", stem, name, number, of), read, out,
                         err));
    return add_shard(arena, folder, name, read, out, err);
}

static bool holds_tensors(const char *name) {
    static const char *const endings[] = {".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".npy", ".npz"};
    for (size_t i = 0; i < SC_COUNT(endings); i++)
        if (sc_ends_with(name, endings[i])) return name[0] != '.' && !sc_equal(name, "training_args.bin");
    return false;
}

/* A folder is read by the first of these that it has. 0 for any other file. */
enum { DISTRIBUTED = 1, SAFE_INDEX, SAFE_FILES, INDEX, MODEL_FILES, OTHER_FILES };

static int role_of(const char *name) {
    if (sc_ends_with(name, ".distcp") || sc_equal(name, ".metadata")) return DISTRIBUTED;
    if (name[0] == '.') return 0;
    if (sc_ends_with(name, ".index.json")) return strstr(name, ".safetensors") ? SAFE_INDEX : INDEX;
    if (!holds_tensors(name)) return 0;
    return sc_ends_with(name, ".safetensors") ? SAFE_FILES
           : strstr(name, "model")            ? MODEL_FILES
                                              : OTHER_FILES;
}

static int first_role(const sc_strings *names) {
    int first = 0;
    SC_EACH (const char *, name, names)
        if (role_of(*name) && (!first || role_of(*name) < first)) first = role_of(*name);
    return first;
}

bool sc_looks_like_checkpoint(sc_arena *arena, const char *folder) {
    sc_strings names = {0};
    return sc_folder_list(arena, folder, &names, NULL) == SC_OK && first_role(&names);
}

static sc_status add_folder(sc_arena *arena, const char *folder, sc_checkpoint *out, sc_error *err) {
    sc_strings names, read = {0};
    SC_TRY(sc_folder_list(arena, folder, &names, err));
    int role = first_role(&names);
    if (!role)
        return sc_fail_at(
            err, SC_ERR_FORMAT, folder, "name the folder that holds the files of tensors, or one file",
            "there is no trace here, and no checkpoint: no `.metadata`, and no " FORMATS " file");
    if (role == DISTRIBUTED) SC_PUSH(arena, &out->pickled, folder);
    SC_EACH (const char *, name, &names) {
        if (role_of(*name) != role || role == DISTRIBUTED) continue;
        size_t before = out->tensors.count + out->pickled.count;
        if (role == SAFE_INDEX || role == INDEX)
            SC_TRY(add_index(arena, sc_path_join(arena, folder, *name), &read, out, err));
        else if (role == OTHER_FILES && before)
            return sc_fail_at(err, SC_ERR_USAGE, folder, "compare them file by file",
                              "the folder holds `%s`, `%s` and no index, so it is not one checkpoint",
                              read.items[0], *name);
        else
            SC_TRY(add_with_siblings(arena, folder, *name, &read, out, err));
    }
    SC_EACH (const char *, name, &names)
        if (holds_tensors(*name) && !sc_strings_hold(&read, *name)) SC_PUSH(arena, &out->left_out, *name);
    return SC_OK;
}

sc_status sc_checkpoint_open(sc_arena *arena, const char *path, sc_checkpoint *out, sc_error *err) {
    *out = (sc_checkpoint){path};
    if (sc_is_folder(path)) return add_folder(arena, path, out, err);
    if (sc_ends_with(path, ".metadata") || sc_ends_with(path, ".distcp"))
        return sc_fail_at(err, SC_ERR_USAGE, path, "name its folder",
                          "this is one part of a distributed checkpoint");
    return sc_ends_with(path, ".index.json") ? add_index(arena, path, &(sc_strings){0}, out, err)
                                             : add_file(arena, path, out, err);
}

sc_status sc_checkpoint_finish(sc_arena *arena, sc_checkpoint *checkpoint, sc_error *err) {
    static const char *const scale_endings[] = {"_scale_inv", "_scale"};
    SC_SCRATCH(scratch);
    sc_table named = {0}, used_up = {0};
    SC_EACH (sc_stored, tensor, &checkpoint->tensors) {
        if (sc_table_get(&named, sc_hash_string(tensor->name)))
            return sc_fail_at(err, SC_ERR_FORMAT, checkpoint->path,
                              "remove the leftovers of an earlier save, or compare file by file",
                              "the checkpoint holds `%s` twice", tensor->name);
        sc_table_put(scratch, &named, sc_hash_string(tensor->name), tensor);
    }
    SC_EACH (const char *, name, &checkpoint->promised)
        if (!sc_table_get(&named, sc_hash_string(*name)))
            return sc_fail_at(err, SC_ERR_FORMAT, checkpoint->path, SC_CHECKPOINT_DAMAGED,
                              "the index lists `%s`, and no shard holds it", *name);
    SC_EACH (sc_stored, tensor, &checkpoint->tensors)
        for (size_t i = 0; tensor->fp8 && !tensor->scales.values && i < SC_COUNT(scale_endings); i++) {
            uint64_t key = sc_hash_string(sc_format(scratch, "%s%s", tensor->name, scale_endings[i]));
            const sc_stored *scales = sc_table_get(&named, key);
            if (scales && sc_stored_scale(arena, tensor, scales)) sc_table_add(scratch, &used_up, key);
        }
    size_t kept = 0;
    SC_EACH (const sc_stored, tensor, &checkpoint->tensors)
        if (!sc_table_get(&used_up, sc_hash_string(tensor->name)))
            checkpoint->tensors.items[kept++] = *tensor;
    checkpoint->tensors.count = kept;
    return SC_OK;
}
