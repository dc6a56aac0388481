"""The config's JSON Schema, and config/README.md from it: `python -m trainmark.workflow.schema`."""

import json
import re
from typing import Any

import yaml
from jinja2 import Template

from trainmark.paths import ASSETS
from trainmark.spec.cell import DOTTED
from trainmark.study.config import Config

Schema = dict[str, Any]

REFERENCE = ASSETS / "resources" / "reference"
_MARKDOWN_LINK = re.compile(r"\[([^]]+)\]\([^)]+\)")


def described_parts() -> dict[str, Schema]:
    """The config and each part of it by name, with a meaning for every key."""
    schema = Config.model_json_schema()
    parts: dict[str, Schema] = {"Config": schema, **schema["$defs"]}
    meanings = yaml.safe_load((REFERENCE / "keys.yaml").read_text(encoding="utf-8"))
    for name, part in parts.items():
        part.pop("required", None)  # a --configfile may hold only what it changes
        for key, rule in part.get("properties", {}).items():
            part["properties"][key] = _as_people_write(rule) | _described(meanings[name][key])
    return parts


def schema_text() -> str:
    parts = described_parts()
    schema = parts["Config"]
    for part in parts.values():
        for rule in part.get("properties", {}).values():
            rule["description"] = _MARKDOWN_LINK.sub(r"\1", rule.pop("markdownDescription"))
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


def _described(meaning: str | list[str]) -> Schema:
    if isinstance(meaning, str):
        return {"markdownDescription": meaning}
    return dict(zip(("defaultDescription", "markdownDescription"), meaning, strict=True))


def reference_text() -> str:
    parts = described_parts()

    def table(name: str) -> str:
        rules = parts[name]["properties"].items()
        rows = [(f"`{key}`", _default(rule), _meaning(rule)) for key, rule in rules]
        lines = [("Key", "Default", "Meaning"), ("---",) * 3, *rows]
        return "\n".join(f"| {' | '.join(line)} |" for line in lines)

    page = (REFERENCE / "page.md").read_text(encoding="utf-8")
    template: Template = Template(page, keep_trailing_newline=True)
    return template.render(table=table)


def _meaning(rule: Schema) -> str:
    words = [f"`{word}`" for choice in rule["anyOf"] for word in choice.get("enum", ())]
    choices = f"{', '.join(words[:-1])} or {words[-1]}. " if words else ""
    return f"{choices}{rule['markdownDescription']}"


def _default(rule: Schema) -> str:
    if words := rule.get("defaultDescription"):
        return str(words)
    match rule.get("default"):
        case bool(flag):
            return f"`{json.dumps(flag)}`"
        case int(number) | float(number):
            return f"{number:g}"
        case str(word) | [str(word)] if word:
            return f"`{word}`"
    return ""


if __name__ == "__main__":
    print(reference_text(), end="")
