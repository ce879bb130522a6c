/* A private view of the file system, in which every folder is the lower layer of an overlay. A program in it
 * sees its own writes, and the real files stay as they were.
 *
 *     LAYERS/HASH/at      a link to the folder that this layer covers
 *     LAYERS/HASH/upper   what the program changed there */
#ifndef SC_LAUNCH_GUARD_VIEW_H
#define SC_LAUNCH_GUARD_VIEW_H

#include "base/file.h"

typedef struct {
    const char *layers; /* kept from launch to launch, if the caller wishes */
    const char *work;   /* an empty folder on the same file system */
    const char *marker; /* a path in an empty folder, which exists inside the view and nowhere else */
    sc_strings real;    /* folders that are shown as they are */
} sc_view;

/* Moves this process, which must have one thread, into the view. After a failure it should only exit. */
bool sc_view_enter(const sc_view *view);
/* Whether the folder's file system can hold layers. NFS, Lustre and a container's own overlay cannot. */
bool sc_view_can_keep_layers(const char *folder);

#endif
