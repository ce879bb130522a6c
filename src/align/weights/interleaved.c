/* A stack of experts may alternate gate and up projections along its rows, so that no four values in a row
 * are the reference's. Its even and its odd columns are then sought by themselves. */
#include "align/weights/place.h"

bool sc_place_interleaved(sc_placer *placer, sc_piece *piece) {
    const sc_tensor *values = sc_piece_start(piece);
    if (values->shape.axes != 3 || values->shape.size[2] % 2) return false;
    for (int side = 0; side < 2; side++) {
        SC_SCRATCH(scratch);
        sc_parameter parameter = *piece->parameter;
        sc_tensor *half = SC_COPY(scratch, values, 1);
        half->shape.size[2] /= 2;
        *half = sc_tensor_new(scratch, half->dtype, &half->shape);
        parameter.start.tensor = half;
        sc_block every_second = sc_block_run(0, 0, side, sc_tensor_count(half));
        every_second.at_column_stride = 2;
        sc_map_gather(&(sc_map){&every_second, 1, 1}, 0, values, half);
        sc_piece apart = {piece->record, &parameter};
        if (!sc_place_by_value(placer, &apart) || sc_map_count(&apart.map, -1) < sc_tensor_count(half)) {
            piece->map = (sc_map){0};
            return false;
        }
        SC_EACH (const sc_block, b, &apart.map)
            for (int64_t row = 0; row < b->rows; row++)
                SC_PUSH(placer->arena, &piece->map,
                        (sc_block){b->whole, b->columns, 1, 2 * (b->first + row * b->row_stride) + side, 2,
                                   b->at + row * b->at_row_stride, b->at_column_stride, 1});
    }
    return true;
}
