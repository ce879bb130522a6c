#include "align/weights/views.h"

enum { LOOK_BACK = 8 }; /* blocks that a run may continue: as many parts may lie side by side */

struct sc_weight_view {
    enum { WHOLE, RESHAPED, STRIDED, JOINED } kind;
    sc_shape shape;
    int whole;
    const sc_weight_view *of;
    int64_t offset, strides[SC_MAX_AXES]; /* in the row-major order of `of` */
    sc_weight_views parts;
    int axis; /* along which they are joined */
};

const sc_shape *sc_view_shape(const sc_weight_view *view) { return &view->shape; }

static sc_weight_view *kept(sc_arena *arena, sc_weight_view view) { return SC_COPY(arena, &view, 1); }

static bool has_axis(const sc_weight_view *view, int64_t axis) {
    return view && axis >= 0 && axis < view->shape.axes;
}

static sc_weight_view *strided(sc_arena *arena, const sc_weight_view *of) {
    sc_weight_view *view = kept(arena, (sc_weight_view){STRIDED, of->shape, .of = of});
    for (int64_t axis = of->shape.axes, stride = 1; axis-- > 0; stride *= of->shape.size[axis])
        view->strides[axis] = stride;
    return view;
}

const sc_weight_view *sc_view_of(sc_arena *arena, const sc_whole *whole) {
    return kept(arena, (sc_weight_view){WHOLE, whole->start.tensor.shape, whole->index});
}

const sc_weight_view *sc_view_reshape(sc_arena *arena, const sc_weight_view *view, const sc_shape *shape) {
    int64_t left = view ? sc_shape_count(&view->shape) : 0;
    for (int axis = 0; axis < shape->axes; axis++)
        left = shape->size[axis] > 0 && left % shape->size[axis] == 0 ? left / shape->size[axis] : 0;
    return left == 1 ? kept(arena, (sc_weight_view){RESHAPED, *shape, .of = view}) : NULL;
}

const sc_weight_view *sc_view_permute(sc_arena *arena, const sc_weight_view *view, const int64_t *order) {
    if (!view) return NULL;
    sc_weight_view *turned = strided(arena, view), plain = *turned;
    unsigned seen = 0;
    for (int axis = 0; axis < view->shape.axes; axis++) {
        if (!has_axis(view, order[axis]) || seen >> order[axis] & 1) return NULL;
        seen |= 1U << order[axis];
        turned->shape.size[axis] = plain.shape.size[order[axis]];
        turned->strides[axis] = plain.strides[order[axis]];
    }
    return turned;
}

const sc_weight_view *sc_view_transpose(sc_arena *arena, const sc_weight_view *view, int64_t one,
                                        int64_t other) {
    int64_t order[SC_MAX_AXES];
    for (int axis = 0; axis < SC_MAX_AXES; axis++)
        order[axis] = axis == one ? other : axis == other ? one : axis;
    return has_axis(view, one) && has_axis(view, other) ? sc_view_permute(arena, view, order) : NULL;
}

const sc_weight_view *sc_view_slice(sc_arena *arena, const sc_weight_view *view, int64_t axis, int64_t first,
                                    int64_t end, int64_t step) {
    if (!has_axis(view, axis) || first < 0 || end <= first || end > view->shape.size[axis] || step < 1)
        return NULL;
    sc_weight_view *slice = strided(arena, view);
    slice->offset = first * slice->strides[axis];
    slice->shape.size[axis] = 1 + (end - first - 1) / step;
    slice->strides[axis] *= SC_MIN(step, end - first);
    return slice;
}

const sc_weight_view *sc_view_select(sc_arena *arena, const sc_weight_view *view, int64_t axis,
                                     int64_t index) {
    const sc_weight_view *slice = sc_view_slice(arena, view, axis, index, index + 1, 1);
    sc_shape shape = {0};
    for (int i = 0; slice && i < slice->shape.axes; i++)
        if (i != axis) shape.size[shape.axes++] = slice->shape.size[i];
    return sc_view_reshape(arena, slice, &shape);
}

