"""Telling passwords and tokens from other text: by the name that they go by, or by their shape."""

import html
import re
from base64 import b64encode
from collections.abc import Iterator
from itertools import pairwise
from typing import Literal
from urllib.parse import unquote

Span = tuple[int, int]
# In `code`, an unquoted value is an expression, as in `token=args.token`.
Reading = Literal["text", "code"]

SHORTEST = 8  # or a value such as "true" would be found everywhere
_SHORTEST_PASSWORD = 4
_TELLING_START = 16  # of a token that was cut short


def _any_of(words: str) -> re.Pattern[str]:
    return re.compile("|".join(words.split()))


# The words of a name. `token` and `key` have many meanings in machine learning.
_PASSWORD = re.compile(r"\w*pass(word|wd|phrase)s?")
_CREDENTIAL = _any_of(
    r"\w*secrets? \w*(api|access|private|account)keys? \w*credentials? creds authorization cookie"
    " jwt bearer webhook"
)
_MAYBE_A_CREDENTIAL = _any_of(r"\w*tokens? keys? auth pass pwd pw pat sig signature sas")
_OF_A_KEY = _any_of("api access private account auth client license master signing subscription")
_OF_A_MODEL = _any_of(
    "pad padding eos bos unk sep cls mask special start end stop eot eod image audio video next"
    " prefix suffix max min num per sort cache text label input output target data dataset metric"
    " monitor state model feature column field group split primary partition prompt public forward"
)
_ABOUT_ONE = _any_of(
    "path file dir folder name names type kind mode method format env var ids len length size dim"
    " count limit budget ratio rate region endpoint host port user username store backend provider"
)
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")

_SWITCH = _any_of("true false none null yes auto enabled disabled default required optional")
_NUMBER = re.compile(r"[-+]?(\d{1,15}|\d*\.\d+)([eE][-+]?\d+)?")
_STAND_IN = re.compile(
    r"<[\w|/ .▁-]*>|\[[\w ]*\]|\$[A-Z_]+|\W{1,3}|[\w-]{0,8}\*{3,}\w{0,4}|%\(?\w*\)?s"
    r"|[$a-z_-]{0,8}(\{[\w.-]*\}[a-z_:-]{0,8})+"
)
_PATH = re.compile(r"(~|\.{0,2}|<[\w ]+>)/.*|.*\.(json|ya?ml|toml|txt|pem|key|py|sh|csv)")
_BASE64 = re.compile(r"(?=.*\d)(?=.*[a-z])(?=.*[A-Z].*[A-Z].*[A-Z].*[A-Z])[A-Za-z0-9+/=]{20,}")
_SERIAL = re.compile(r"(?=.*\d)[\w+/=.-]{12,}")
_PLAIN_PART = re.compile(r"([A-Z]?[a-z]{1,15}|[A-Z]{1,15})(\d{1,3}|([A-Z][a-z]{2,15})*)|\d{0,4}")

