"""config/README.md, made from the schema: `python -m trainmark.workflow.reference`."""

import json

from jinja2 import Template

from trainmark.workflow.schema import REFERENCE, Schema, described_parts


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
