/* What differs around the two programs: packages, the device, and variables. It is told, and proves nothing.
 */
#include "diagnose/diagnose.h"

static void add(sc_text *text, const char *name, const char *theirs, const char *ours) {
    if (!sc_equal(theirs, ours))
        sc_text_printf(text, "%s%s: %s -> %s", text->size ? "; " : "", name, theirs, ours);
}

/* `absent` stands for what only one run has; with NULL that is left out. */
static void add_group(sc_text *text, const sc_facts *facts, const char *group, const char *absent) {
    const sc_json *theirs = sc_json_get(facts->ref->environment, group),
                  *ours = sc_json_get(facts->test->environment, group);
    if (!theirs || !ours || theirs->type != SC_JSON_OBJECT || ours->type != SC_JSON_OBJECT) return;
    SC_JSON_EACH (item, theirs) {
        const char *own = sc_json_string(sc_json_get(ours, item->key), absent);
        if (own) add(text, item->key, sc_json_string(item, ""), own);
    }
    SC_JSON_EACH (item, ours)
        if (absent && !sc_json_get(theirs, item->key)) add(text, item->key, absent, sc_json_string(item, ""));
}

void sc_describe_environment(sc_verdict *verdict, const sc_facts *facts) {
    sc_text text = {.arena = facts->arena};
    if (*facts->ref->device && *facts->test->device)
        add(&text, "device", facts->ref->device, facts->test->device);
    add_group(&text, facts, "packages", NULL);
    add_group(&text, facts, "device", NULL);
    add_group(&text, facts, "variables", "unset");
    if (text.size) sc_verdict_fact(verdict, "changed", "%s", text.data);
}
