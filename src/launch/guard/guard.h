/* Keeps a steered launch from changing the user's files. docs/guard.md says what each level covers. */
#ifndef SC_LAUNCH_GUARD_GUARD_H
#define SC_LAUNCH_GUARD_GUARD_H

#include "base/system.h"
#include "base/text.h"
#include "launch/guard/scratch.h"
#include "launch/guard/view.h"

typedef enum { SC_GUARD_OVERLAY, SC_GUARD_LANDLOCK, SC_GUARD_REDIRECT } sc_guard_level;

/* What the guard needs of the output folder. */
typedef struct {
    sc_arena *arena;            /* the guard's folders last as long as this */
    const char *shown, *folder; /* as the user named it, and absolute */
    const char *scratch, *own;  /* for all writers, and for this one */
    const char *probe;          /* a file there that exists, and that no launch may write */
} sc_guard_home;

typedef struct {
    bool off;           /* `--no-guard` */
    sc_strings allowed; /* `--allow-write` */

    sc_guard_home home; /* this and the rest are filled in when the guard opens */
    const sc_sink *progress;
    sc_guard_level level;
    const char *local, *temporary; /* our folders on this machine: for layers, and for the program's TMPDIR */
    sc_strings caches;
    sc_strings held_back; /* what the launches tried to write */
} sc_file_guard;

/* The guard of one launch. */
typedef struct {
    sc_guard_level level;
    sc_scratch scratch;
    sc_view view;
    sc_strings writable; /* without a view */
    const char *signs, *temporary;
} sc_guarded_launch;

/* Chooses the level, and makes its folders. */
sc_status sc_file_guard_open(sc_file_guard *guard, const sc_guard_home *home, const sc_sink *progress,
                             sc_error *err);
/* Goes on at the next level, and warns if the kernel has no part in it. */
void sc_file_guard_weaken(sc_file_guard *guard);
sc_scratch sc_file_guard_scratch(const sc_file_guard *guard, const char *name);
void sc_file_guard_discard(const sc_file_guard *guard, const char *name);

/* `ours` are the folders that the recording itself writes to. A launch that runs `beside` another gets a
 * TMPDIR of its own. */
sc_status sc_file_guard_prepare(const sc_file_guard *guard, sc_scratch scratch, const char *signs,
                                const sc_strings *ours, bool beside, sc_guarded_launch *out, sc_error *err);
/* Puts the calling process, which is about to become the command, under an sc_guarded_launch. */
bool sc_file_guard_enter(const void *launch);
/* After the launch: notes what it tried to write, and keeps its new caches. */
void sc_file_guard_collect(sc_file_guard *guard, const sc_guarded_launch *launch);

/* Whether the output of a command that failed shows one of the things that an overlay cannot do. */
bool sc_overlay_was_in_the_way(const sc_file_guard *guard, const sc_guarded_launch *launch,
                               const char *output);
/* Fails with the cause, if it was the guard that made the command fail. */
sc_status sc_file_guard_explain(const sc_file_guard *guard, const sc_guarded_launch *launch, const char *role,
                                const char *output, sc_error *err);
/* A short sentence on what the launches tried to write, or NULL if there was nothing. */
const char *sc_file_guard_summary(const sc_file_guard *guard);

#endif
