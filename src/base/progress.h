/* Says how far a long piece of work has got. Work that ends within seconds says nothing. */
#ifndef SC_BASE_PROGRESS_H
#define SC_BASE_PROGRESS_H

#include "base/error.h"

/* Where this thread's reports go from now on; `{0}` drops them. */
void sc_progress_to(sc_sink sink);
/* A piece of work begins, so its first seconds are quiet. */
void sc_progress_begin(void);
/* Cheap enough for a loop over ranks or tensors. `what` is such as "reading ranks". */
void sc_progress(const char *what, size_t done, size_t total);

#endif
