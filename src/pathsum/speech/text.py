"""Reading a transcript, however it was saved."""

import codecs
import re
from pathlib import Path

from pathsum.speech import subtitles

MAX_BYTES = 16 << 20

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
CONTROL = re.compile(r"[\x00-\x08\x0e-\x1f\x7f-\x84\x86-\x9f]")
_DOCUMENT = re.compile(r"\s*(\{\\rtf|%PDF-|<\?xml|<!doctype|<html|\[Script Info\]|File type = .ooText)", re.IGNORECASE)


def _encoding(data: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    even, odd = data[::2].count(0), data[1::2].count(0)
    if max(even, odd) > 4 * min(even, odd) and max(even, odd) > len(data) / 40 and len(data) % 2 == 0:
        return "utf-16-be" if even > odd else "utf-16-le"
    # Windows-1252 almost never forms a UTF-8 sequence, and Western text is mostly ASCII.
    as_utf8 = data.decode("utf-8", "ignore")
    return "cp1252" if as_utf8.isascii() and not re.search(rb"[\xc0-\xff]{4}", data) else "utf-8"


def _line_of(before: str) -> int:
    return len((before + ".").splitlines())


def decoded(path: Path, most_bytes: int = MAX_BYTES, kind: str = "transcript") -> str:
    """The text of a file in UTF-8, UTF-16, UTF-32 or Windows-1252."""
    with path.open("rb") as file:
        data = file.read(most_bytes + 1)
    if len(data) > most_bytes:
        raise ValueError(f"{path}: is larger than a {kind} may be ({most_bytes >> 20} MB)")
    if data.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0")):
        raise ValueError(f"{path}: is a Word or Excel file, or an archive; save the {kind} as text in UTF-8")
    encoding = _encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = _line_of(data[: error.start].decode(encoding, "replace"))
        raise ValueError(f"{path}, line {line}: is not text in {encoding}; save the {kind} as UTF-8") from None
    # Joined files hold a byte-order mark each, and DOS ended a file with Ctrl-Z.
    text = text.replace("\ufeff", "").rstrip("\x1a")
    if control := CONTROL.search(text):
        line = _line_of(text[: control.start()])
        raise ValueError(f"{path}, line {line}: is not plain text: it holds the character U+{ord(control[0]):04X}")
    if _DOCUMENT.match(text):
        raise ValueError(f"{path}: is RTF, PDF, XML, HTML, ASS or a TextGrid; save the {kind} as plain text")
    return text


def read_text(path: Path) -> str:
    """A file of words alone."""
    text = decoded(path)
    if subtitles.kind_of(text):
        raise ValueError(f"{path}: holds subtitles; save the words alone, as plain text")
    if not text.split():
        raise ValueError(f"{path}: holds no words")
    return text
