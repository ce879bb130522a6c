/* The file `guard`, beside a steered launch's plan, tells each of its processes where it may write. Its
 * fields each end in a null byte. python/shardcheck/guard/rules.py reads it too. */
#ifndef SC_LAUNCH_GUARD_RULES_H
#define SC_LAUNCH_GUARD_RULES_H

enum {
    SC_RULE_LANDLOCK, /* "landlock" if a process should try to confine itself, or "" */
    SC_RULE_SCRATCH,  /* these two as in scratch.h */
    SC_RULE_LAYERS,
    SC_RULE_PROBE,     /* a file that is writable until Landlock is in force */
    SC_RULE_TEMPORARY, /* the launch's own TMPDIR; this and all later fields are writable folders */
    SC_MOST_RULES = 256
};

/* Beside that file: one that is there in the private view only, and the lists of what was held back. */
#define SC_SIGN_IN_VIEW "view/inside"
#define SC_SIGN_REFUSED "refused"
#define SC_SIGN_UPLOADS "uploads"
/* A refusal's line is a verb, such as this or "remove", and then an absolute path. */
#define SC_REFUSED_WRITE "write to"

#endif
