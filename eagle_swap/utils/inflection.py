"""The article and the plural of English nouns. One table of plurals generates spellings and recognizes them."""

from __future__ import annotations

import re
from collections.abc import Collection

_IRREGULAR_PLURALS = {
    "child": "children",
    "foot": "feet",
    "goose": "geese",
    "man": "men",
    "mouse": "mice",
    "person": "people",
    "tooth": "teeth",
    "woman": "women",
}
# The first pattern that matches applies. The first one leaves a name that is already plural unchanged.
_PLURAL_RULES = (
    (r"(?<=[^su])s$", "s"),
    (r"(s|x|z|ch|sh|ato)$", r"\1es"),
    (r"(?<=[^aeiou])y$", "ies"),
    (r"(?<=i)fe$|(?<=[lar])f$", "ves"),
    (r"$", "s"),
)


def add_indefinite_article(name: str) -> str:
    """Return `name` after "a", or after "an" if its first letter is a vowel."""
    return f"{'an' if name[0].lower() in 'aeiou' else 'a'} {name}"


def pluralize_name(name: str) -> str:
    """Return the English plural of the lowercase `name`, by its last word."""
    modifiers, separator, head_noun = name.rpartition(" ")
    if head_noun in _IRREGULAR_PLURALS:
        return modifiers + separator + _IRREGULAR_PLURALS[head_noun]
    pattern, suffix = next(rule for rule in _PLURAL_RULES if re.search(rule[0], name))
    return re.sub(pattern, suffix, name, count=1)


def build_singular_table(names: Collection[str]) -> dict[str, str]:
    """Map each of the lowercase `names`, and each spelling of its plural, to that name. A name maps to itself."""
    table = {plural: name for name in names for plural in _list_variant_plurals(name)}
    table.update({pluralize_name(name): name for name in names})
    return table | {name: name for name in names}


def _list_variant_plurals(name: str) -> list[str]:
    """Return the plurals that occur besides `pluralize_name`: "persons", "buffaloes", "thieves" and "policemen"."""
    plurals = [f"{name}s"]
    if name.endswith(("o", "s")):
        plurals.append(f"{name}es")
    if name.endswith("f"):
        plurals.append(f"{name[:-1]}ves")
    return plurals + [
        name.removesuffix(singular) + plural
        for singular, plural in _IRREGULAR_PLURALS.items()
        if name.endswith(singular)
    ]