_HINT = re.compile(rb"token|secret|pass|pw|key|auth|cred|sig|cookie|jwt|webhook|pat\b|sas\b")
# From within a name to its end. What follows is only looked at, as it may hold another name.
_NAMED = re.compile(
    r"[\w-]{1,48}+(?=(?P<link>\\?[\"']?(?:[ \t]{0,8}[=:,][ \t]{0,8}| {1,8}))"
    r"(?:\\?(?P<quote>[\"'])(?P<quoted>(?![\s,])"
    r"(?:\\.|(?!(?P=quote))[^\n\\]){1,4096}?)\\?(?P=quote)"
    r"|(?P<bare>[^\s\"'\\,;<>()\[\]{}]{1,4096})))"
)
_EXPRESSION = re.compile(r"(os|args|self|cfg|config|settings)[.\[][\w\"']|[a-z_.]+\([\"')]")
_START_OF_NAME = re.compile(r"[\w.-]*$")
_LOGIN = re.compile(
    r"://(?P<user>[^\s/:@\"']{0,256})"
    r"(?::(?P<password>[^\s/\"]{1,1024}|(?!\d+/)[^\s@\"']{1,256}))?@(?=[\w\[/])"
)
_SCHEME = re.compile(r"(?:Bearer|bearer|Basic|ion: [Tt]oken) +([\w.~+/=-]{8,})")
# What each kind of token starts with, and the rest of it.
_TOKENS = {
    "hf_ api_org_ ghp_ gho_ ghu_ ghs_ ghr_ npm_ gsk_ r8_": r"[A-Za-z0-9]{30,}",
    "github_pat_ glpat- wandb_v1_ pypi-Ag ya29. AIza nvapi- dckr_pat_ sk_live_": r"[\w-]{20,}",
    "sk-": r"(?=[\w-]{0,64}?[A-Za-z0-9]{20})[\w-]{20,}",
    "xoxa- xoxb- xoxp- xoxs-": r"[\w-]{10,}",
    "AKIA ASIA": r"[A-Z0-9]{16}\b",
    "dapi": r"[0-9a-f]{32}",
    "eyJ": r"[\w-]{8,2048}+\.eyJ[\w-]{8,}\.[\w-]*",
    "hooks.slack.com/services/ discord.com/api/webhooks/": r"[\w/-]{20,}",
}
_SHAPES = {
    start: re.compile(rf"{re.escape(start)}(?<![A-Za-z0-9]{re.escape(start)}){rest}")
    for starts, rest in _TOKENS.items()
    for start in starts.split()
}
PRIVATE_KEY = re.compile(
    r"-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----"
    r"(?:(?P<whole>(?s:.){0,16384}?-----END [A-Z ]*-----)|(?:\s+[\w+/=]{16,}|\r?\n[\w+/=]+$)*)",
    re.MULTILINE,
)


def is_plain(value: str) -> bool:
    """Whether it reads as a name that a person chose, such as `input_ids` or `val/top1`."""
    has_a_serial = len(value) >= 12 and sum(map(str.isdigit, value)) >= 3
    return not has_a_serial and all(map(_PLAIN_PART.fullmatch, re.split(r"[\s_./:-]", value)))


def is_distinctive(value: str) -> bool:
    """Whether it is the secret wherever it stands. `postgres` may be a password, and much else."""
    return len(value) >= SHORTEST and not re.fullmatch(r"[a-z]{,12}|[A-Z][a-z]{,11}", value)


def is_secret(name: str, value: str) -> bool:
    """Whether the value of this variable, flag or key is one."""
    last = name.rpartition(".")[2]
    words = [word.lower() for word in _WORD.findall(last)]
    if not words or _ABOUT_ONE.fullmatch(words[-1]) or _stands_for_none(value):
        return False
    is_variable = last.isupper()
    if any(map(_PASSWORD.fullmatch, words)) or (is_variable and words[-1] in ("pass", "pwd", "pw")):
        return len(value) >= _SHORTEST_PASSWORD
    if len(value) < SHORTEST or "://" in value:  # of an address, only a part is secret
        return "webhook" in words and "://" in value
    if any(map(_CREDENTIAL.fullmatch, words)) or any(
        word in ("key", "keys", "token") and _OF_A_KEY.fullmatch(before)
        for before, word in pairwise(words)
    ):
        return True
    if not any(map(_MAYBE_A_CREDENTIAL.fullmatch, words)):
        return False
    if _NUMBER.fullmatch(value):
        return words[-1] in ("token", "key") and value.isdigit() and len(value) >= 12
    if any(map(_OF_A_MODEL.fullmatch, words)):
        return bool(_SERIAL.fullmatch(value)) and not is_plain(value)
    if words[-1].endswith("token") or (is_variable and {"key", "token"} & set(words)):
        return True
    return " " not in value and not is_plain(value)


def _stands_for_none(value: str) -> bool:
    is_path = _PATH.fullmatch(value) and not _BASE64.fullmatch(value)
    return bool(is_path or _SWITCH.fullmatch(value.lower()) or _STAND_IN.fullmatch(value))


def spans_in(text: str, reading: Reading = "text") -> Iterator[Span]:
    """Where the text itself shows that it holds a secret. They may overlap."""
    yield from (found.span() for found in PRIVATE_KEY.finditer(text))
    for start, shape in _SHAPES.items():
        if start in text:
            yield from (found.span() for found in shape.finditer(text))
    for found in _SCHEME.finditer(text):
        if not is_plain(found[1]):
            yield found.span(1)
    for found in _LOGIN.finditer(text):
        if len(user := found["user"]) >= SHORTEST and not (is_plain(user) or "{" in user):
            yield found.span("user")
        if found["password"] and not _STAND_IN.fullmatch(found["password"]):
            yield found.span("password")
    # A search for words in any case takes several times as long.
    lowered = text.encode("ascii", "replace").lower()
    hints = (hint.start() for hint in _HINT.finditer(lowered))
    for found in filter(None, (_NAMED.match(text, start) for start in hints)):
        is_literal = reading == "text" or found["quoted"]
        if is_literal and (span := _value_of(found, reading)):
            yield span


