/* Lets the commands link until the judge is in the tree. */
#include "judge/compare.h"

__attribute__((weak)) sc_status sc_judge_traces(const sc_runs *runs, sc_verdict **out,
                                                sc_follow_up *follow_up, sc_error *err) {
    (void)runs, (void)out, (void)follow_up;
    return sc_fail(err, SC_ERR_USAGE, NULL, "this build cannot judge traces");
}
