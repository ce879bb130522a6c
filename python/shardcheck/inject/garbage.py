"""Puts off Python's full garbage collections until the first pass.

While libraries are imported there are about ten, which take half a second and find next to nothing. Young objects are
collected as usual.
"""

import gc

PUT_OFF = 313  # younger collections between full ones: imports cause about 100, and no program picks this number

_usual = gc.get_threshold()[2]


def put_off() -> None:
    gc.set_threshold(*gc.get_threshold()[:2], PUT_OFF)


def resume() -> None:
    """Cycles may hold tensors from here on. Thresholds that the program has set stay."""
    young, middle, full = gc.get_threshold()
    if full == PUT_OFF:
        gc.set_threshold(young, middle, _usual)