def _value_of(found: re.Match[str], reading: Reading) -> Span | None:
    before = found.string[max(0, found.start() - 64) : found.start()]
    opening, start_of_name = _START_OF_NAME.split(before)[0], _START_OF_NAME.findall(before)[0]
    name, link = start_of_name + found[0], found["link"].strip("\\\"' \t")
    start = found.start(part := "quoted" if found["quoted"] else "bare")
    value, is_flag = found[part], name.startswith("-")
    if in_query := opening.endswith(("?", "&", "&amp;")) and link == "=":
        value = re.split("[&#]", value)[0]
    if link in ("", ",") and (not is_flag or value.startswith("-")):
        return None
    if link == ":" and not name.isupper() and value.rstrip(".:").isalpha() and is_plain(value):
        return None  # a sentence, such as "Invalid token: expired"
    if found["bare"] and _EXPRESSION.match(found.string, start):
        return None  # a traceback shows code
    if reading == "code" and not _PASSWORD.search(name.lower()) and _is_a_name(value):
        return None  # such as CONFIG_KEY = "hyper_parameters"
    if in_query and name.lower().endswith(("sig", "signature")):
        name = "secret"
    return (start, start + len(value)) if is_secret(name, value) else None


def _is_a_name(value: str) -> bool:
    return is_plain(value) or " " in value or (not any(map(str.isdigit, value)) and len(value) < 20)


def pattern_of(secret: str) -> str:
    """It however a program may have printed it: escaped, in base64, line by line, or cut short."""
    lines = [line for line in map(str.strip, secret.splitlines()) if len(line) >= _TELLING_START]
    forms = dict.fromkeys([secret, unquote(secret), *lines])
    patterns = ["".join(map(_escaped_anyhow, re.findall(r"(?s)\\+|.", form))) for form in forms]
    if len(secret) < SHORTEST:
        return rf"(?<![\w.])(?:{'|'.join(patterns)})(?!\w|\.\w)"
    if len(secret) > _TELLING_START and re.fullmatch(r"[\w+/=.-]+", secret):
        patterns.append(rf"{re.escape(secret[:_TELLING_START])}[\w+/=-]*")
    raw = secret.encode(errors="surrogateescape")
    for skipped in range(3):  # base64 takes three bytes at a time, from wherever it began
        whole = raw[skipped:][: (len(raw) - skipped) // 3 * 3]
        patterns.append(re.escape(b64encode(whole).decode()))
    return "|".join(patterns)


def _escaped_anyhow(character: str) -> str:
    """For JSON, Python, a shell, a URL, HTML or LaTeX."""
    if character.isascii() and character.isalnum():
        return character
    if character.startswith("\\"):  # a run as one, or a search could take for ever
        return rf"(?:%5[Cc]|\\textbackslash\{{\}}|\\){{1,{8 * len(character)}}}"
    code, raw = ord(character), character.encode(errors="surrogateescape")
    units = character.encode("utf-16-be", "surrogatepass").hex()
    codes = [
        "".join(f"%(?:25)?{byte:02x}" for byte in raw),
        "".join(rf"\\{{1,4}}x{byte:02x}" for byte in raw),
        "".join(rf"\\{{1,4}}u{units[at : at + 4]}" for at in range(0, len(units), 4)),
        rf"\\{{1,4}}(?:U{code:08x}|x{code:02x})",
        f"&#(?:0*{code}|x0*{code:x});",
    ]
    named = {" ": "+", "\n": r"\n", "\t": r"\t", "'": "'\"'\"'"}.get(character, character)
    words = dict.fromkeys([html.escape(character), named])
    latex = [r"\\text[a-z]+(?:\{\})?"] if character in "^~<>|" else []
    forms = [*map(re.escape, words), *latex, rf"\\{{0,4}}{re.escape(character)}"]
    return f"(?:(?i:{'|'.join(codes)})|{'|'.join(forms)})"
