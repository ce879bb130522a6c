#include "kernel_test.h"

#include "tensor/dtype.h"

typedef struct {
    sc_dtype dtype;
    int fraction_bits, bias;
    uint16_t infinity;
} half_format;

static const half_format formats[] = {{SC_BF16, 7, 127, 0x7f80}, {SC_F16, 10, 15, 0x7c00}};

/* The value by the standard's definition. Infinity's pattern gives the power of two that it stands in for. */
static double defined_value(const half_format *format, int bits) {
    int exponent = bits >> format->fraction_bits, fraction = bits & ((1 << format->fraction_bits) - 1);
    if (exponent) fraction += 1 << format->fraction_bits;
    return ldexp(fraction, SC_MAX(exponent, 1) - format->bias - format->fraction_bits);
}

static int narrowed(const half_format *format, double value) {
    uint16_t bits = 0;
    sc_store(&bits, format->dtype, 0, value);
    return bits;
}

static void every_half_widens_exactly_and_back(void **state) {
    (void)state;
    for (const half_format *format = formats; format < formats + SC_COUNT(formats); format++) {
        for (int bits = 0; bits < 0x8000; bits++) {
            uint16_t both[] = {(uint16_t)bits, (uint16_t)(bits | 0x8000)};
            double positive = sc_load(both, format->dtype, 0), negative = sc_load(both, format->dtype, 1);
            if (bits > format->infinity) {
                assert_true(isnan(positive) && (narrowed(format, positive) & 0x7fff) > format->infinity);
                continue;
            }
            assert_true(positive == (bits == format->infinity ? INFINITY : defined_value(format, bits)));
            assert_true(negative == -positive && narrowed(format, positive) == both[0] &&
                        narrowed(format, negative) == both[1]);
        }
    }
}

static void narrowing_rounds_to_nearest_and_ties_to_even(void **state) {
    (void)state;
    for (const half_format *format = formats; format < formats + SC_COUNT(formats); format++) {
        for (int bits = 0; bits < format->infinity; bits++) {
            float tie = (float)((defined_value(format, bits) + defined_value(format, bits + 1)) / 2);
            assert_int_equal(narrowed(format, nextafterf(tie, 0)), bits);
            assert_int_equal(narrowed(format, tie), bits + (bits & 1));
            assert_int_equal(narrowed(format, nextafterf(tie, INFINITY)), bits + 1);
        }
    }
}

static void integers_load_from_any_address(void **state) {
    (void)state;
    const unsigned char bytes[] = {0, 0xfe, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff};
    for (sc_dtype dtype = SC_I64; dtype <= SC_I8; dtype++) assert_true(sc_load(bytes + 1, dtype, 0) == -2);
    assert_true(sc_load(bytes, SC_U8, 1) == 254);
}

static void names_and_labels_parse(void **state) {
    (void)state;
    sc_dtype parsed = SC_F64;
    for (sc_dtype dtype = SC_F64; dtype < SC_DTYPE_COUNT; dtype++) {
        assert_true(sc_dtype_parse(sc_dtypes[dtype].name, &parsed) && parsed == dtype);
        assert_true(sc_dtype_parse(sc_dtypes[dtype].label, &parsed) && parsed == dtype);
    }
    assert_false(sc_dtype_parse("F128", &parsed));
    assert_true(sc_coarser(SC_F16, SC_BF16) == SC_BF16 && sc_coarser(SC_F32, SC_F64) == SC_F32);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(every_half_widens_exactly_and_back),
                                       cmocka_unit_test(narrowing_rounds_to_nearest_and_ties_to_even),
                                       cmocka_unit_test(integers_load_from_any_address),
                                       cmocka_unit_test(names_and_labels_parse)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
