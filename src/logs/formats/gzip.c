/* Unzips a stream with the system's zlib, which is loaded only when a file needs it. */
#include "logs/formats/source.h"

#include <dlfcn.h>
#include <string.h>

enum { PIECE = 64 << 10, GZIP_WINDOW = 15 + 16, ZLIB_OK = 0, ZLIB_END = 1, ZLIB_STARVED = -5 };
/* Logs shrink 10 to 40 times; a bomb, 1,000 times. */
enum { ALWAYS_ALLOWED = 32 << 20, MAX_RATIO = 200 };

/* zlib's z_stream, so that the build needs no header. */
typedef struct {
    const char *in;
    unsigned in_size;
    unsigned long total_in;
    char *out;
    unsigned out_size;
    unsigned long total_out;
    const char *message;
    void *state, *allocate, *release, *opaque;
    int data_type;
    unsigned long checksum, reserved;
} zlib_stream;

struct sc_gzip {
    void *library;
    int (*start)(zlib_stream *, int window, const char *version, int size);
    int (*inflate)(zlib_stream *, int flush);
    int (*reset)(zlib_stream *), (*end)(zlib_stream *);
    zlib_stream stream;
    uint64_t packed, unpacked;
    bool between_members;
    char piece[PIECE];
};

static void close_gzip(void *context) {
    struct sc_gzip *gzip = context;
    if (gzip->stream.state) gzip->end(&gzip->stream);
    dlclose(gzip->library);
}

static bool find(void *library, const char *name, void *function) {
    void *address = dlsym(library, name);
    memcpy(function, (const void *)&address, sizeof address);
    return address != NULL;
}

static bool load_zlib(sc_arena *arena, struct sc_gzip *gzip) {
    static const char *const names[] = {"libz.so.1", "libz.1.dylib", "libz.so"};
    for (size_t i = 0; i < SC_COUNT(names) && !gzip->library; i++) gzip->library = dlopen(names[i], RTLD_NOW);
    if (!gzip->library) return false;
    sc_arena_defer(arena, close_gzip, gzip);
    return find(gzip->library, "inflateInit2_", (void *)&gzip->start) &&
           find(gzip->library, "inflate", (void *)&gzip->inflate) &&
           find(gzip->library, "inflateReset", (void *)&gzip->reset) &&
           find(gzip->library, "inflateEnd", (void *)&gzip->end) &&
           gzip->start(&gzip->stream, GZIP_WINDOW, "1.2", (int)sizeof gzip->stream) == ZLIB_OK;
}

sc_status sc_gzip_open(sc_source *source, sc_error *err) {
    struct sc_gzip *gzip = source->gzip = SC_NEW(source->arena, struct sc_gzip, 1);
    if (!load_zlib(source->arena, gzip))
        return sc_fail_at(err, SC_ERR_IO, source->path, "pipe it in: `gzip -dc FILE | shardcheck logs -`",
                          "the file is gzip, and this machine has no zlib");
    gzip->stream.in = sc_strndup(source->arena, source->data, source->size);
    gzip->stream.in_size = (unsigned)source->size;
    source->size = 0;
    source->ended = false;
    return SC_OK;
}

sc_status sc_gzip_read(sc_source *source, char *out, size_t room, size_t *got, sc_error *err) {
    struct sc_gzip *gzip = source->gzip;
    zlib_stream *stream = &gzip->stream;
    sc_diag place = {
        .file = source->path,
        .hint = "test it with `gzip -t`; if it is sound, pipe it in: `gzip -dc FILE | shardcheck logs -`"};
    for (*got = 0; *got == 0;) {
        if (stream->in_size == 0) {
            size_t size = 0;
            SC_TRY(sc_source_read_file(source, gzip->piece, PIECE, &size, err));
            stream->in = gzip->piece;
            stream->in_size = (unsigned)size;
        }
        unsigned waiting = stream->in_size;
        if (gzip->between_members && (!waiting || *stream->in != 0x1f))
            return SC_OK; /* the end, or padding */
        stream->out = out;
        stream->out_size = (unsigned)SC_MIN(room, (size_t)1 << 20);
        int result = gzip->inflate(stream, 0);
        *got = (size_t)(stream->out - out);
        gzip->packed += waiting - stream->in_size;
        gzip->unpacked += *got;
        gzip->between_members = result == ZLIB_END;
        source->cut = result == ZLIB_STARVED;
        if (source->cut) return SC_OK;
        if (result == ZLIB_END)
            gzip->reset(stream);
        else if (result != ZLIB_OK)
            return sc_fail(err, SC_ERR_FORMAT, &place, "the gzip data is corrupt");
    }
    if (gzip->unpacked > ALWAYS_ALLOWED && gzip->unpacked / MAX_RATIO > gzip->packed)
        return sc_fail(err, SC_ERR_FORMAT, &place,
                       "the gzip data grows past the limit of 32 MB and %d times its own size", MAX_RATIO);
    return SC_OK;
}
