/* Most of a launch is Python importing its libraries. So the next launches start beside the present one, and
 * wait after their imports (python/shardcheck/inject/turn.py). Each has its own guard, and only one ever
 * trains. Whatever goes wrong with one that was started ahead, an ordinary launch takes its place. */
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
void sc_ahead_mind_memory(sc_launcher *launcher);

#endif
