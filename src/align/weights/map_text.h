/* The text of a user's map: `TEST_NAME = EXPRESSION` on each line. docs/alignment.md has the language. */
#ifndef SC_ALIGN_WEIGHTS_MAP_TEXT_H
#define SC_ALIGN_WEIGHTS_MAP_TEXT_H

#include "align/weights/views.h"

typedef struct {
    int line;
    const char *name;       /* the test's; each wildcard is in braces */
    const char *expression; /* where that begins in the text */
    sc_strings sources;     /* the reference's names in it */
    bool plain;             /* it is one name, and nothing is done to it */
} sc_map_line;
typedef SC_VEC(sc_map_line) sc_map_lines;

/* Gives the file as plain UTF-8 with no quotes or comments, which is what a trace keeps. Lines keep their
 * numbers. */
sc_status sc_map_text_read(sc_arena *arena, const char *path, const char **out, sc_error *err);
/* An error has its line, and the caller adds the file. */
sc_status sc_map_text_parse(sc_arena *arena, const char *text, sc_map_lines *out, sc_error *err);

/* What a line's wildcards stand for in one name. A line that names a module covers all weights below it. */
typedef struct {
    sc_strings wildcards, values;
    const char *rest; /* of the name, from its dot on */
} sc_name_match;

bool sc_name_matches(sc_arena *arena, const char *pattern, const char *name, sc_name_match *out);

typedef struct {
    const sc_table *wholes; /* by the hash of each name, to sc_whole */
    sc_name_match match;
    int64_t shard; /* the number of the rank, among those that split the weight */

    const sc_whole *source; /* filled in: the last that it names */
    const char *missing;    /* filled in: a name that the reference lacks */
    const char *problem;    /* filled in: why there is no result */
} sc_evaluation;

const sc_weight_view *sc_map_evaluate(sc_arena *arena, const char *text, sc_evaluation *evaluation);

const char *sc_shape_text(sc_arena *arena, const sc_shape *shape); /* "[64, 32]" */

#endif
