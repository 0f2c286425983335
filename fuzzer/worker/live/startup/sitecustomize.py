"""Each Python that a followed script starts imports this, and is then followed too."""

import contextlib
import importlib
import os
import sys

sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
_this = sys.modules.pop(__name__)
with contextlib.suppress(ImportError):  # there is none, which is usual
    importlib.import_module(__name__)
sys.modules.setdefault(__name__, _this)

with contextlib.suppress(ImportError, SyntaxError):  # it is another installation of Python
    from fuzzer.worker.live.main import follow_child

    follow_child()
