"""Each format, read back by its own library."""

import dataclasses
import html
import itertools
import json
import os
import re
import shutil
import wave
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.utterances import aligned

speech = pytest.importorskip("pathsum.speech", exc_type=ImportError)
pysubs2, webvtt = pytest.importorskip("pysubs2"), pytest.importorskip("webvtt")

ODD = 'Say "señor" </script><script>go --> {now} \\N &amp; <b>then</b>'
SAID = "say senor go now n and amp then . . not written . . the very end"
TEXT = f"{ODD}\nNobody said these five words.\nThe very end."


def with_audio(found, path, channels=1, channel=None):
    count = round(found.end * 8000)
    with wave.open(str(path), "wb") as sound:
        sound.setparams((channels, 2, 8000, count, "NONE", ""))
        sound.writeframes(np.random.default_rng(0).integers(-9000, 9000, count * channels, np.int16).data)
    return dataclasses.replace(found, audio=speech.Recording(str(path), 8000, count, channels, channel))


@pytest.fixture
def found(tmp_path):
    return with_audio(aligned(SAID, TEXT), tmp_path / "a talk.wav")


@pytest.fixture
def saved(tmp_path):
    def save(alignment, ending):
        alignment.save(tmp_path / f"out{ending}")
        return str(tmp_path / f"out{ending}")

    return save


def timed(found):
    return [word for word in found.words if word.end > word.start]


def flat(text):
    return " ".join(text.replace("\u2060", "").split())


def test_json_comes_back_equal(found, saved):
    assert speech.Alignment.load(saved(found, ".json")) == found


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "its version is 2"),
        ('"gaps"', '"gasp"', "has no 'gaps'"),
        ('"spoken": true', '"spoken": 3', r"got `int` - at `\$.lines\[0\].spoken"),
        ("0.2,", "NaN,", "holds the number NaN"),
    ],
)
def test_damaged_json_is_named(found, saved, old, new, message):
    path = Path(saved(found, ".json"))
    path.write_bytes(path.read_bytes().replace(old.encode(), new.encode()))
    with pytest.raises(ValueError, match=rf"out\.json: .*{message}"):
        speech.Alignment.load(path)


def test_srt_and_webvtt_hold_every_line_as_text(found, saved):
    cues, captions = pysubs2.load(saved(found, ".srt")), webvtt.read(saved(found, ".vtt"))
    assert [flat(cue.text.replace("\\N", " ")) for cue in cues] == TEXT.split("\n")
    assert [flat(html.unescape(caption.text)) for caption in captions] == TEXT.split("\n")
    assert [caption.comments for caption in captions] == [[], ["unspoken"], []]
    assert all(a.start < a.end <= b.start for a, b in itertools.pairwise(cues))
    assert [(cue.start, cue.end) for cue in pysubs2.load(saved(found, ".vtt"))] == [
        (cue.start, cue.end) for cue in cues
    ]
    assert (cues[0].start, cues[0].end) == (100, round(1000 * found.lines[0].end) + 500)


def test_ass_lights_each_word_at_its_start(found, saved):
    events = pysubs2.load(saved(found, ".ass"))
    assert flat(events[0].plaintext) == ODD.replace("{", "｛").replace("}", "｝")
    assert [event.effect for event in events] == ["", "unspoken", ""]
    starts = [
        start / 1000
        for event in events
        for start in itertools.accumulate(
            (10 * int(k) for k in re.findall(r"\\k(\d+)", event.text)[:-1]), initial=event.start
        )
        if start > event.start
    ]
    assert starts == [word.start for word in found.words if word.kind != "unspoken"]


def test_text_grid_has_lines_words_and_gaps(found, saved):
    grid = pytest.importorskip("praatio.textgrid").openTextgrid(saved(found, ".TextGrid"), False, "error")
    lines, words, gaps = ([tuple(entry) for entry in grid.getTier(name).entries] for name in ("lines", "words", "gaps"))
    assert lines == [(line.start, line.end, line.text) for line in found.lines if line.spoken]
    assert words == [(word.start, word.end, word.word) for word in timed(found)]
    assert [label for *_, label in gaps] == ["NOT WRITTEN"]
    assert [tuple(point) for point in grid.getTier("unspoken").entries] == [(found.lines[1].start, found.lines[1].text)]
    assert [line.text for line in aligned(SAID, Path(saved(found, ".TextGrid"))).lines] == TEXT.split("\n")


