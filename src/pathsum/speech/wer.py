"""The word error rate against a reference."""

from collections.abc import Sequence
from pathlib import Path

from rapidfuzz.distance import Levenshtein

from pathsum.speech.text import subtitles, textgrid
from pathsum.speech.text.files import read_text
from pathsum.speech.text.tokenize import spoken_parts


def plain_words(text: str) -> list[str]:
    """Letter case and punctuation do not count."""
    return spoken_parts(text.casefold())


def word_errors(reference: Sequence[str], words: Sequence[str]) -> int:
    return Levenshtein.distance(reference, words)


def read_references(path: Path, names: Sequence[str], encoding: str | None = None) -> list[list[str]]:
    """Lines of a recording's name and its words. For one recording, the words alone will do."""
    text, found = read_text(path, encoding), {}
    if subtitles.kind_of(text) or textgrid.is_textgrid(text):
        raise ValueError(f"{path}: holds subtitles or a TextGrid: save the words alone, as plain text")
    if not text.split():
        raise ValueError(f"{path}: holds no words")
    lines = [(number, line.split()) for number, line in enumerate(text.splitlines(), 1) if line.strip()]
    wanted = set(names)
    for number, (name, *words) in lines:
        if name in wanted and name in found:
            raise ValueError(f"{path}, line {number}: is the second line for {name}")
        found[name] = plain_words(" ".join(words))
    # Lines that each begin with a word holding a digit are some corpus's list, not one recording's text.
    is_list = all(
        any(map(str.isdigit, name)) and any(map(str.isalpha, "".join(words))) for name, words in found.items()
    )
    if len(names) == 1 and not found.get(names[0]) and not (is_list and len(lines) > 1):
        found = {names[0]: plain_words(text)}
    for name in names:
        if name not in found:
            raise ValueError(f"{path}: has no line for {name}: each line must be a recording's name, then its words")
    if not any(found[name] for name in names):
        raise ValueError(f"{path}: holds no words for these recordings")
    return [found[name] for name in names]
