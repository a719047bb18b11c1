"""Listing a corpus, from files as people save them."""

import json
from pathlib import Path

import pytest

sources = pytest.importorskip("pathsum.speech.corpus.sources", exc_type=ImportError)

TABLE = 'audio,text,offset,duration\nx/a.wav,"Señor, say ""hi""",1.5,2\nb.wav,fine,,9\n'
ITEMS = [("a-00001500", "x/a.wav", 'Señor, say "hi"', 1.5, 3.5), ("b", "b.wav", "fine", 0, None)]
OBJECTS = [
    json.dumps({"audio_filepath": "x/a.wav", "text": 'Señor, say "hi"', "offset": 1.5, "duration": 2}),
    json.dumps({"Audio": "b.wav", "Transcript": "fine", "duration": 9, "offset": None}),
]


@pytest.fixture
def listed(tmp_path):
    def read(contents, source=".", encoding=None):
        for name, content in contents.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return [
            entry.cause.replace(f"{tmp_path}/", "")
            if isinstance(entry, tuple)
            else (
                entry.name,
                str(entry.audio.relative_to(tmp_path)),
                getattr(entry.text, "name", entry.text),
                entry.start,
                entry.end,
            )
            for entry in sources.read(tmp_path / source, tmp_path / "out", None, encoding).entries
        ]

    return read


@pytest.mark.parametrize(
    "content",
    [
        TABLE,
        TABLE.replace("\n", "\r\n").encode("utf-8-sig"),
        TABLE.replace("\n", "\r").encode("utf-16"),
        "My corpus,,,\n,,,\n" + TABLE.replace("audio,text", "Audio File, TEXT ").replace("\nb", "\n,,,\n\nb"),
        'sep=;\naudio;text;start;end\nx\\a.wav;"Señor, say ""hi""";1,5;0:03,500\nb.wav;fine\n',
        'path\tsentence\toffset\tduration\nx/a.wav\tSeñor, say "hi"\t1.5\t2\nb.wav\tfine\t\t\n',
        "\ufeff" + "\r\n\r\n".join(OBJECTS),
        f"[{','.join(OBJECTS)}]",
    ],
    ids=["clean", "Windows", "UTF-16", "title", "semicolons", "tabs", "JSON Lines", "JSON"],
)
def test_manifests_as_they_are_saved(listed, content):
    assert listed({"m": content, "x/a.wav": ""}, "m") == ITEMS


def test_a_manifest_in_a_code_page_needs_its_name(listed):
    contents = {"m": TABLE.encode("cp1252"), "x/a.wav": ""}
    with pytest.raises(ValueError, match=r"m, line 2: the byte 0xF1 .* --encoding"):
        listed(contents, "m")
    assert listed(contents, "m", "cp1252") == ITEMS


@pytest.mark.parametrize("start", ["1,200.5", "1.200,5", "1\xa0200,5", "20:00,5"])
def test_seconds_as_spreadsheets_show_them(listed, start):
    assert listed({"m": f'audio,text,start\na.wav,x,"{start}"'}, "m")[0][3] == 1200.5


def test_a_bad_line_of_json_is_a_failure_of_its_own(listed):
    first, good, last = listed({"m": f'# mine\n{OBJECTS[1]}\n{{"audio": "c.wav", "text": "x\\u0000"}}'}, "m")
    assert (first[:22], good, last) == (
        "m, line 1: is not JSON",
        ITEMS[1],
        "m, line 3: its text holds the character U+0000",
    )


def test_a_quote_swallows_no_rows(listed):
    rows = listed({"m": 'path\tsentence\na.wav\t"Well\nb.wav\tthen"\n'}, "m")
    assert [text for _, _, text, *_ in rows] == ['"Well', 'then"']
    with pytest.raises(ValueError, match="m, line 2: a quote is left open"):
        listed({"m": 'audio,text\na.wav,"Well\nb.wav,then\n'}, "m")
    assert listed({"m": 'audio,text\na.wav,"Well\nb.wav,then"\n'}, "m")[0].startswith("m, line 2: a quote runs on")


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("c.wav,one, two,0,1", "has 5 cells under 4 columns"),
        ("c.wav,,0,1", "has no text"),
        ('c.wav,x,"1,500",1', "its start is '1,500'"),
        ("c.wav,x,-1,1", "its start is '-1'"),
        ("c.wav,x,1,0", "ends at 1.0 s, but starts at 1.0 s"),
        ("b.wav,again", "has the same name as m, line 3"),
    ],
)
def test_a_bad_row_is_a_failure_of_its_own(listed, row, cause):
    *good, bad = listed({"m": TABLE + row}, "m")
    assert good == ITEMS
    assert bad.startswith(f"m, line 4: {cause}")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a.wav,hello", "has no header"),
        ("audio,text\n", "holds no recordings"),
        (b"PK\3\4", "Excel"),
        ("audio,text,Text\n", "two columns"),
    ],
)
def test_what_is_no_manifest_is_named(listed, content, message):
    with pytest.raises(ValueError, match=message):
        listed({"m": content}, "m")


def test_files_of_one_name_are_told_apart_by_their_folders(listed):
    rows = listed({"m": "audio,text\nx/1.wav,one.txt\ny/1.wav,two\nz/2.wav,three"}, "m")
    assert [(name, text) for name, _, text, *_ in rows] == [("x/1", "one.txt"), ("y/1", "two"), ("2", "three")]


def test_a_folder_of_pairs(listed):
    names = ["a.WAV", "A.txt", "._a.wav", "b.mp3", "b.flac", "b.srt", "c.wav", "x/a.ogg", "x/a.lab", "out/d.wav"]
    assert [row if isinstance(row, str) else row[:3] for row in listed(dict.fromkeys(names, ""))] == [
        ("a", "a.WAV", "A.txt"),
        ("b.flac", "b.flac", "b.srt"),
        ("b.mp3", "b.mp3", "b.srt"),
        "c.wav: has no text beside it (.txt, .lab, .srt, .vtt, .textgrid)",
        ("x/a", "x/a.ogg", "a.lab"),
    ]


def test_a_kaldi_directory_runs_no_command(listed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = listed(
        {
            "wav.scp": "one my talk.wav\r\ntwo touch ran |\r\n",
            "segments": "a one 0 1.5\nb\tone 1.5 -1\n\nc two 0 1\nd one 0 1\ne three 0 1\n",
            "text": "a first words\nb second\nc third\ne fifth\nf sixth\n",
        }
    )
    assert rows[:2] == [("a", "my talk.wav", "first words", 0, 1.5), ("b", "my talk.wav", "second", 1.5, None)]
    assert [row.split(", and")[0] for row in rows[2:]] == [
        "wav.scp, line 2: is a command or an archive",
        "segments, line 6: its recording 'three' is not in wav.scp",
        "text, line 5: has no line in segments",
        "segments, line 5: has no line in text",
    ]
    assert not Path("ran").exists()
