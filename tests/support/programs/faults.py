"""The fault that `--fault KIND[:VARIANT]` plants. It lives here, where no attribute of a model can give it away."""

_fault = None


def plant(fault):
    global _fault
    _fault = fault


def planted(fault):
    return _fault == fault
