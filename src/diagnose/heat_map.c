/* Where in the first wrong tensor the error lies. */
#include "align/weights/place.h"
#include "diagnose/diagnose.h"

enum { MOST_CELLS = 64, MOST_SAMPLES = 1 << 22 };

typedef struct {
    sc_arena *arena;
    sc_heat_map *map;
    double *counts, size2, seen;
} drawing;

static drawing begin(sc_arena *arena, const char *tensor, int64_t rows, int64_t columns) {
    sc_heat_map *map = SC_NEW(arena, sc_heat_map, 1);
    *map = (sc_heat_map){sc_strdup(arena, tensor), (int)SC_MIN(rows, MOST_CELLS),
                         (int)SC_MIN(columns, MOST_CELLS), rows, columns};
    map->cells = SC_NEW(arena, double, map->rows * map->columns);
    return (drawing){arena, map, SC_NEW(arena, double, map->rows * map->columns)};
}

static void add(drawing *d, int64_t row, int64_t column, double ref, double test) {
    const sc_heat_map *map = d->map;
    int64_t cell =
        row * map->rows / map->tensor_rows * map->columns + column * map->columns / map->tensor_columns;
    if (!isfinite(ref)) return;
    map->cells[cell] += isfinite(test) ? (test - ref) * (test - ref) : INFINITY;
    d->counts[cell]++;
    d->size2 += ref * ref;
    d->seen++;
}

static void add_border(drawing *d, int64_t row, int64_t column) {
    sc_heat_map *map = d->map;
    bool new_row = row > 0, new_column = column > 0;
    SC_EACH (const int64_t, known, &map->row_borders) new_row &= *known != row;
    SC_EACH (const int64_t, known, &map->column_borders) new_column &= *known != column;
    if (new_row && map->row_borders.count < MOST_CELLS) SC_PUSH(d->arena, &map->row_borders, row);
    if (new_column && map->column_borders.count < MOST_CELLS) SC_PUSH(d->arena, &map->column_borders, column);
}

static sc_heat_map *finish(const drawing *d) {
    for (int cell = 0; cell < d->map->rows * d->map->columns; cell++)
        d->map->cells[cell] = d->counts[cell] > 0 && d->size2 > 0
                                  ? sqrt(d->map->cells[cell] / d->counts[cell] / (d->size2 / d->seen))
                                  : NAN;
    return d->map;
}

static sc_heat_map *of_activation(sc_arena *arena, const sc_site *site, const sc_relation *relation) {
    if (!relation->ref.count) return NULL;
    static const char *const parts[2][2] = {
        {"The input of", "The output of"}, {"The gradient of the input of", "The gradient of the output of"}};
    drawing d = begin(arena, sc_module_name(site->module), relation->ref.count, relation->ref.width);
    d.map->part = parts[site->backward][site->output];
    d.map->activation = true;
    int64_t stride = 1 + relation->ref.count * relation->ref.width / MOST_SAMPLES;
    SC_EACH (const sc_overlay, o, &relation->overlays)
        for (size_t i = 0; o->row_map && i < o->columns.count; i++) {
            const sc_block *block = &o->columns.items[i];
            add_border(&d, o->row_map[0], block->at);
            for (int64_t row = 0; row < o->rows.count; row++)
                for (int64_t j = row % stride; j < block->columns; j += stride)
                    add(&d, o->row_map[row], block->at + j,
                        sc_row_value(&relation->ref, o->row_map[row], block->at + j),
                        sc_row_value(&o->rows, row, block->first + j));
        }
    return finish(&d);
}

static sc_heat_map *of_gradient(sc_arena *arena, const sc_facts *facts, int whole, int step) {
    SC_SCRATCH(scratch);
    sc_values ref;
    if (!sc_whole_values(scratch, facts->reference, whole, SC_AT_GRAD, step, &ref)) return NULL;
    int64_t count = sc_tensor_count(&ref.tensor), width = sc_row_length(&ref.tensor.shape),
            stride = 1 + count / MOST_SAMPLES;
    drawing d = begin(arena, sc_whole_at(facts, whole)->name, count / width, width);
    d.map->part = "The gradient of";
    sc_parts parts = sc_whole_parts(scratch, &facts->layout, whole, SC_AT_GRAD, step);
    SC_EACH (const sc_part, part, &parts)
        SC_EACH (const sc_block, b, &part->map) {
            if (b->whole == whole) add_border(&d, b->at / width, b->at % width);
            for (int64_t i = 0; b->whole == whole && i < b->rows * b->columns; i += stride) {
                int64_t row = i / b->columns, column = i % b->columns,
                        at = b->at + row * b->at_row_stride + column * b->at_column_stride;
                add(&d, at / width, at % width, ref.scale * sc_tensor_at(&ref.tensor, at),
                    part->values.scale *
                        sc_tensor_at(&part->values.tensor, b->first + row * b->row_stride + column));
            }
        }
    return finish(&d);
}

sc_heat_map *sc_heat_map_of(sc_arena *arena, const sc_origin *o) {
    if (o->by_sketches) return NULL;
    bool only_terms = o->source == SC_FROM_BACKWARD && o->seen[o->site].type == SC_TERMS &&
                      !sc_is_scaled(o, (size_t)o->site);
    if (o->source == SC_FROM_GRADIENT || only_terms) return of_gradient(arena, o->facts, o->whole, o->step);
    return o->site >= 0 ? of_activation(arena, &o->sites.items[o->site], &o->relation) : NULL;
}
