#include "logs/formats/source.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

#include "base/text.h"

/* A piece stays in the processor's cache between the read and the parse. */
enum { PIECE = 128 << 10, HEAD = 64 << 10, WIDE_PIECE = 32 << 10 };

/* UTF-16 or UTF-32 that is not yet converted. */
struct sc_wide {
    size_t width, size;
    bool big_endian;
    unsigned char *bytes;
};

sc_status sc_source_read_file(sc_source *source, char *out, size_t room, size_t *got, sc_error *err) {
    ssize_t size = 0;
    do size = read(source->file, out, room);
    while (size < 0 && errno == EINTR);
    if (size < 0) return sc_fail_errno(err, "read the log", source->path);
    *got = (size_t)size;
    return SC_OK;
}

static sc_status read_bytes(sc_source *source, char *out, size_t room, size_t *got, sc_error *err) {
    return source->gzip ? sc_gzip_read(source, out, room, got, err)
                        : sc_source_read_file(source, out, room, got, err);
}

static sc_status read_wide(sc_source *source, char *out, size_t *got, sc_error *err) {
    struct sc_wide *wide = source->wide;
    while (wide->size < wide->width) {
        SC_TRY(read_bytes(source, (char *)wide->bytes + wide->size, WIDE_PIECE, got, err));
        if (*got == 0) return SC_OK;
        wide->size += *got;
    }
    size_t used = 0;
    char *end = out;
    for (; used + wide->width <= wide->size && used < WIDE_PIECE; used += wide->width) {
        uint32_t point = 0;
        for (size_t i = 0; i < wide->width; i++)
            point = point << 8 | wide->bytes[used + (wide->big_endian ? i : wide->width - 1 - i)];
        /* No name or number needs a character past U+FFFF, so those become `?`. */
        end = sc_utf8_put(end, point > 0xffff || (point >= 0xd800 && point < 0xe000) ? '?' : point);
    }
    wide->size -= used;
    memmove(wide->bytes, wide->bytes + used, wide->size);
    *got = (size_t)(end - out);
    return SC_OK;
}

static void make_room(sc_source *source) {
    if (source->buffer && source->size > PIECE &&
        source->data + source->size + PIECE <= source->buffer + source->capacity)
        return;
    if (!source->buffer || source->size + PIECE > source->capacity) {
        source->capacity = 2 * (source->size + PIECE);
        source->buffer = sc_alloc(source->arena, source->capacity, 1);
    }
    if (source->size) memmove(source->buffer, source->data, source->size);
    source->data = source->buffer;
}

sc_status sc_source_more(sc_source *source, sc_error *err) {
    if (source->ended) return SC_OK;
    make_room(source);
    size_t got = 0;
    char *end = source->data + source->size;
    SC_TRY(source->wide ? read_wide(source, end, &got, err) : read_bytes(source, end, PIECE, &got, err));
    source->size += got;
    source->ended = got == 0;
    return SC_OK;
}

sc_status sc_source_want(sc_source *source, size_t size, sc_error *err) {
    while (source->size < size && !source->ended) SC_TRY(sc_source_more(source, err));
    return SC_OK;
}

static bool starts_with(const sc_source *source, const char *mark, size_t size) {
    return source->size >= size && memcmp(source->data, mark, size) == 0;
}

/* ASCII in UTF-16 has a zero in every other byte. */
static bool has_zeros_at(const sc_source *source, size_t side) {
    if (source->size < 16) return false;
    for (size_t i = 0; i < 16; i++)
        if ((source->data[i] == 0) != (i % 2 == side)) return false;
    return true;
}

static void detect_encoding(sc_source *source) {
    struct sc_wide wide = {0};
    bool four = starts_with(source, "\xff\xfe\0\0", 4) || starts_with(source, "\0\0\xfe\xff", 4);
    bool marked = four || starts_with(source, "\xff\xfe", 2) || starts_with(source, "\xfe\xff", 2);
    if (!marked && !has_zeros_at(source, 0) && !has_zeros_at(source, 1)) return;
    wide.width = four ? 4 : 2;
    wide.big_endian = source->data[0] == 0 || source->data[0] == '\xfe';
    wide.size = source->size;
    wide.bytes = sc_alloc(source->arena, wide.size + WIDE_PIECE, 1);
    memcpy(wide.bytes, source->data, wide.size);
    source->wide = SC_COPY(source->arena, &wide, 1);
    source->size = 0;
    source->ended = false;
}

static void close_file(void *context) {
    const sc_source *source = context;
    if (source->file > STDIN_FILENO) close(source->file);
}

sc_status sc_source_open(sc_arena *arena, const char *path, sc_source **out, sc_error *err) {
    sc_source *source = *out = SC_NEW(arena, sc_source, 1);
    *source = (sc_source){.arena = arena, .path = path, .file = STDIN_FILENO};
    sc_arena_defer(arena, close_file, source);
    if (!sc_equal(path, "-")) source->file = open(path, O_RDONLY | O_CLOEXEC);
    if (source->file < 0) return sc_fail_errno(err, "open the log", path);
    SC_TRY(sc_source_want(source, HEAD, err));
    if (starts_with(source, "\x1f\x8b\x08", 3)) SC_TRY(sc_gzip_open(source, err));
    SC_TRY(sc_source_want(source, HEAD, err));
    detect_encoding(source);
    SC_TRY(sc_source_want(source, HEAD, err));
    if (starts_with(source, "\xef\xbb\xbf", 3)) sc_source_drop(source, 3);
    return SC_OK;
}
