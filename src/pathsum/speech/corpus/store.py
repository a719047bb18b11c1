"""The folder of results. Each result names what it was made from, so a run resumes from the folder alone."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import os
import re
import stat
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock

from pathsum._core import writing
from pathsum.speech.corpus.items import Entry, Item
from pathsum.speech.formats import html, native
from pathsum.speech.results import AlignedText
from pathsum.speech.text.files import MAX_TRANSCRIPT_SIZE
from pathsum.speech.transcripts import render_file

SUMMARY, LOCK, STALE = "_summary.json", ".lock", ".stale"
MAX_NAME_BYTES = 200
_BRIEF = ("version", "fingerprint", "corpus", "warnings")
_UNSAFE = re.compile(r'[\x00-\x1f\x7f\ud800-\udfff\\:*?"<>|%]|(?:^|(?<=/))[./]|[/. ]$|^_(?=summary)', re.IGNORECASE)

Content = dict[str, Any]


def _digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()[:32]


@functools.cache
def pathsum_revision() -> str:
    """Of its source, which may change while the version number stays."""
    return hashlib.sha256(b"".join(map(Path.read_bytes, sorted(Path(__file__).parents[2].rglob("*.py"))))).hexdigest()


def _stat(path: Path) -> os.stat_result:
    """A pipe or a device could keep the whole run waiting."""
    if not stat.S_ISREG((status := path.stat()).st_mode):
        raise ValueError(f"{path}: is not an ordinary file")
    return status


def _read(path: Path, key: str) -> Content | None:
    """A JSON file of ours, which `key` tells from others."""
    with contextlib.suppress(ValueError, OSError):
        if path.is_file() and isinstance(content := native.loads(path.read_bytes()), dict) and key in content:
            return content
    return None


def _is_unedited(content: Content) -> bool:
    rest = {key: value for key, value in content.items() if key != "checksum"}
    return "checksum" not in content or content["checksum"] == _digest(rest)


def _is_intact(result: Path) -> bool:
    return writing.is_ours(result) or _is_unedited(_read(result, "fingerprint") or {})


def _aside(path: Path) -> Path:
    return path.with_name(path.name + STALE)


class Store:
    """`endings` has every format beside the JSON, with whether it is wanted. `settings` is what all results depend on.

    Without a `source`, the items are some files that were named, and the results of others are left alone.
    """

    def __init__(
        self,
        folder: Path,
        source: Path | None,
        entries: Sequence[Entry],
        endings: Mapping[str, bool],
        settings: Sequence[object],
        overwrite: bool,
    ) -> None:
        self.folder, self._source, self._overwrite, self._cache = folder, source, overwrite, html.AudioCache()
        self._all_endings, self._endings = list(endings), list(filter(endings.get, endings))
        self._corpus = source and native.relative_path(source.resolve(), folder)
        self._settings = _digest(pathsum_revision(), *settings)
        self._briefs: dict[Path, tuple[object, Content | None]] = {}
        self._fingerprints, self._stems, taken = dict[str, str](), dict[str, str](), set[str]()
        for name in dict.fromkeys(entry.name for entry in sorted(entries, key=lambda each: not isinstance(each, Item))):
            stem = _UNSAFE.sub(lambda found: f"%{ord(found[0]):02X}", name)
            # Some file systems ignore letter case.
            if stem.casefold() in taken or len(stem.encode()) > MAX_NAME_BYTES:
                stem = f"{stem.encode()[: MAX_NAME_BYTES - 10].decode(errors='ignore')}%{_digest(name)[:8]}"
            taken.add(stem.casefold())
            self._stems[name] = stem

    def _path(self, name: str, ending: str = ".json") -> Path:
        return self.folder / (self._stems[name] + ending)

    def _existing(self, name: str, endings: Iterable[str]) -> list[Path]:
        """Most do not exist, and a `Path` costs more to make than to look for."""
        stem = os.path.join(self.folder, self._stems[name])
        return [Path(stem + ending) for ending in endings if os.access(stem + ending, os.F_OK)]

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """One run at a time. The system lifts the lock of a run that is killed."""
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.folder / LOCK).acquire(timeout=0)
        except filelock.Timeout:
            raise ValueError(f"{self.folder}: another run is writing here") from None
        with lock:
            yield

    def fingerprint(self, item: Item) -> None:
        """Note what its result is made from. An item without a fingerprint has no current result."""
        text, audio = item.text, _stat(item.audio)
        if isinstance(text, Path):
            text = hashlib.sha256(text.read_bytes() if _stat(text).st_size <= MAX_TRANSCRIPT_SIZE else b"").hexdigest()
        path = native.relative_path(item.audio.resolve(), self.folder)
        made_from = vars(dataclasses.replace(item, origin="", text=text)) | {"audio": path}
        self._fingerprints[item.name] = _digest(made_from, audio.st_size, audio.st_mtime_ns, self._settings)

    def _is_current(self, name: str, content: Content | None) -> bool:
        return content is not None and content["fingerprint"] == self._fingerprints.get(name)

    def _brief(self, result: Path) -> Content | None:
        """What a run asks of every result. It is parsed once, unless the file changes."""
        try:
            status = result.stat()
        except OSError:
            return None
        stamp = status.st_ino, status.st_size, status.st_mtime_ns
        if self._briefs.get(result, (None,))[0] != stamp:
            content = _read(result, "fingerprint")
            self._briefs[result] = stamp, content and {key: content.get(key) for key in _BRIEF}
        return self._briefs[result][1]

    def _is_ours(self, path: Path, result: Path) -> bool:
        """In a folder that was copied, a file is ours if it is what its result gives."""
        if writing.is_ours(path):
            return True
        if not path.is_file() or (content := _read(result, "fingerprint")) is None:
            return False
        with contextlib.suppress(OSError, ValueError):
            alignment = native.from_json(content, result)
            return path.read_bytes() == render_file(alignment, path, content.get("name"), self._cache)
        return False

    def check(self, items: Sequence[Item]) -> None:
        """Refuse, before anything changes, to replace what is not ours."""
        if (summary := self.folder / SUMMARY).exists():
            writing.check_output(summary, self._source, overwrite=self._overwrite or bool(_read(summary, "reused")))
        for item in items:
            inputs = self._source, item.audio, item.text if isinstance(item.text, Path) else None
            if content := self._brief(result := self._path(item.name)):
                native.check_version(content.get("version"), result)
            for path in self._existing(item.name, (".json", *self._endings)):
                if path == result:
                    is_safe = content is not None and (self._is_current(item.name, content) or _is_intact(result))
                else:
                    is_safe = self._is_ours(path, result)
                writing.check_output(path, *inputs, overwrite=self._overwrite or is_safe)

    def set_aside_stale(self) -> None:
        """Rename the results that are out of date or whose items are gone, and remove a killed run's drafts."""
        names = {self._path(name): name for name in self._stems}
        (self.folder / SUMMARY).unlink(missing_ok=True)
        for folder in {path.parent for path in names} | {self.folder}:
            for draft in folder.glob(writing.DRAFT_PREFIX + "[0-9a-f]" * 32):
                draft.unlink()
        for result in list(self.folder.rglob("*.json")):
            content, name = self._brief(result), names.get(result)
            if content is None or content.get("version") != native.VERSION or self._is_current(name or "", content):
                continue
            if name is not None or (self._corpus and content["corpus"] == self._corpus):
                others = (result.with_name(result.name.removesuffix(".json") + ending) for ending in self._all_endings)
                for path in [path for path in others if self._is_ours(path, result)]:
                    writing.mark_ours(path.replace(_aside(path)))
                result.replace(_aside(result))

    def reuse(self, item: Item) -> Sequence[str] | None:
        """The warnings of a result that is current, once its other formats are too."""
        path = self._path(item.name)
        if not path.exists() and self._is_current(item.name, _read(_aside(path), "fingerprint")):
            _aside(path).replace(path)
            self._remove_stale(item)
        brief = self._brief(path)
        if brief is None or not self._is_current(item.name, brief):
            return None
        is_intact = bool(self._endings) and _is_intact(path)
        if due := [e for e in self._endings if not (is_intact and writing.is_ours(self._path(item.name, e)))]:
            self._save_others(item, native.from_json(_read(path, "fingerprint"), path), due)
        return list(map(str, brief["warnings"] or ()))

    def _remove_stale(self, item: Item) -> None:
        for path in self._existing(item.name, [ending + STALE for ending in (".json", *self._all_endings)]):
            content = _read(path, "fingerprint")
            if writing.is_ours(path) or (content and (self._overwrite or _is_unedited(content))):
                path.unlink()

    def _save_others(self, item: Item, alignment: AlignedText, endings: Sequence[str]) -> None:
        for path in (self._path(item.name, ending) for ending in endings):
            data = render_file(alignment, path, item.name, self._cache)
            if not (path.is_file() and path.read_bytes() == data):
                writing.write_bytes(path, data, overwrite=self._overwrite)

    def save(self, item: Item, alignment: AlignedText) -> None:
        (path := self._path(item.name)).parent.mkdir(parents=True, exist_ok=True)
        for other in filter(writing.is_ours, self._existing(item.name, self._all_endings)):
            other.unlink()
        content = native.to_json(alignment, path.parent)
        content |= {"name": item.name, "corpus": self._corpus, "fingerprint": self._fingerprints[item.name]}
        writing.write_bytes(path, native.dumps(content | {"checksum": _digest(content)}), overwrite=self._overwrite)
        self._save_others(item, alignment, self._endings)
        self._remove_stale(item)

    def save_summary(self, summary: dict[str, Any]) -> None:
        """Absolute paths in its messages become relative to the folder."""
        text = native.dumps({"version": native.VERSION} | summary, indent=1)
        for above in [self.folder.resolve(), *self.folder.resolve().parents][:-1]:
            prefix, relative = native.dumps(f"{above}{os.sep}")[1:-2], native.relative_path(above, self.folder) + "/"
            text = re.sub(rb'(?<=[" ])' + re.escape(prefix), relative.encode(), text)
        writing.write_bytes(self.folder / SUMMARY, text, overwrite=self._overwrite)
