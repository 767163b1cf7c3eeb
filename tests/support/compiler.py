import os
import shutil

import pytest

# Stoker runs without a compiler, so `make test` must too. CI installs one.
needs_compiler = pytest.mark.skipif(
    not shutil.which(os.environ.get("CC", "cc").split()[0]), reason="needs a C compiler"
)
