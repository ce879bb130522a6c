/* The output folder. Only files that shardcheck made are ever removed from it.
 *
 *     NAME/, NAME.log           a launch of `check`; `record` puts its trace in the folder itself
 *     shardcheck-verdict.json   its report, from the moment that the answer is known
 *     restartN/                 what a watched job recorded after torchrun restarted it
 *     .shardcheck/              marks the folder as ours
 *         launches/NAME         the launches that it holds
 *         runtime-HASH/         the Python code and the library that programs load
 *         scratch/              where steered programs write
 *         incoming/             where a steered `record` puts its trace until it ends
 *         sites/ID/             a launch's entry in PYTHONPATH
 *         writer-ID/            one process's plans and pins; gone when it ends */
#ifndef SC_LAUNCH_WORKSPACE_H
#define SC_LAUNCH_WORKSPACE_H

#include "base/system.h"

#define SC_VERDICT_FILE "shardcheck-verdict.json"

typedef struct {
    sc_arena *arena;
    const char *shown;  /* the folder as the user named it */
    const char *folder; /* this and the rest are absolute */
    const char *hidden, *scratch, *incoming, *sites, *own;
    int lock;
    bool alone; /* no other process was using it */
} sc_workspace;

/* Claims the folder until the arena is freed. With `shared`, other writers of the same job may do so too. */
sc_status sc_workspace_open(sc_arena *arena, const char *folder, bool shared, sc_workspace **out,
                            sc_error *err);
/* Lets go of the folder for a tenth of a second, and sees again whether we are alone in it. */
void sc_workspace_step_out(sc_workspace *workspace);
/* Removes earlier traces and logs, except the traces in `kept`. */
sc_status sc_workspace_clear(const sc_workspace *workspace, const sc_strings *kept, sc_error *err);
/* Lets in the other writers, who wait while the first clears the folder. */
void sc_workspace_admit(const sc_workspace *workspace);
/* Makes an empty folder for a launch's trace. */
sc_status sc_workspace_add_launch(const sc_workspace *workspace, const char *name, const char **folder,
                                  sc_error *err);
void sc_workspace_remove_launch(const sc_workspace *workspace, const char *name); /* one that was added */
/* The rank whose record a file of this name belongs to, or -1 if it is none of ours. */
int sc_rank_of_file(const char *name);

#endif
