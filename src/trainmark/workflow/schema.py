"""The config's JSON Schema, from which editors complete and check it."""

import json
import re
from typing import Any

from trainmark.spec.cell import DOTTED
from trainmark.spec.paths import ASSETS
from trainmark.study.config import Config

Schema = dict[str, Any]

# The reference's heading for each part of the config. Its tables give the keys' descriptions.
_HEADINGS = {
    "Config": "Top level",
    "Device": "Devices",
    "Dataset": "Datasets",
    "Network": "Networks",
    "StudyConfig": "Studies",
}


def schema_text() -> str:
    schema = Config.model_json_schema()
    parts: dict[str, Schema] = {"Config": schema, **schema["$defs"]}
    meanings = _meanings()
    for name, part in parts.items():
        part.pop("required", None)  # a --configfile may hold only what it changes
        for key, rule in part.get("properties", {}).items():
            part["properties"][key] = _as_people_write(rule)
            if meaning := meanings.get((_HEADINGS.get(name, ""), key)):
                part["properties"][key]["description"] = meaning
    dotted = {rf"^({'|'.join(DOTTED)})(\.|$)": True}
    parts["Selector"] |= {"patternProperties": dotted, "additionalProperties": False}
    optimizer = parts["OptimizerConfig"]
    schema["$defs"]["OptimizerConfig"] = {"anyOf": [optimizer, optimizer["properties"]["name"]]}
    header = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return json.dumps(header | schema | {"title": "trainmark config"}, indent=2) + "\n"


def _as_people_write(rule: Schema) -> Schema:
    """One value may stand for a list, and a key with no value takes its default."""
    rule = {key: value for key, value in rule.items() if key != "title"}
    default = {"default": rule.pop("default")} if "default" in rule else {}
    choices = [choice for choice in rule.get("anyOf", [rule]) if choice.get("type") != "null"]
    items = [choice["items"] for choice in choices if "items" in choice]
    return {"anyOf": [*choices, *items, {"type": "null"}], **default}


def _meanings() -> dict[tuple[str, str], str]:
    found: dict[tuple[str, str], str] = {}
    heading = ""
    for line in (ASSETS / "config/README.md").read_text(encoding="utf-8").splitlines():
        if line.startswith("## "):
            heading = line.removeprefix("## ")
        elif line.startswith("| `"):
            keys, *_, meaning = line.strip("| ").split("|")
            plain = re.sub(r"\[([^]]+)\]\([^)]+\)", r"\1", meaning.strip())
            found |= {(heading, key): plain for key in re.findall(r"`(\w+)`", keys)}
    return found
