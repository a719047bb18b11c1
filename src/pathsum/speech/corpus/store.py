"""The folder of results. Each result names what it was made from, so a run resumes from the folder alone."""

import contextlib
import dataclasses
import errno
import hashlib
import json
import os
import re
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import filelock

from pathsum._core import writing
from pathsum.speech import output
from pathsum.speech.alignment import Alignment
from pathsum.speech.corpus.items import Item
from pathsum.speech.corpus.work import Settings
from pathsum.speech.saved import check_version, from_json, to_json
from pathsum.speech.text import MAX_BYTES

SUMMARY, SUMMARY_VERSION, LOCK = "_summary.json", 1, ".lock"
LONGEST_NAME = 200
_UNSAFE = re.compile(r'[\x00-\x1f\x7f\ud800-\udfff\\:*?"<>|%]|(?:^|(?<=/))[./]|[/. ]$|^_(?=summary)', re.IGNORECASE)


def _digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()[:32]


def _check_ordinary(path: Path) -> os.stat_result:
    """A pipe or a device could keep the whole run waiting."""
    if not stat.S_ISREG((status := path.stat()).st_mode):
        raise ValueError(f"{path}: is not an ordinary file")
    return status


def _stamp(path: Path) -> tuple[str, int, int]:
    status = _check_ordinary(path)
    return os.path.abspath(path), status.st_size, status.st_mtime_ns


def is_disk_full(error: Exception) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EROFS)


class Store:
    def __init__(
        self, folder: Path, endings: Sequence[str], settings: Settings, items: Sequence[Item], source: Path
    ) -> None:
        self.folder, self._endings, self._fingerprints = folder, endings, dict[str, str]()
        self._sounds = output.page.Sounds()
        weights = sorted(Path(settings.model).iterdir()) if os.path.isdir(settings.model) else []
        self._settings = [[_stamp(path) for path in weights if path.is_file()] or settings.model, settings.search]
        self._source, self._stems, taken = source, dict[str, str](), set[str]()
        for item in items:
            stem = _UNSAFE.sub(lambda found: f"%{ord(found[0]):02X}", item.name)
            # Some file systems ignore letter case.
            if stem.casefold() in taken or len(stem.encode()) > LONGEST_NAME:
                stem = f"{stem.encode()[: LONGEST_NAME - 10].decode(errors='ignore')}%{_digest(item.name)[:8]}"
            taken.add(stem.casefold())
            self._stems[item.name] = stem

    def _path(self, item: Item, ending: str = ".json") -> Path:
        return self.folder / (self._stems[item.name] + ending)

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """One run at a time. The system lifts the lock of a run that is killed, whose drafts then go."""
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.folder / LOCK).acquire(timeout=0)
        except filelock.Timeout:
            raise ValueError(f"{self.folder}: another run is writing here") from None
        with lock:
            for folder in {(self.folder / stem).parent for stem in self._stems.values()} | {self.folder}:
                for draft in folder.glob(writing.DRAFT_PREFIX + "[0-9a-f]" * 32):
                    draft.unlink()
            (self.folder / SUMMARY).unlink(missing_ok=True)
            yield

    def finished(self, item: Item) -> Sequence[str] | None:
        """The warnings of a result that is current, once its other formats are too."""
        text = item.text if isinstance(item.text, str) else self._content(item.text)
        made_from = dataclasses.replace(item, origin="", text=text)
        self._fingerprints[item.name] = _digest(vars(made_from), _stamp(item.audio), self._settings)
        path = self._path(item)
        try:
            _check_ordinary(path)
            content = json.loads(path.read_bytes())
        except (FileNotFoundError, ValueError, RecursionError):
            return None
        if not isinstance(content, dict) or "fingerprint" not in content:
            raise ValueError(f"{path}: is not a result of align-corpus, and would be overwritten")
        check_version(content.get("version"), path=path)
        if content["fingerprint"] != self._fingerprints[item.name]:
            return None
        try:
            if missing := [ending for ending in self._endings if not self._is_current(item, ending)]:
                self._save_others(item, from_json(content), missing)
            return list(content["warnings"])
        except (KeyError, TypeError):
            return None

    @staticmethod
    def _content(path: Path) -> str:
        if _check_ordinary(path).st_size > MAX_BYTES:
            return ""
        return hashlib.sha256(path.read_bytes()).hexdigest()

    def _is_current(self, item: Item, ending: str) -> bool:
        other = self._path(item, ending)
        return other.exists() and other.stat().st_mtime_ns >= self._path(item).stat().st_mtime_ns

    def _check(self, item: Item, path: Path) -> None:
        writing.check_output(path, self._source, item.audio, item.text if isinstance(item.text, Path) else None)

    def _save_others(self, item: Item, alignment: Alignment, endings: Sequence[str]) -> None:
        for ending in endings:
            self._check(item, self._path(item, ending))
            output.save(alignment, self._path(item, ending), item.name, self._sounds)

    def save(self, item: Item, alignment: Alignment) -> None:
        path = self._path(item)
        path.parent.mkdir(parents=True, exist_ok=True)
        self._check(item, path)
        content = to_json(alignment) | {"name": item.name, "fingerprint": self._fingerprints[item.name]}
        output.write_text(path, output.as_json(content))
        self._save_others(item, alignment, self._endings)

    def save_summary(self, summary: dict[str, Any]) -> None:
        text = json.dumps({"version": SUMMARY_VERSION} | summary, indent=1, ensure_ascii=False)
        output.write_text(self.folder / SUMMARY, text + "\n")
