"""The broad kind of sound with which a spelling or a phone begins and ends. It is a guess, which need not be right."""

import enum
import functools
import re

from anyascii import anyascii


class Sound(enum.IntEnum):
    VOWEL = 0
    APPROXIMANT = 1
    NASAL = 2
    STOP = 3
    SIBILANT = 4
    FRICATIVE = 5
    UNKNOWN = 6


def _patterns(form: str, **kinds: str) -> re.Pattern[str]:
    return re.compile(form.format("|".join(f"(?P<{kind}>{letters})" for kind, letters in kinds.items())))


_FIRST = _patterns(
    "^(?:{})", FRICATIVE="[tdp]h|[fvh]", SIBILANT="[szx]|c[eiy]", STOP="[bdgptkcq]|jh", NASAL="[mn]",
    APPROXIMANT="[lrwyj]", VOWEL="[aeiou]",
)  # fmt: skip
_LAST = _patterns(
    "(?:{})$", FRICATIVE="[tdph]h|[fv]", SIBILANT="[szcj]h|[szx]", NASAL="[mn]|ng", STOP="[bdgptkcq]",
    APPROXIMANT="[lr]", VOWEL="[aeiouywj]h?",
)  # fmt: skip
_IPA = str.maketrans({"ð": "dh", "ʔ": "t", "ç": "sh"})  # noqa: RUF001
_ENGLISH = [
    (re.compile(written), said)
    for written, said in (
        ("^[kg]n", "n"), ("^j", "jh"), ("^on(?=c?e$)", "wun"), ("[cg]e$", "s"), ("(?<=[iu])gh$", ""),
        ("([aeiouy][^aeiou]{1,3})e$", r"\1"),
    )
]  # fmt: skip


def _kind(found: re.Match[str] | None) -> int:
    return int(Sound[found.lastgroup] if found and found.lastgroup else Sound.UNKNOWN)


@functools.lru_cache(1 << 16)
def outer_sounds(text: str, is_english: bool = False) -> tuple[int, int]:
    """The first and the last `Sound` of a word in any script, or of a phone in IPA or ARPAbet."""
    letters = re.sub("[^a-z0-9]", "", anyascii(text.translate(_IPA)).lower())
    for written, said in _ENGLISH if is_english else ():
        letters = written.sub(said, letters)
    first, last = _FIRST.match(letters), _LAST.search(re.sub(r"(?<=[a-z])\d$", "", letters)[-2:])
    return _kind(first), _kind(last)
