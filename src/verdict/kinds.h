/* The kinds of finding. docs/findings.md explains each one. */
#ifndef SC_VERDICT_KINDS_H
#define SC_VERDICT_KINDS_H

/* The usual next step for a kind. An unknown one gets that of `unexplained`. */
const char *sc_kind_advice(const char *kind);

#endif
