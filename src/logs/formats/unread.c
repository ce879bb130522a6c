/* The first values of the columns that are no loss and no norm. Nothing judges them, but a report must not
 * pass over one that differs. */
#include "logs/formats/reader.h"

enum { MOST_UNREAD_COLUMNS = 256, LONGEST_NAME = 48 };

/* These differ between any two runs, or between any two layouts. */
static bool is_about_the_machine(sc_bytes name) {
    return sc_names_speed_or_size(name) ||
           sc_has_word(name, "timing timer elapsed eta wall duration runtime second s perf fps ips wps "
                             "ups sps flops bandwidth hours minutes epoch progress ");
}

void sc_keep_unread(sc_reader *reader, const sc_log_format *format, int group, int64_t step, sc_bytes name,
                    sc_value value) {
    if (!value.present || !name.size || name.size > LONGEST_NAME || (value.ends_line && reader->line_is_cut))
        return;
    uint64_t key = sc_hash_pair(sc_hash_bytes(name.data, name.size), (uintptr_t)format + (uint64_t)group);
    sc_unread *kept = sc_table_get(&reader->unread_by_key, key);
    if (!kept) {
        /* Counts and process numbers are whole. */
        if ((value.decimals <= 0 && isfinite(value.number)) || reader->unread.count == MOST_UNREAD_COLUMNS ||
            is_about_the_machine(name))
            return;
        kept = SC_NEW(reader->arena, sc_unread, 1);
        *kept = (sc_unread){format, group};
        kept->column.name =
            sc_printable(reader->arena, sc_strndup(reader->arena, name.data, name.size), false);
        sc_table_put(reader->arena, &reader->unread_by_key, key, kept);
        SC_PUSH(reader->arena, &reader->unread, kept);
    }
    sc_log_unread *column = &kept->column;
    size_t count = column->values.count;
    if (count < SC_UNREAD_RECORDS && (!count || step > column->values.items[count - 1].step))
        SC_PUSH(reader->arena, &column->values, (sc_log_number){step, value.number, value.decimals});
}
