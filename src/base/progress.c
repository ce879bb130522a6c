#include "base/progress.h"

#include "base/text.h"
#include "base/threads.h"

enum { EVERY_SECONDS = 5 };

static _Thread_local sc_sink listener;
static _Thread_local double due;

void sc_progress_to(sc_sink sink) {
    listener = sink;
    sc_progress_begin();
}

void sc_progress_begin(void) { due = sc_seconds() + EVERY_SECONDS; }

void sc_progress(const char *what, size_t done, size_t total) {
    if (!listener.write || sc_seconds() < due) return;
    sc_emitf(&listener, "      %s: %zu of %zu\n", what, done, total);
    sc_progress_begin();
}
