/* Most of a launch is Python importing its libraries. So the next launches start beside the present one, and
 * wait after their imports (python/shardcheck/inject/turn.py). Each has its own guard. They train one at a
 * time, but for a test beside a light twin. Whatever goes wrong with one that was started ahead, an ordinary
 * launch takes its place. */
#ifndef SC_LAUNCH_AHEAD_H
#define SC_LAUNCH_AHEAD_H

#include "launch/launch.h"

/* Starts a launch that sc_launch() will probably be asked for, with this name, if that is safe. */
void sc_launch_ahead(sc_launcher *launcher, const char *name, const char *command, sc_plan plan);
/* Ends those that wait, and leaves no trace of them. */
void sc_ahead_drop(sc_launcher *launcher);

/* The rest is for the files beside this one. */

/* Lets the one of that name go on in place of `job`, if it was started for the same command and plan. */
bool sc_ahead_take(sc_launcher *launcher, const char *name, sc_job *job);
/* Whether a failure may be for want of a port or of memory that another launch had. */
bool sc_ahead_was_in_the_way(const sc_launcher *launcher, const sc_job *job, const char *output);
/* Whether a finished job was one small process that took no GPU and no port. */
bool sc_ahead_is_light(sc_arena *arena, const sc_job *job, const sc_trace *trace);
void sc_ahead_mind_memory(sc_launcher *launcher);
/* Lets those that were held import, once the running job is past its own imports. */
void sc_ahead_mind_cores(sc_launcher *launcher, sc_arena *arena, const sc_job *running);

#endif
