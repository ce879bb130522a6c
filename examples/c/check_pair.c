/* cc check_pair.c $(pkg-config --cflags --libs shardcheck) -o check_pair
 * ./check_pair "python train.py" "torchrun --nproc-per-node 2 train.py --tp 2" */
#include <shardcheck.h>
#include <stdio.h>

static void write_to(void *stream, const char *text, size_t size) { (void)fwrite(text, 1, size, stream); }

int main(int count, char **arguments) {
    if (count != 3) {
        (void)fputs("usage: check_pair REFERENCE_COMMAND TEST_COMMAND\n", stderr);
        return 2;
    }
    sc_check_options options = SC_CHECK_DEFAULTS;
    options.timeout = 600;
    options.progress = (sc_sink){write_to, stderr};

    sc_verdict *verdict = NULL;
    sc_error err;
    sc_status status = sc_check(arguments[1], arguments[2], &options, &verdict, &err);
    if (status == SC_OK)
        status = sc_verdict_report(verdict, SC_REPORT_TEXT, (sc_sink){write_to, stdout}, &err);
    if (status != SC_OK) (void)fprintf(stderr, "error: %s\nhelp: %s\n", err.message, err.hint);
    int exit_code = status == SC_OK ? (int)sc_verdict_answer(verdict) : 2;
    sc_verdict_free(verdict);
    return exit_code;
}
