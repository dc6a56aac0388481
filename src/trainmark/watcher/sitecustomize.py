"""Python imports this as it starts, from the folder that the worker puts on PYTHONPATH."""

import os
import sys

if __name__ == "sitecustomize":
    if sys.version_info >= (3, 10):  # noqa: UP036 (a wrapper may start any Python)
        from trainmark.watcher.start import start

        start()

    # The environment's own, which this one has hidden.
    here, path = os.path.dirname(__file__), sys.path[:]  # noqa: PTH120
    sys.path[:] = [folder for folder in path if folder != here]
    own = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, own)
        sys.path.append(here)