const sc_weight_view *sc_view_cat(sc_arena *arena, const sc_weight_views *parts, int64_t axis) {
    if (!parts->count || !has_axis(parts->items[0], axis)) return NULL;
    sc_weight_view *joined = kept(arena, (sc_weight_view){JOINED, parts->items[0]->shape, .axis = (int)axis});
    int64_t length = 0;
    SC_EACH (const sc_weight_view *const, part, parts) {
        if (!has_axis(*part, axis)) return NULL;
        length += joined->shape.size[axis] = (*part)->shape.size[axis];
        if (!sc_shape_equal(&joined->shape, &(*part)->shape)) return NULL;
        SC_PUSH(arena, &joined->parts, *part);
    }
    joined->shape.size[axis] = length;
    return joined;
}

const sc_weight_view *sc_view_stack(sc_arena *arena, const sc_weight_views *parts, int64_t axis) {
    sc_weight_views layers = {0};
    SC_EACH (const sc_weight_view *const, part, parts) {
        if (!*part || axis < 0 || axis > (*part)->shape.axes || (*part)->shape.axes == SC_MAX_AXES)
            return NULL;
        sc_shape shape = {(*part)->shape.axes + 1};
        for (int i = 0; i < shape.axes; i++)
            shape.size[i] = i == axis ? 1 : (*part)->shape.size[i - (i > axis)];
        SC_PUSH(arena, &layers, sc_view_reshape(arena, *part, &shape));
    }
    return sc_view_cat(arena, &layers, axis);
}

/* `count` elements of a view, from `at` on and `step` apart. */
typedef struct {
    int64_t at, step, count;
} line;

/* Follows a line down to its whole, and shortens it to where it stays straight there. */
static int follow(const sc_weight_view *view, line *l) {
    while (view->kind == RESHAPED) view = view->of;
    if (view->kind == WHOLE) return view->whole;
    int64_t at[SC_MAX_AXES] = {0}, step[SC_MAX_AXES] = {0};
    for (int axis = view->shape.axes; axis-- > 0;) {
        int64_t size = view->shape.size[axis];
        at[axis] = l->at % size, l->at /= size;
        step[axis] = l->step % size, l->step /= size;
    }
    const sc_weight_view *const *part = view->kind == JOINED ? view->parts.items : &view;
    for (; view->kind == JOINED && at[view->axis] >= (*part)->shape.size[view->axis]; part++)
        at[view->axis] -= (*part)->shape.size[view->axis];
    *l = (line){view->offset, 0, l->count};
    int64_t dense = 1;
    for (int axis = view->shape.axes; axis-- > 0; dense *= (*part)->shape.size[axis]) {
        int64_t stride = view->kind == JOINED ? dense : view->strides[axis];
        if (step[axis])
            l->count = SC_MIN(l->count, 1 + ((*part)->shape.size[axis] - 1 - at[axis]) / step[axis]);
        l->at += at[axis] * stride;
        l->step += step[axis] * stride;
    }
    if (l->count == 1) l->step = 1;
    return follow(view->kind == JOINED ? *part : view->of, l);
}

static void add_row(sc_arena *arena, sc_map *map, sc_block row) {
    for (size_t back = 1; back <= SC_MIN(map->count, LOOK_BACK); back++) {
        sc_block *b = &map->items[map->count - back];
        if (b->whole != row.whole || b->columns != row.columns || b->at_column_stride != row.at_column_stride)
            continue;
        if (b->rows == 1 && row.at > b->at) {
            b->row_stride = row.first - b->first;
            b->at_row_stride = row.at - b->at;
        }
        if (row.first != b->first + b->rows * b->row_stride || row.at != b->at + b->rows * b->at_row_stride)
            continue;
        b->rows++;
        return;
    }
    SC_PUSH(arena, map, row);
}

sc_map sc_view_map(sc_arena *arena, const sc_weight_view *view, const sc_parameter *parameter) {
    SC_SCRATCH(scratch);
    sc_map held = sc_map_declared(scratch, 0, &parameter->whole, &parameter->start), map = {0};
    SC_EACH (const sc_block, b, &held)
        for (int64_t row = 0; row < b->rows; row++)
            for (int64_t done = 0; done < b->columns;) {
                line l = {b->at + row * b->at_row_stride + done, 1, b->columns - done};
                int whole = follow(view, &l);
                sc_block run = sc_block_run(whole, b->first + row * b->row_stride + done, l.at, l.count);
                run.at_column_stride = l.step;
                add_row(arena, &map, run);
                done += l.count;
            }
    SC_EACH (sc_block, b, &map)
        if (b->at_column_stride == 1 && b->row_stride == b->columns && b->at_row_stride == b->columns)
            *b = sc_block_run(b->whole, b->first, b->at, b->rows * b->columns);
    return map;
}
