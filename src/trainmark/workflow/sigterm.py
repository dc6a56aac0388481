"""Snakemake's handler of SIGTERM takes a lock that the code which it interrupts may be holding."""

import signal
import threading


def handle_sigterm_aside() -> None:
    """In a thread of its own, the handler waits for that lock instead of hanging for ever."""
    if callable(handler := signal.getsignal(signal.SIGTERM)):
        signal.signal(
            signal.SIGTERM, lambda *given: threading.Thread(target=handler, args=given).start()
        )
