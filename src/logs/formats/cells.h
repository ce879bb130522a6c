/* The cells of a table's row. */
#ifndef SC_LOGS_FORMATS_CELLS_H
#define SC_LOGS_FORMATS_CELLS_H

#include "logs/formats/value.h"

enum { SC_MOST_COLUMNS = 4096 };

/* Besides a space, aligned text has two separators that are no character. */
enum {
    SC_WIDE_GAPS = 1, /* two spaces or more */
    SC_HEADINGS = 2   /* a space, except between the words of a heading such as `training loss` */
};
#define SC_SEPARATORS "\t;,|\x01 \x02"

typedef struct {
    sc_bytes cells[SC_MOST_COLUMNS];
    size_t count;
} sc_row;

bool sc_is_aligned(char separator);
/* A long line with no sign of a table in it, which is not worth trying as a header. */
bool sc_is_prose(const char *text);
bool sc_can_split(const char *text, char separator);
void sc_split_row(const char *at, char separator, sc_row *out);
/* Whether each run's name follows its `loss`, as in `Loss DDP Loss FSDP` split at each space. */
bool sc_runs_follow_losses(const sc_row *row);
/* Splits a row under a header of `width` cells. Fails where aligned text has another width. */
bool sc_split_to_width(const char *text, char separator, size_t width, sc_row *row);
void sc_drop_cells(sc_row *row, size_t first, size_t count);
/* In aligned text, nothing shows the empty heading over the names of the rows. */
void sc_add_corner(sc_row *row);
/* A launcher's prefix lands in the first cell, or makes cells of its own. */
sc_bytes sc_without_prefix(sc_bytes cell);
void sc_drop_prefixes(sc_row *row, size_t width);

sc_value sc_cell_value(sc_bytes cell, bool is_step);
bool sc_cell_is_blank(sc_bytes cell);
bool sc_cell_is_text(sc_bytes cell);

#endif
