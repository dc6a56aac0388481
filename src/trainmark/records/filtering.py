"""A record without secrets. Only its free text is touched, so no filter can spoil a measurement."""

from collections.abc import Callable
from dataclasses import replace

from trainmark.records.record import CUT_OFF, Record
from trainmark.spec.home import each_text, without_home
from trainmark.spec.secrets import ALIAS, known_secrets


def filtered(record: Record, text: Callable[[str], str] | None = None) -> Record:
    """Its spec already has aliases, and keeps its hash."""
    text = text or known_secrets().filtered
    spec, evidence, origin = record.spec, record.evidence, record.origin
    levels = spec.cell.environment if spec.cell.dotted else {}
    hidden = {name: level for name, level in levels.items() if ALIAS.search(level)}
    settings = {name: hidden.get(name) or text(v) for name, v in record.machine.settings.items()}
    return replace(
        record,
        reason=record.reason if record.reason == CUT_OFF else text(record.reason),
        warnings=list(map(text, record.warnings)),
        # A dataset's name, which may hold a tokenizer's path, is no part of the hash.
        spec=replace(spec, data=each_text(spec.data, without_home)),
        machine=replace(record.machine, settings=settings),
        evidence=evidence and replace(evidence, top_ops=each_text(evidence.top_ops, text)),
        origin=origin and replace(origin, file=text(origin.file)),
    )
