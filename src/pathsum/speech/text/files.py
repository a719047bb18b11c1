"""Reading a transcript or a manifest as text."""

import re
from pathlib import Path

from pathsum._core import errors, reading

MAX_TRANSCRIPT_SIZE = 16 << 20
TEXT_ENDINGS = (".txt", ".lab", ".srt", ".vtt", ".textgrid")
CONTROL = re.compile(r"[\x00-\x08\x0e-\x1f\x7f-\x84\x86-\x9f]")
_DOCUMENT = re.compile(rb"PK\x03\x04|\xd0\xcf\x11\xe0|%PDF-|ooBinaryFile")
_MARKUP = re.compile(r"\s*(\{\\rtf|<\?xml|<!doctype|<html|\[Script Info\])", re.IGNORECASE)


def is_file_name(text: str) -> bool:
    """Whether a string that could be words, or the name of their file, is the name."""
    return len(text) < 1024 and len(text.split()) == 1 and text.strip().lower().endswith(TEXT_ENDINGS)


def read_text(path: Path, encoding: str | None, kind: str = "transcript", max_size: int = MAX_TRANSCRIPT_SIZE) -> str:
    blocks, size = [], 0
    with path.open("rb") as file:
        try:
            if _DOCUMENT.match(file.peek(16)):
                raise ValueError(f"is a Word, Excel, PDF or binary Praat file, or an archive: save the {kind} as text")
            for block in reading.decode(file, encoding):
                blocks.append(block)
                if max(size := size + len(block), path.stat().st_size) > max_size:
                    raise ValueError(f"is larger than a {kind} may be ({max_size >> 20} MB)")
        except ValueError as error:
            raise errors.in_file(path, error) from None
    text = "".join(blocks)
    if control := CONTROL.search(text):
        line = reading.line_number(text, control.start())
        raise ValueError(f"{path}, line {line}: is not plain text: it holds the character U+{ord(control[0]):04X}")
    if _MARKUP.match(text):
        raise ValueError(f"{path}: is RTF, XML, HTML or ASS: save the {kind} as plain text")
    return text
