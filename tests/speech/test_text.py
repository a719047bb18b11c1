import pytest

text = pytest.importorskip("pathsum.speech.text", exc_type=ImportError)

WORDS = "“Señor, it’s 5 €”\r\nestá"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_every_encoding_gives_the_same_words(tmp_path, encoding):
    (tmp_path / "a.txt").write_bytes((WORDS + "\x1a").encode(encoding))
    assert text.read_text(tmp_path / "a.txt") == WORDS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "holds no words"),
        (b"\xef\xbb\xbf \r\n", "holds no words"),
        ("señor\n".encode() + b"est\xe1", "line 2: is not text in utf-8"),
        ("one\nдва слова".encode("cp1251"), "line 2: is not text in utf-8"),
        (b"one\rtwo\r\x1b[31m", r"line 3: is not plain text: it holds the character U\+001B"),
        (b"fLaC\0\0\0\x22\x10\0\x10\0", "line 1: is not"),
        (b"1\n00:00:01,000 --> 00:00:02,000\nHello", "holds subtitles"),
        (rb"{\rtf1\ansi Hello}", "RTF"),
        (b"a " * (9 << 20), "larger than a transcript may be"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_a_transcript_is_named(tmp_path, content, message):
    (tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(ValueError, match=rf"a\.txt.*{message}"):
        text.read_text(tmp_path / "a.txt")
