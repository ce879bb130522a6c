/* The bypassed step, in which each repeated block runs alone: see docs/design.md. */
#ifndef SC_JUDGE_BLOCKS_H
#define SC_JUDGE_BLOCKS_H

#include "judge/facts.h"

/* How many blocks have a wrong gradient in the bypassed step. */
int sc_wrong_blocks(const sc_facts *facts);
/* Whether the block that holds this whole has one. */
bool sc_block_is_wrong(const sc_facts *facts, int whole);
/* The whole whose gradient is furthest past its limits in that step. */
int sc_worst_in_blocks(const sc_facts *facts);

#endif
