"""Language codes. Users write de, video tracks ger, and MMS's adapters deu."""

import re

import langcodes


def language_of(code: str) -> str | None:
    """One name for all the codes of a language, whatever region or script follows. None if it is no code."""
    primary = re.split("[-_]", code)[0]
    return langcodes.standardize_tag(primary, macro=True) if langcodes.tag_is_valid(primary) else None


def matching(wanted: str, codes: list[str]) -> list[str]:
    """The code itself if it is listed, and otherwise those of its language."""
    exact, language = [code for code in codes if code.lower() == wanted.lower()], language_of(wanted)
    return exact or [code for code in codes if language and language_of(code) == language]


def may_be_english(code: str | None) -> bool:
    return code is None or bool(matching(code, ["en"]))
