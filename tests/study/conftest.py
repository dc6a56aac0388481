import pytest

from trainmark.plan.resolve import resolve_studies
from trainmark.study.load import load_config


@pytest.fixture
def resolve(tmp_path, monkeypatch):
    """The study of a config file, given as text or bytes, on top of the shipped config."""
    monkeypatch.chdir(tmp_path)

    def resolved(content="", **overrides):
        path = tmp_path / "mine.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        [study] = resolve_studies(load_config([path], overrides))
        return study

    return resolved