def test_ctm_and_audacity_labels(found, saved):
    rows = [row.split(" ") for row in Path(saved(found, ".ctm")).read_text("utf-8").splitlines()]
    assert [(row[0], row[1], row[4]) for row in rows] == [("a_talk", "1", word.word) for word in found.words]
    assert [float(row[2]) + float(row[3]) for row in rows] == pytest.approx([word.end for word in found.words])
    labels = [row.split("\t") for row in Path(saved(found, ".txt")).read_text("utf-8").splitlines()]
    spoken = [(word.start, word.end, word.word) for word in found.words]
    assert [(float(start), float(end), text) for start, end, text in labels] == spoken


@pytest.mark.parametrize(("channels", "channel", "rows"), [(1, None, 1), (2, None, 2), (2, 1, 1)])
def test_lhotse_and_nemo_manifests(found, saved, tmp_path, monkeypatch, channels, channel, rows):
    monkeypatch.chdir(tmp_path)
    lhotse, found = pytest.importorskip("lhotse"), with_audio(found, tmp_path / "a.wav", channels, channel)
    cuts = lhotse.load_manifest(saved(found, ".jsonl.gz"))
    lhotse.validate(cuts, read_data=True)
    assert [cut.supervisions[0].text for cut in cuts] == [ODD, "The very end."]
    assert cuts[1].load_audio().shape == (rows, round(cuts[1].duration * 8000))
    items = [item for cut in cuts for item in cut.supervisions[0].alignment["word"]]
    assert [(item.symbol, item.start) for item in items] == [(word.word, word.start) for word in timed(found)]
    entries = [json.loads(row) for row in Path(saved(found, ".jsonl")).read_text().splitlines()]
    expected = [["a.wav", cut.start, cut.duration, cut.supervisions[0].text] for cut in cuts]
    assert [[entry[key] for key in ("audio_filepath", "offset", "duration", "text")] for entry in entries] == expected


def test_cues_are_readable(align_scores, emissions, texts, saved):
    found = align_scores(torch.cat([emissions[name] for name in texts]), " ".join(texts.values()))
    cues = pysubs2.load(saved(found, ".srt"))
    assert " ".join(cue.plaintext for cue in cues).split() == [word.word for word in found.words]
    assert all(len(rows := cue.plaintext.split("\n")) <= 2 and max(map(len, rows)) <= 42 for cue in cues)
    assert all(900 <= cue.duration <= 7000 for cue in cues)
    assert all(a.end <= b.start for a, b in itertools.pairwise(cues))


def test_cues_break_at_punctuation(saved):
    text = "When the rain had stopped at last we all went out, and the garden smelled of wet earth and of cut grass."
    cues = pysubs2.load(saved(aligned(re.sub("[,.]", "", text), text), ".srt"))
    assert [cue.plaintext.split()[-1] for cue in cues] == ["out,", "grass."]


def test_subtitles_keep_their_cues_and_markup(saved):
    cues = "first\n{} --> {} line:0\n<v Ann><i>Good</i> &amp;\nday\n\nNOTE check\n\n"
    cues += "{} --> {}\n[music]\n\n{} --> {}\nto you\n"
    head = "WEBVTT\n\nSTYLE\n::cue { color: red }\n\n"
    found = aligned("good and day . . to you", head + cues.format(*["09:00.000"] * 6))
    times = ["00:00:00.100", "00:00:01.380", "00:00:01.380", "00:00:03.000", "00:00:03.000", "00:00:03.660"]
    assert Path(saved(found, ".vtt")).read_text() == head + cues.format(*times)
    assert [cue.text for cue in pysubs2.load(saved(found, ".srt"))] == [r"{\i1}Good{\i0} &\Nday", "[music]", "to you"]


def test_a_note_without_room_joins_the_next_cue(saved):
    cues = pysubs2.load(saved(aligned("good day", "good\n[music]\nday"), ".srt"))
    assert [cue.plaintext for cue in cues] == ["good", "[music]\nday"]


def test_formats_that_need_audio_say_so(saved):
    with pytest.raises(ValueError, match=r"out\.html: this format needs the audio"):
        saved(aligned("a", "a"), ".html")


def test_the_page_plays_in_a_browser(found, saved):
    if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Chromium")
    doubted = with_audio(aligned(SAID, TEXT.replace("end", "ink")), Path(found.audio.path))
    with pytest.importorskip("playwright.sync_api").sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=program, args=["--host-resolver-rules=MAP * ~NOTFOUND"])
        page, problems = browser.new_page(), []
        page.on("pageerror", lambda error: problems.append(error))
        page.on("request", lambda sent: sent.url.startswith(("file:", "blob:")) or problems.append(sent.url))
        page.goto(Path(saved(doubted, ".html")).as_uri())
        assert page.locator(".word").all_inner_texts() == [word.word for word in doubted.words]
        marks = [page.locator(f"main {kind}").all_inner_texts() for kind in (".doubtful", ".gap", ".skipped")]
        assert marks == [["ink."], ["(not written)"], doubted.lines[1].text.split()]
        page.locator(".word", has_text="The").last.click()
        assert page.evaluate("player.currentTime") >= doubted.words[-3].start - 0.051
        page.wait_for_selector(".now:text('ink.')")
        assert page.evaluate("player.duration") == pytest.approx(doubted.end, abs=0.1)
        page.evaluate("player.pause()")
        page.locator("#whole").click(position={"x": page.locator("#whole").bounding_box()["width"] / 2, "y": 5})
        assert page.evaluate("player.currentTime") == pytest.approx(doubted.end / 2, abs=0.05)
        assert (
            page.evaluate("near.getContext('2d').getImageData(0, 30, 300, 1).data.filter(x => x == 255).length") > 250
        )
        assert problems == []


