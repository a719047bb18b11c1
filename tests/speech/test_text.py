import pytest

files = pytest.importorskip("pathsum.speech.text.files", exc_type=ImportError)

WORDS = "“proszę usiąść, 5 €”\r\nżle"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_utf8_and_a_byte_order_mark_need_no_name(tmp_path, encoding):
    (tmp_path / "a.txt").write_bytes((WORDS + "\x1a").encode(encoding))
    assert files.read_text(tmp_path / "a.txt", None) == WORDS


@pytest.mark.parametrize(
    ("encoding", "byte"), [("cp1250", "93"), ("utf-16-le", "[0-9A-F]+"), ("utf-16-be", "[0-9A-F]+")]
)
def test_any_other_encoding_is_asked_for(tmp_path, encoding, byte):
    (tmp_path / "a.txt").write_bytes(WORDS.encode(encoding))
    with pytest.raises(ValueError, match=rf"a\.txt, line \d: the byte 0x{byte} is not text.*--encoding"):
        files.read_text(tmp_path / "a.txt", None)
    assert files.read_text(tmp_path / "a.txt", encoding) == WORDS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("señor\n".encode() + b"est\xe1", "line 2: the byte 0xE1"),
        (b"a\n" * (1 << 20) + b"\xff", "line 1048577: the byte 0xFF"),
        (b"one\rtwo\r\x1b[31m", r"line 3: is not plain text: it holds the character U\+001B"),
        (b"fLaC\0\0\0\x22\x10\0\x10\0", "line 1: the byte 0x00"),
        (rb"{\rtf1\ansi Hello}", "RTF"),
        (b"a " * (9 << 20), "larger than a transcript may be"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_a_transcript_is_named(tmp_path, content, message):
    (tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(ValueError, match=rf"a\.txt.*{message}"):
        files.read_text(tmp_path / "a.txt", None)
