#include "kernel_test.h"

#include "align/weights/steer.h"

static void the_vector_code_writes_what_the_definition_says(void **state) {
    (void)state;
    for (int round = 0; round < 400; round++) {
        SC_SCRATCH(arena);
        int64_t count = 1 + random_below(700), width = 1 + random_below(round % 2 ? 9 : 600);
        int64_t at =
            random_below(1000) + (round % 5 ? 0 : (int64_t)UINT32_MAX - 1000); /* places wrap there */
        sc_corner corner = round % 7 ? (sc_corner){at + random_below(800), width} : (sc_corner){0};
        sc_fill fill = {{0, 1, count, 3, count, at, 0, 1}, (uint32_t)random_bits(), SC_STAND_IN_SIZE, corner};
        sc_tensor gradient = sc_tensor_new(arena, round % 3 ? SC_BF16 : SC_F32, &(sc_shape){1, {count + 6}});
        sc_stand_in_row(&gradient, &fill, 0);
        for (int64_t i = -3; i < count + 3; i++) {
            float right = i < 0 || i >= count ? 0 : fill.size * sc_stand_in_at(fill.seed, corner, at + i);
            assert_true(sc_tensor_at(&gradient, i + 3) == right);
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(the_vector_code_writes_what_the_definition_says)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
