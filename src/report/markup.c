#include "report/markup.h"

#include <string.h>

#include "report/report.h"

static const char STYLE[] =
    ":root{color-scheme:light "
    "dark;--ink:#1b1f24;--soft:#57606a;--page:#fff;--panel:#f5f6f8;--rule:#d4d8dd;--band:#c9dcf2;"
    "--mark:#1f5fa8;--rounding:#17703a;--bug:#b3201d;--setup:#8a5a00;--inconclusive:#5747a8}\n"
    "@media(prefers-color-scheme:dark){:root{--ink:#e6e9ed;--soft:#9ba5b0;--page:#111418;--panel:#1b2027;--"
    "rule:#39414b;"
    "--band:#24405e;--mark:#7db4f5;--rounding:#5fd08a;--bug:#ff8a80;--setup:#f0bd55;--inconclusive:#b8a9ff}}"
    "\n"
    "body{margin:0;background:var(--page);color:var(--ink);font:15px/1.5 system-ui,sans-serif}\n"
    "main{max-width:920px;margin:auto;padding:24px 20px;overflow-wrap:anywhere}\n"
    "h1{font-size:21px;line-height:1.35;margin:10px 0 14px}h2{font-size:17px;margin:30px 0 6px}\n"
    "code,pre{font:.92em ui-monospace,monospace}pre{white-space:pre-wrap}\n"
    "pre.code{display:grid;margin:4px 0 6px;padding:6px 0;"
    "background:var(--page);border:1px solid var(--rule);border-radius:4px;font-size:13px;line-height:1.45}\n"
    ".code>*{padding:0 8px 0 9ch;text-indent:-9ch}.code "
    "i{font-style:normal;color:var(--soft);user-select:none}"
    "mark{color:inherit;background:color-mix(in srgb,var(--setup) 20%,transparent)}\n"
    "header{background:var(--panel);border-left:6px solid;padding:16px "
    "20px;border-radius:4px}header>*{color:var(--ink)}\n"
    "section+section{margin-top:44px}\n"
    ".badge{display:inline-block;border:2px solid;border-radius:4px;padding:0 "
    "8px;font-weight:700;white-space:nowrap}\n"
    ".rounding,.consistent{color:var(--rounding)}.bug{color:var(--bug)}.setup{color:var(--setup)}."
    "inconclusive{color:var("
    "--inconclusive)}\n"
    "dl{display:grid;grid-template-columns:7.5em minmax(0,1fr);gap:3px "
    "14px;margin:0}dd{margin:0}dt,.soft,footer{color:var(--soft)}\n"
    "table{border-collapse:collapse;width:100%;margin:8px 0}\n"
    "th,td{text-align:left;vertical-align:top;padding:5px 12px 5px 0;border-bottom:1px solid var(--rule)}\n"
    "th{color:var(--soft);font-weight:600}.number{text-align:right;white-space:nowrap;font-variant-numeric:"
    "tabular-nums}\n"
    "a{color:var(--mark)}figure{margin:12px 0}figcaption{font-weight:600}summary{cursor:pointer}p{margin:6px "
    "0}\n"
    "footer{margin-top:36px;font-size:13px}svg{display:block}\n"
    /* A chart's shapes are squeezed to the screen. Its text and marks stand at percentages, and keep their
       size. */
    ".chart{--k:1;width:calc(912px*var(--k));margin-left:calc(58px*(1 - var(--k)));overflow:visible}\n"
    ".chart path{transform:scaleX(var(--k));vector-effect:non-scaling-stroke}.narrow{display:none}\n"
    "td svg{width:110px;margin-left:auto}\n"
    "svg text{fill:var(--soft);font-size:12px}.grid{stroke:var(--rule)}.band{fill:var(--band)}\n"
    ".line{fill:none;stroke:var(--ink);stroke-width:1.4}.dashed{stroke-dasharray:6 "
    "4}.line.test{stroke:var(--mark);stroke-width:2}\n"
    ".dot{fill:var(--mark)}svg .over{fill:var(--bug)}.cells{fill:var(--heat);shape-rendering:crispEdges}\n"
    ".frame{fill:none;stroke:var(--soft)}svg "
    ".green{fill:var(--rounding);font-weight:600}.resolution{stroke:var(--rounding);stroke-width:2}\n"
    "svg "
    ".name{fill:var(--ink);font-family:ui-monospace,monospace;paint-order:stroke;stroke:var(--page);stroke-"
    "width:4px}\n"
    ".key{display:flex;flex-wrap:wrap;gap:2px 14px;font-size:13px;color:var(--soft)}.key "
    "b{display:inline-block;"
    "width:14px;height:14px;vertical-align:-2px;border:1px solid var(--rule);background:var(--heat)}\n"
    /* Hue and lightness both change, and the largest error stands out most from the page. */
    ".heat0{--heat:var(--page)}.heat1{--heat:#fff1a8}.heat2{--heat:#fdc35e}.heat3{--heat:#f3813a}.heat4{--"
    "heat:#d23a3f}"
    ".heat5{--heat:#8c1d69}.heat6{--heat:#2f1160}\n"
    "@media(prefers-color-scheme:dark){.heat1{--heat:#33206b}.heat2{--heat:#8c2675}.heat3{--heat:#d2454a}"
    ".heat4{--heat:#f3873f}.heat5{--heat:#fdc763}.heat6{--heat:#fffbd0}}\n"
    "@media(max-width:970px){.chart{--k:.74}}@media(max-width:750px){.chart{--k:.52}.wide{display:none}"
    ".narrow{display:inline}dl{grid-template-columns:minmax(0,1fr);gap:0}dt{margin-top:6px;font-size:13px}"
    "main{padding:12px}header{padding:12px}h1{font-size:18px}table{font-size:13px;display:block;overflow-x:"
    "auto;overflow-wrap:normal}}\n"
    "@media(max-width:560px){.chart{--k:.4}}@media(max-width:440px){.chart{--k:.34}}"
    "@media(max-width:385px){.chart{--k:.32}}@media(max-width:355px){.chart{--k:.27}}\n";

