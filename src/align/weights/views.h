/* A tensor made of the reference's wholes by slicing, turning, reshaping and joining. It holds no values:
 * it knows where each element comes from, and so gives a piece its map. */
#ifndef SC_ALIGN_WEIGHTS_VIEWS_H
#define SC_ALIGN_WEIGHTS_VIEWS_H

#include "align/weights/layout.h"

typedef struct sc_weight_view sc_weight_view;
typedef SC_VEC(const sc_weight_view *) sc_weight_views;

const sc_shape *sc_view_shape(const sc_weight_view *view);
const sc_weight_view *sc_view_of(sc_arena *arena, const sc_whole *whole);

/* As in PyTorch. Each gives NULL if the shapes do not allow it, or if it is given NULL. */
const sc_weight_view *sc_view_reshape(sc_arena *arena, const sc_weight_view *view, const sc_shape *shape);
const sc_weight_view *sc_view_permute(sc_arena *arena, const sc_weight_view *view, const int64_t *order);
const sc_weight_view *sc_view_transpose(sc_arena *arena, const sc_weight_view *view, int64_t one,
                                        int64_t other);
const sc_weight_view *sc_view_slice(sc_arena *arena, const sc_weight_view *view, int64_t axis, int64_t first,
                                    int64_t end, int64_t step);
const sc_weight_view *sc_view_select(sc_arena *arena, const sc_weight_view *view, int64_t axis,
                                     int64_t index);
const sc_weight_view *sc_view_cat(sc_arena *arena, const sc_weight_views *parts, int64_t axis);
const sc_weight_view *sc_view_stack(sc_arena *arena, const sc_weight_views *parts, int64_t axis);

/* The map of a rank's part of a parameter that is this view. Both must have as many elements. */
sc_map sc_view_map(sc_arena *arena, const sc_weight_view *view, const sc_parameter *parameter);

#endif
