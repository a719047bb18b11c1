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
        ("0.2,", "NaN,", "start is 'nan'"),
    ],
)
def test_damaged_json_is_named(found, saved, old, new, message):
    path = Path(saved(found, ".json"))
    path.write_bytes(path.read_bytes().replace(old.encode(), new.encode()))
    with pytest.raises(ValueError, match=rf"out\.json: is not an alignment: .*{message}"):
        speech.Alignment.load(path)


def test_srt_and_webvtt_hold_the_spoken_lines_as_text(found, saved):
    cues, captions = pysubs2.load(saved(found, ".srt")), webvtt.read(saved(found, ".vtt"))
    assert [flat(cue.text.replace("\\N", " ")) for cue in cues] == [ODD, "The very end."]
    assert [flat(html.unescape(caption.text)) for caption in captions] == [ODD, "The very end."]
    assert [(cue.start, cue.end) for cue in pysubs2.load(saved(found, ".vtt"))] == [
        (cue.start, cue.end) for cue in cues
    ]
    assert (cues[0].start, cues[0].end) == (100, round(1000 * found.lines[0].end) + 500)


def test_ass_lights_each_word_at_its_start(found, saved):
    events = pysubs2.load(saved(found, ".ass"))
    assert flat(events[0].plaintext) == ODD.replace("{", "｛").replace("}", "｝")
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


def test_ctm_and_audacity_labels(found, saved):
    rows = [row.split(" ") for row in Path(saved(found, ".ctm")).read_text("utf-8").splitlines()]
    assert [(row[0], row[1], row[4]) for row in rows] == [("a_talk", "1", word.word) for word in timed(found)]
    assert [float(row[2]) + float(row[3]) for row in rows] == pytest.approx([word.end for word in timed(found)])
    labels = [row.split("\t") for row in Path(saved(found, ".txt")).read_text("utf-8").splitlines()]
    spoken = [(word.start, word.end, word.word) for word in found.words if word.kind != "unspoken"]
    assert [(float(start), float(end), text) for start, end, text in labels] == spoken


@pytest.mark.parametrize(("channels", "channel", "rows"), [(1, None, 1), (2, None, 2), (2, 1, 1)])
def test_lhotse_and_nemo_manifests(found, saved, tmp_path, channels, channel, rows):
    lhotse, found = pytest.importorskip("lhotse"), with_audio(found, tmp_path / "a.wav", channels, channel)
    cuts = lhotse.load_manifest(saved(found, ".jsonl.gz"))
    lhotse.validate(cuts, read_data=True)
    assert [cut.supervisions[0].text for cut in cuts] == [ODD, "The very end."]
    assert cuts[1].load_audio().shape == (rows, round(cuts[1].duration * 8000))
    items = [item for cut in cuts for item in cut.supervisions[0].alignment["word"]]
    assert [(item.symbol, item.start) for item in items] == [(word.word, word.start) for word in timed(found)]
    entries = [json.loads(row) for row in Path(saved(found, ".jsonl")).read_text().splitlines()]
    expected = [[found.audio.path, cut.start, cut.duration, cut.supervisions[0].text] for cut in cuts]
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
    cues = "first\n{} --> {} line:0\n<v Ann><i>Good</i> &amp;\nday\n\n{} --> {}\n[music]\n\n{} --> {}\nto you\n"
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
