/* The bypassed step, in which each repeated block runs alone: see docs/design.md. */
#ifndef SC_JUDGE_BLOCKS_H
#define SC_JUDGE_BLOCKS_H

#include "judge/facts.h"

/* How many blocks have a wrong gradient in the bypassed step, or hand something wrong over. */
int sc_wrong_blocks(const sc_facts *facts);
/* Whether the block that holds this whole is one of them. */
bool sc_block_is_wrong(const sc_facts *facts, int whole);
/* The whole whose gradient is furthest past its limits in that step. */
int sc_worst_in_blocks(const sc_facts *facts);
/* The one furthest past its limit, of a block or with -1 of all; or NULL. */
const sc_hand_over *sc_wrong_hand_over(const sc_facts *facts, int block);

#endif
