"""Anomaly detection off. It keeps a traceback for each op, and checks each gradient."""

from typing import Any

from trainmark.watcher.fixes.suggestion import Shares, Suggestion, for_trainer
from trainmark.watcher.patching import around
from trainmark.watcher.setup import Setup


def suggest(setup: Setup, shares: Shares) -> Suggestion | None:
    if not setup.detects_anomalies:
        return None
    if setup.loop == "lightning" and "anomaly" not in setup.sites:
        return for_trainer(setup, "detect_anomaly=False")
    return Suggestion("remove the call that turns anomaly detection on", setup.sites.get("anomaly"))


def apply(torch: Any, feeding: Any, number: int) -> None:
    @around(torch, "set_anomaly_enabled")
    def _(original: Any, *_: object, **__: object) -> None:
        original(False)
