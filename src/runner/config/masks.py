"""A config's secrets, as a run stores them: a mask says where the value can be read again.

`<secret:HF_TOKEN>` stands for that environment variable, and `<secret:model.token>` for that key.
"""

import os
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from ...utils import secrets
from ...utils.errors import Refused
from ...utils.project import PACKAGE
from ...utils.trees import leaves, tree_map

Config = dict[str, Any]
MASK = re.compile(r"<secret:([^<>]+)>")
SHORTEST_VALUE = 5  # characters. A shorter one, or a word, may equal a password by chance


def masked(config: Config) -> Config:
    sources = find(config)

    def mask(key: str, value: Any) -> Any:
        text = str(value)
        if text in sources and (key.startswith("vars.") or text in _held_by(key, text, sources)):
            return f"<secret:{sources[text]}>"
        for secret in sorted(sources, key=len, reverse=True):
            if secret in text and _may_stand_inside(secret, text):
                text = text.replace(secret, f"<secret:{sources[secret]}>")
        return value if text == str(value) else text

    return _mapped(config, mask)


def find(config: Config) -> dict[str, str]:
    """Each secret, with its source. From now on, they are also taken out of what is printed."""
    values, exported = _leaves(config), secrets.of_environment()
    of_vars = {value: key for key, value in values if key.startswith("vars.")}
    sources: dict[str, str] = {}
    for key, value in values:
        for secret in _held_by(key, str(value), exported):
            source = _variable_with(secret) or of_vars.get(secret, key)
            sources.setdefault(secret, source)
            secrets.remember(secret)
    return sources


def _held_by(key: str, text: str, known: Collection[str]) -> set[str]:
    if MASK.search(text):
        return set()
    is_known = text in known and len(text) >= SHORTEST_VALUE and not text.isalpha()
    if is_known or secrets.is_secret(key, text):
        return {text}
    return secrets.inside(text) | {s for s in known if s in text and secrets.is_distinctive(s)}


def _variable_with(secret: str) -> str | None:
    names = sorted(name for name, value in os.environ.items() if value.strip() == secret)
    named_so = [name for name in names if secrets.is_secret(name, secret)]
    return next(iter(named_so or (names if secrets.is_distinctive(secret) else [])), None)


def _may_stand_inside(secret: str, text: str) -> bool:
    return secrets.is_distinctive(secret) or secret in secrets.inside(text)


def revealed(config: Config, todays: Callable[[], Config] = dict) -> Config:
    """With the secrets that the environment has, or else the config that conf/ gives today."""

    def read(source: str) -> Any:
        value = os.environ.get(source) or os.environ.get(variable_for(source))
        value = value or dict(_leaves(todays())).get(source)
        return None if "${" in str(value) else value

    def reveal(key: str, value: Any) -> Any:
        for source in MASK.findall(value) if isinstance(value, str) else ():
            if (secret := read(source)) is not None:
                if source == key and secrets.inside(str(secret)):  # a whole URL, say
                    return secret
                value = value.replace(f"<secret:{source}>", str(secret))
        return value

    return _mapped(config, reveal)


def variable_for(key: str) -> str:
    """The variable that stands in for a key, where there is no command line."""
    return re.sub(r"\W", "_", f"{PACKAGE}_{key}").upper()


def refuse_masks(config: Mapping[str, Any]) -> None:
    for key, value in _leaves({name: part for name, part in config.items() if name != "vars"}):
        if found := MASK.search(str(value)):
            variable = found[1] if found[1].isidentifier() else variable_for(found[1])
            raise Refused(
                f"{key} held a secret, so the run has not stored it. Give {key}=... again, or "
                f"export {variable}."
            )


def without_secrets(config: Config) -> Config:
    """To compare two configs by. A new token, or one from another source, is no change."""
    return _mapped(masked(config), lambda _, v: MASK.sub("<secret>", v) if type(v) is str else v)


def _leaves(config: Config) -> list[tuple[str, Any]]:
    return [(key, value) for key, value in leaves(config).items() if type(value) in (str, int)]


def _mapped(config: Config, change: Callable[[str, Any], Any]) -> Any:
    return tree_map(lambda k, v: change(k, v) if type(v) in (str, int) else v, config)
