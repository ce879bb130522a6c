/* A kind's usual next step, in the words of the framework that the user has. */
#ifndef SC_VERDICT_ADVICE_H
#define SC_VERDICT_ADVICE_H

#include "verdict/finding.h"

#define SC_MEGATRON_LM "megatron."
#define SC_FACTOR_IN_LOSS "find where the loss gets this factor, before backward"
#define SC_ONE_THRESHOLD "clip at the same threshold in both runs"

/* `package` is one through which the program trains, such as "transformers.trainer". False if it is of no
 * known framework. */
bool sc_advise_for(sc_findings *findings, const char *package);

#endif