@pytest.mark.parametrize("ending", [".srt", ".vtt", ".ass"])
@pytest.mark.parametrize("at", [0, 1, 2])
def test_every_cue_comes_back_in_its_place_though_there_is_no_pause(saved, ending, at):
    texts = ["Good day", "to you"]
    texts[at:at] = ["Nobody said this", "[music]", "nor that much"]
    found = aligned(
        "good day to you", "".join(f"{i}\n00:00:01,000 --> 00:00:02,000\n{t}\n\n" for i, t in enumerate(texts))
    )
    if ending == ".vtt":
        assert [caption.text for caption in webvtt.read(saved(found, ending))] == texts
        assert (
            Path(saved(aligned("good day to you", Path(saved(found, ending))), ending)).read_text().count("NOTE") == 2
        )
    else:
        assert [cue.plaintext for cue in pysubs2.load(saved(found, ending))] == texts
    cues = pysubs2.load(saved(found, ending))
    assert all(a.start < a.end <= b.start < b.end for a, b in itertools.pairwise(cues))


@pytest.mark.parametrize("ending", [".json", ".srt", ".txt", ".TextGrid"])
def test_only_our_own_unedited_file_is_replaced(found, tmp_path, ending):
    path = tmp_path / f"a{ending}"
    for _ in range(2):
        found.save(path)
    ours = path.read_bytes()
    for mine in (b"my notes", ours.replace(b"very", b"Very")):
        path.write_bytes(mine)
        with pytest.raises(FileExistsError, match=rf"a{ending}: .*overwrite=True"):
            found.save(path)
        assert path.read_bytes() == mine
    found.save(path, overwrite=True)
    assert path.read_bytes() == ours


@pytest.mark.parametrize("ending", [".json", ".jsonl", ".cuts.jsonl"])
def test_the_audio_is_named_from_the_file(found, tmp_path, ending):
    (tmp_path / "out").mkdir()
    found.save(path := tmp_path / "out" / f"a{ending}")
    assert ('"../a talk.wav"' in path.read_text(), tmp_path.name in path.read_text()) == (True, False)


def test_a_file_name_that_is_no_text_comes_back(found, saved, tmp_path):
    odd = with_audio(found, tmp_path / os.fsdecode(b"caf\xe9.wav"))
    assert speech.Alignment.load(saved(odd, ".json")) == odd


@pytest.mark.parametrize("form", ["long_textgrid", "short_textgrid"])
def test_a_textgrids_intervals_are_lines_and_its_tiers_speakers(saved, tmp_path, form):
    praat, said = pytest.importorskip("praatio.textgrid"), "good day . to you item one . fine"
    lines = [("Ann", 'Good "day"'), ("Bob", "to you, item [1]:"), ("Bob", "Nobody said that"), ("Ann", "fine")]
    grid = praat.Textgrid()
    for name in ("Ann", "Bob"):
        grid.addTier(praat.IntervalTier(name, [(i, i + 1, t) for i, (who, t) in enumerate(lines) if who == name], 0, 9))
    grid.addTier(praat.IntervalTier("Ann - phones", [(0, 1, "G")], 0, 9))
    grid.addTier(praat.PointTier("tones", [(1, "H*")], 0, 9))
    grid.save(str(path := tmp_path / "a.TextGrid"), form, True)
    path.write_bytes(path.read_text().encode("utf-16"))
    found = aligned(said, path)
    assert [(line.speaker, line.text) for line in found.lines] == lines
    assert [line.spoken for line in found.lines] == [True, True, False, True]
    assert aligned(said, Path(saved(found, ".TextGrid"))) == found == speech.Alignment.load(saved(found, ".json"))
    assert [event.name for event in pysubs2.load(saved(found, ".ass"))] == [who for who, _ in lines]
    assert [caption.voice for caption in webvtt.read(saved(found, ".vtt"))] == [who for who, _ in lines]
    with pytest.raises(ValueError, match="cut short"):
        aligned(said, path.read_text("utf-16")[:-20])
