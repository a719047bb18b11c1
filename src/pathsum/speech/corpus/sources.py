"""Listing a corpus: a folder of pairs, a Kaldi data directory, or a manifest."""

import collections
import dataclasses
import io
import os
import re
from collections.abc import Iterator
from pathlib import Path

from pathsum._core import errors
from pathsum.speech.corpus import manifests
from pathsum.speech.corpus.items import AUDIO_ENDING, Entry, Failure, Item, locate, seconds_of
from pathsum.speech.text.files import TEXT_ENDINGS, read_text
from pathsum.text.vocabulary import folded


@dataclasses.dataclass(frozen=True)
class Corpus:
    entries: list[Entry]
    unpaired: list[str]
    """Texts in a folder that have no audio. They may be notes, so they are no failures."""
    holds_results: bool = False
    """It is a folder of pairs, and the output too."""

    @property
    def items(self) -> list[Item]:
        return [entry for entry in self.entries if isinstance(entry, Item)]


def _sounds(names: list[str], prefix: str) -> list[tuple[str, Path]]:
    """The audio among one folder's files, each with its item's name."""
    sounds = [Path(name) for name in names if AUDIO_ENDING.fullmatch(Path(name).suffix)]
    stems = collections.Counter(sound.stem for sound in sounds)
    return [(prefix + (sound.stem if stems[sound.stem] == 1 else sound.name), sound) for sound in sounds]


def _pairs(folder: Path, names: list[str], prefix: str, corpus: Corpus) -> None:
    texts = dict[str, list[Path]]()
    for text in (Path(name) for ending in TEXT_ENDINGS for name in names if name.lower().endswith(ending)):
        texts.setdefault(folded(text.stem), []).append(text)
    used = set()
    for name, sound in _sounds(names, prefix):
        audio = folder / sound
        keys = [key for key in (folded(sound.name), folded(sound.stem)) if key in texts]
        used.update(keys)
        if keys:
            text = min(texts[keys[0]], key=lambda text: text.stem != sound.stem)
            corpus.entries.append(Item(name, audio.absolute(), (folder / text).absolute(), str(audio)))
        else:
            corpus.entries.append(Failure(name, f"{audio}: has no text beside it ({', '.join(TEXT_ENDINGS)})"))
    corpus.unpaired.extend(str(folder / text) for key, each in texts.items() if key not in used for text in each)


def _walk(root: Path, output: Path | None, failures: list[Entry]) -> Iterator[tuple[Path, list[str], str]]:
    """Each folder, its files, and its path from the root. Links to folders are followed, once each.

    Hidden files and the results are ignored.
    """
    seen = set() if output is None or (output.exists() and output.samefile(root)) else {os.path.realpath(output)}

    def fail(error: OSError) -> None:
        failures.append(Failure(os.path.relpath(error.filename, root), errors.describe(error)))

    for folder, inner, names in os.walk(root, onerror=fail, followlinks=True):
        if os.path.realpath(folder) in seen:
            inner.clear()
            continue
        seen.add(os.path.realpath(folder))
        inner[:] = sorted(name for name in inner if not name.startswith("."))
        prefix = "".join(f"{part}/" for part in Path(folder).relative_to(root).parts)
        yield Path(folder), sorted(name for name in names if not name.startswith(".")), prefix


def _folder(root: Path, output: Path) -> Corpus:
    corpus = Corpus([], [], output.exists() and output.samefile(root))
    for folder, names, prefix in _walk(root, output, corpus.entries):
        _pairs(folder, names, prefix, corpus)
    return corpus


def recordings(paths: list[Path], output: Path | None, channel: int | None) -> Corpus:
    """Files, and the audio in folders, without texts. A file goes by its stem, or its whole path if stems are equal."""
    entries, stems = list[Entry](), collections.Counter(path.stem for path in paths)
    for path in paths:
        count = len(entries)
        if not path.is_dir():
            entries.append(
                Item(path.stem if stems[path.stem] == 1 else str(path), path, "", str(path), channel=channel)
            )
            continue
        for folder, names, prefix in _walk(path, output, entries):
            for name, sound in _sounds(names, f"{path.as_posix()}/{prefix}" if len(paths) > 1 else prefix):
                entries.append(Item(name, folder / sound, "", str(folder / sound), channel=channel))
        if len(entries) == count:
            raise ValueError(f"{path}: holds no recordings")
    return Corpus(entries, [])


def _table(path: Path, encoding: str | None) -> dict[str, tuple[str, str]]:
    """For each key, where it stands and the rest of its line."""
    table: dict[str, tuple[str, str]] = {}
    for number, line in enumerate(io.StringIO(read_text(path, encoding, "list", manifests.MAX_BYTES), newline=None), 1):
        if fields := line.split(maxsplit=1):
            if fields[0] in table:
                raise ValueError(f"{path}, line {number}: lists {fields[0][:60]!r} a second time")
            table[fields[0]] = (f"{path}, line {number}", "".join(fields[1:]).strip())
    return table


def _kaldi(root: Path, encoding: str | None) -> Iterator[Entry]:
    sounds, texts = _table(root / "wav.scp", encoding), _table(root / "text", encoding)
    segments = _table(root / "segments", encoding) if (root / "segments").exists() else None
    listed = sounds if segments is None else segments
    for name, (origin, _) in (texts | listed).items():
        try:
            if name not in texts or name not in listed:
                raise ValueError(
                    f"has no line in {'text' if name in listed else 'segments' if segments else 'wav.scp'}"
                )
            recording, *times = (segments[name][1].split() or [""]) if segments else (name, "0", "-1")
            if len(times) not in (2, 3) or not all(map(str.isdecimal, times[2:])):
                raise ValueError("must hold an utterance, a recording, a start and an end")
            if recording not in sounds:
                raise ValueError(f"its recording {recording[:60]!r} is not in wav.scp")
            start = seconds_of("start", times[0])
            end = None if re.fullmatch(r"-1(\.0*)?", times[1]) else seconds_of("end", times[1])
            origin, path = sounds[recording]
            if path.endswith("|") or re.search(r"\.ark:\d+$", path):
                raise ValueError("is a command or an archive, and pathsum runs no commands: list the audio file itself")
            audio = locate(path, (Path(), root, *root.absolute().parents[:2]))
            yield Item(name, audio, texts[name][1], texts[name][0], start, end, *map(int, times[2:]))
        except ValueError as error:
            yield Failure(name, f"{origin}: {error}")


def read(source: Path, output: Path, channel: int | None, encoding: str | None) -> Corpus:
    """`channel` is for the entries that name none."""
    if not source.is_dir():
        corpus = Corpus(manifests.read(source, encoding), [])
    elif (source / "wav.scp").exists():
        corpus = Corpus(list(_kaldi(source, encoding)), [])
    else:
        corpus = _folder(source, output)
    if not corpus.entries:
        raise ValueError(f"{source}: holds no recordings")
    origins: dict[str, str] = {}
    for i, entry in enumerate(corpus.entries):
        if not isinstance(entry, Item):
            continue
        if entry.name in origins:
            corpus.entries[i] = Failure(entry.name, f"{entry.origin}: has the same name as {origins[entry.name]}")
        elif entry.end is not None and entry.end <= entry.start:
            corpus.entries[i] = Failure(
                entry.name, f"{entry.origin}: ends at {entry.end} s, but starts at {entry.start} s"
            )
        elif entry.channel is None and channel is not None:
            corpus.entries[i] = dataclasses.replace(entry, channel=channel)
        origins.setdefault(entry.name, entry.origin)
    return corpus