const char *sc_markup(sc_arena *arena, const char *text) {
    static const char special[] = "&<>\"'";
    static const char *const entities[] = {"&amp;", "&lt;", "&gt;", "&quot;", "&#39;"};
    sc_text out = {.arena = arena};
    for (const char *at = sc_printable(arena, text ? text : "", true); *at; at++) {
        const char *found = strchr(special, *at);
        if (found) {
            sc_text_add(&out, entities[found - special]);
        } else if (sc_starts_with(at, "\xef\xbf\xbe") ||
                   sc_starts_with(at, "\xef\xbf\xbf")) { /* XML forbids these two */
            sc_text_add(&out, "?");
            at += 2;
        } else {
            sc_text_append(&out, at, 1);
        }
    }
    return sc_text_string(&out);
}

const char *sc_html_prose(sc_arena *arena, const char *text) {
    sc_text out = {.arena = arena};
    const char *rest = sc_markup(arena, text);
    for (const char *open = strchr(rest, '`'); open; open = strchr(rest, '`')) {
        const char *close = strchr(open + 1, '`');
        if (!close) break;
        sc_text_printf(&out, "%.*s<code>%.*s</code>", (int)(open - rest), rest, (int)(close - open - 1),
                       open + 1);
        rest = close + 1;
    }
    sc_text_add(&out, rest);
    return out.data;
}

void sc_html_begin(sc_text *out, const char *title) {
    sc_text_printf(out,
                   "<!DOCTYPE html>\n<html lang=\"en\"><head><meta charset=\"utf-8\">\n"
                   "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src "
                   "'unsafe-inline'\">\n"
                   "<meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n"
                   "<title>shardcheck: %s</title>\n<style>\n%s</style></head>\n<body><main>\n",
                   sc_markup(out->arena, title), STYLE);
}

void sc_html_end(sc_text *out) {
    sc_text_printf(out, "<footer>shardcheck %s</footer>\n</main></body></html>\n", sc_version());
}

const char *sc_html_badge(sc_arena *arena, sc_answer answer) {
    static const char *const signs[] = {[SC_ROUNDING] = "&#10003;",
                                        [SC_BUG] = "&#10007;",
                                        [SC_SETUP] = "&#8800;",
                                        [SC_INCONCLUSIVE] = "?",
                                        [SC_CONSISTENT] = "&#10003;"};
    return sc_format(arena, "<span class=\"badge %s\">%s %s</span>", sc_answer_name(answer), signs[answer],
                     sc_answer_label(answer));
}

void sc_chart_begin(sc_text *out, const char *caption, int top, int bottom) {
    sc_text_printf(out,
                   "<figure><figcaption>%s</figcaption>\n<svg class=\"chart\" style=\"margin-top:%dpx\" "
                   "height=\"%d\">\n",
                   caption, top, bottom + 26);
}

void sc_chart_end(sc_text *out) { sc_text_add(out, "</svg></figure>\n"); }

const char *sc_chart_x(sc_arena *arena, int x) {
    int hundredths = x * 10000 / (SC_CHART_RIGHT + 12);
    return sc_format(arena, "%d.%02d%%", hundredths / 100, hundredths % 100);
}

void sc_chart_text(sc_text *out, int x, int y, const char *anchor, const char *style, const char *text) {
    sc_text_printf(out, "<text class=\"%s\" x=\"%s\" y=\"%d\" text-anchor=\"%s\">%s</text>\n", style,
                   sc_chart_x(out->arena, x), y, anchor, sc_markup(out->arena, text));
}

void sc_chart_label(sc_text *out, int x, int y, const char *anchor, const char *text) {
    sc_chart_text(out, x, y, anchor, "", text);
}

void sc_chart_level(sc_text *out, int y, const char *label) {
    sc_text_printf(out, "<path class=\"grid\" d=\"M%d %dH%d\"/>", SC_CHART_LEFT, y, SC_CHART_RIGHT);
    sc_chart_label(out, SC_CHART_LEFT - 8, y + 4, "end", label);
}
