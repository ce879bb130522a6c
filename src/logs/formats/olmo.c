/* OLMo and OLMo-core. A record is a header and the indented lines under it:
 *   [step=10/500,epoch=0]
 *       train/CrossEntropyLoss=9.123 */
#include <string.h>

#include "logs/formats/reader.h"

static const sc_log_format olmo = {"olmo", .trust = 4, .first_step = 1};

bool sc_olmo_line(sc_reader *reader, const sc_line *line) {
    const char *header = strstr(line->text, "[step=");
    if (header && strchr(header, '/') && !strstr(header, "loss")) {
        reader->state.olmo_step = sc_value_after(header, "[step=");
        return true;
    }
    const char *equals = sc_value_is_step(reader->state.olmo_step) ? strchr(line->text, '=') : NULL,
               *name = equals;
    if (!equals || strchr(equals + 1, '=')) return false;
    while (name > line->text && name[-1] != '\t' && name[-1] != ':' &&
           !(name - line->text >= 2 && name[-1] == ' ' && name[-2] == ' '))
        name--;
    sc_field field = {0};
    if (!memchr(name, '/', (size_t)(equals - name)) || !sc_split_fields(name, strlen(name), &field, 1))
        return false;
    if (memchr(name, '(', (size_t)(equals - name)))
        field.value = sc_value_after(equals, "="); /* `optim/LR (group 0)` */
    field.name = (sc_bytes){name, (size_t)(equals - name)};
    sc_meaning meaning = sc_meaning_of(reader, field.name);
    if (strstr(name, "zloss") && !meaning.asked) meaning.fit = 1;
    sc_add_value(reader, &olmo, (int64_t)reader->state.olmo_step.number,
                 sc_strndup(&reader->scratch, name, field.name.size), meaning, field.value);
    return true;
}
