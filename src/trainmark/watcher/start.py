"""Setting the watch on one Python process. Frameworks are hooked as the script imports them."""

import faulthandler
import os
import signal
from functools import cache, partial
from importlib import import_module
from typing import Any

from trainmark.watcher import files, pauses
from trainmark.watcher.channel import VARIABLE, note, settings
from trainmark.watcher.patching import after_import

# A process that does not expect this signal ignores it.
SHOW_STACK = signal.SIGURG
_HOOKS = {"torch": "pytorch", "keras": "keras_fit", "tf_keras": "keras_fit"}


@cache
def start() -> None:
    if VARIABLE not in os.environ:
        return
    note("python")
    files.watch()
    pauses.hold_producers()
    _show_stack_on_request()
    os.register_at_fork(after_in_child=_show_stack_on_request)
    if settings().seed is not None:
        from trainmark.watcher.equal_terms import seed_python

        seed_python()
    for framework, hooks in _HOOKS.items():
        after_import(framework, partial(_hook, hooks))


def _hook(hooks: str, framework: Any) -> None:
    import_module(f"{__package__}.{hooks}").watch(framework)


def _show_stack_on_request() -> None:
    """So that a script that hangs can say where."""
    file = os.open(f"{settings().folder}/stack-{os.getpid()}", os.O_WRONLY | os.O_CREAT)
    faulthandler.register(SHOW_STACK, file, all_threads=False)
