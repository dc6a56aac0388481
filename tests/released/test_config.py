"""Each released config key is still taken, with the same default, and gives the same hashes."""

import json
from pathlib import Path

import pytest
from PIL import Image

from trainmark.plan.resolve import resolve_studies
from trainmark.study.load import load_config

HERE = Path(__file__).parent


@pytest.fixture
def files(here, monkeypatch):
    monkeypatch.chdir(here.root)
    for number in range(12):
        Path(f"photos/class-{number % 3}").mkdir(parents=True, exist_ok=True)
        image = Image.new("RGB", (8, 8), (number, 20 * number, 255))
        image.save(f"photos/class-{number % 3}/{number}.png")
    Path("saved.keras").write_bytes(b"planning only hashes it")
    return [HERE / "every-key.yaml"]


def stored(name):
    return json.loads((HERE / name).read_text())


def as_far_as(released, now):
    """`now` without the keys that were added since."""
    if isinstance(released, dict) and isinstance(now, dict):
        return {key: as_far_as(released[key], now[key]) for key in released if key in now}
    if isinstance(released, list) and isinstance(now, list) and len(released) == len(now):
        return list(map(as_far_as, released, now))
    return now


def values(files):
    config = load_config(files).model_dump(mode="json")
    return config | {"studies": {name: config["studies"][name] for name in config["run"]}}


def hashes(files):
    names = [name for name in stored("hashes.json") if not name.endswith("-rehearsal")]
    return {
        study.name: [spec.key for spec in study.specs]
        for rehearse in (False, True)
        for study in resolve_studies(load_config(files, {"run": names, "rehearse": rehearse}))
    }


def test_every_key_has_its_value_or_its_default(files):
    released = stored("values.json")
    assert as_far_as(released, values(files)) == released
    assert load_config(files).studies["streamed"].device_data_mb == 0


def test_every_run_and_rehearsal_has_its_hash(files):
    assert hashes(files) == stored("hashes.json")
