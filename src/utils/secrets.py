"""Keeps passwords, tokens and keys out of all that a run writes, prints or sends.

A value is a secret if it stands under such a name, in the config, the environment or a file, or if
it has the shape of a well-known token.
"""

import os
import re
from functools import cache
from pathlib import PurePath

REDACTED = "REDACTED"
SHORTEST = 8  # characters. A shorter secret is not searched for: it would match by chance

_NAME = re.compile(
    r"(^|_)(password|passwd|passphrase|secret|credentials?|authorization|apikey"
    r"|(api|access|secret|private|account|client|license|wandb|openai|anthropic|hf)_keys?"
    r"|(db|mysql|pg|redis|smtp|user|admin)_(pass|pwd))$"
)
_TOKEN_NAME = re.compile(r"(^|(^|_)(access|api|auth|bearer|hf|hub|refresh|session)_)token$")
_NO_TOKEN = re.compile(r".*[\s<>\[\]].*|[a-z]+_token")  # a tokenizer's <eos>, [PAD] or cls_token
# A path only says where the secret is. A key may begin with a slash too, but is longer.
_PATH = re.compile(r"(~|\.|\.\.)?/(?![A-Za-z0-9+/]{39}$)[\w./ -]*|.*\.(json|pem|ya?ml|txt)")
_NUMBER = re.compile(r"-?(\d{1,4}|\d*\.\d+(e-?\d+)?)")
_SHAPES = re.compile(
    r"(?<![\w-])(?:hf_[A-Za-z0-9]{30,}|wandb_v1_[\w-]{40,}|gh[pousr]_\w{36,}|github_pat_\w{50,}"
    r"|glpat-[\w-]{20,}|sk-[\w-]{32,}|AKIA[A-Z0-9]{16})"
)
_IN_URL = re.compile(r"://[^\s/:@<]*:(?!\d+/)([^\s/@$<{][^\s@]*)@")
_AFTER_WORDS = re.compile(
    r"""(?:Bearer +|wandb[. ]login[ ("']+(?:key=["'])?|://(?=\w+@))([\w.+/=-]{20,})"""
)
_ENDING = (
    r"(?i)(?P<name>token|key|secret|pass(?:word|wd|phrase)|credentials?|authorization|_pass|_pwd)"
)
_DEFAULT = re.compile(  # of an environment variable
    r"""(?:environ\.(?:get|setdefault)\(["']|getenv\(["']|oc\.env:)(?P<name>\w+)["']?, *["']?"""
    r"""(?P<value>[^\s"'(){}]+)(?P<end>["'}])"""
)
_QUOTED = re.compile(
    _ENDING + r"""["']?\]?(?:: str)? *[:=] *["']+(?P<value>[^"'\n]+)(?P<end>["'])"""
)
_BARE = re.compile(_ENDING + r"""(?:=|: *)(?P<value>[^\s"',;&{}\[\]]+)(?P<end>)""")
_NO_VALUES = ("null", "true", "false", "???", REDACTED)

_of_configs: set[str] = set()  # global, because every line of output is searched for them


def is_secret(name: str, value: str) -> bool:
    """For a key, a variable or an argument. `max_tokens` and `eos_token` hold none."""
    if not value or value.lower() in _NO_VALUES or value == REDACTED or value.startswith("<secret"):
        return False
    shortest = _shortest_under(name)
    if shortest is None or len(value) < shortest:
        return False
    if _PATH.fullmatch(value) or _NUMBER.fullmatch(value):
        return False
    return shortest == 1 or not _NO_TOKEN.fullmatch(value)


@cache
def _shortest_under(name: str) -> int | None:
    """How long a value must be, to count as a secret under this name. None if none does."""
    last = re.sub(r"(\.\d+)+$", "", name).rpartition(".")[2]  # a list's items have its name
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", last).lower()
    if _NAME.search(words) or words.endswith("password"):
        return 1
    if _TOKEN_NAME.search(words):
        return SHORTEST
    return 16 if words.endswith("_token") else None  # longer than any of a tokenizer's


def inside(text: str) -> set[str]:
    """The secrets that their shape gives away, or a name in front, as in "user=a password=b"."""
    found = set(_IN_URL.findall(text)) if "://" in text else set()
    found |= {each["value"] for each in _BARE.finditer(text) if _assigns_one(each)}
    return (found | _by_shape(text)) - {REDACTED}


def _by_shape(text: str) -> set[str]:
    return {*_SHAPES.findall(text), *_AFTER_WORDS.findall(text)}


def of_environment() -> set[str]:
    named = ((name, os.environ[name].strip()) for name in os.environ if _shortest_under(name))
    return {value for name, value in named if is_secret(name, value)}


def is_distinctive(secret: str) -> bool:
    """Whether it can be searched for. A password such as "postgres" is an ordinary word too."""
    is_word = secret.isalpha() and secret.islower() and len(secret) < 2 * SHORTEST
    return len(secret) >= SHORTEST and not is_word


def remember(secret: str) -> None:
    if is_distinctive(secret):
        _of_configs.add(secret)


def known() -> set[str]:
    return _of_configs | set(filter(is_distinctive, of_environment()))


def redact(text: str) -> str:
    """For output, which may show a secret of any source, as in "WANDB_API_KEY=..."."""
    shown = (each for each in inside(text) if is_distinctive(each))
    return _without({each for each in shown if not (each.isalpha() and len(each) < 16)}, text)


def without_known(text: str) -> str:
    """For users' data, which may be about passwords."""
    for secret in known():
        text = text.replace(secret, REDACTED)
    return text


def _without(further: set[str], text: str) -> str:
    for secret in sorted(known() | further, key=len, reverse=True):
        text = text.replace(secret, REDACTED)
    return _IN_URL.sub(lambda url: url[0].replace(f":{url[1]}@", f":{REDACTED}@"), text)


def redact_file(text: str, name: str | PurePath) -> str:
    """Also takes out what the file assigns to a secret's name. In Python, that needs quotes."""
    text = _without(_by_shape(text), text)
    for assignment in (_DEFAULT, _QUOTED, *[_BARE] * (not str(name).endswith(".py"))):
        text = assignment.sub(_without_value, text)
    return text


def _assigns_one(assignment: re.Match) -> bool:
    before = assignment.string[max(assignment.start() - 60, 0) : assignment.end("name")]
    name, value = re.split(r"[^\w-]", before)[-1], assignment["value"]
    is_a_variable = value.startswith(("$", "{", "`"))
    return is_secret(name, value) and not (is_a_variable or value == "Bearer")


def _without_value(assignment: re.Match) -> str:
    # In print("secret:", name, "bits"), the first quote closes a string.
    is_code = re.match(r"[,)\]}]|\s|\.format", assignment["value"])
    if is_code or len(assignment["value"]) < 4 or not _assigns_one(assignment):
        return assignment[0]
    name = assignment.string[assignment.start() : assignment.start("value")]
    return name + REDACTED + assignment["end"]
