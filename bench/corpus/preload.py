"""What a fork server imports once, so that no rank has to."""

import importlib
import os
import sys

wanted = os.environ["CORPUS_IMPORTS"].split()
# Other libraries import these if they are installed, which takes seconds.
sys.modules.update({name: None for name in ("deepspeed", "torchao") if name not in wanted})
for name in wanted:
    importlib.import_module(name)
