"""Back-off n-gram language models."""

import copy
import functools
import itertools
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pathsum import kernels
from pathsum._core import checks, reading
from pathsum._core.dispatch import may_sync
from pathsum.kernels.ngram import layout
from pathsum.text import kneser_ney, ngram_file, ngram_table

_SENTENCES_AT_ONCE = 4096
_ONE_LINE = bytes.maketrans(b"\r\n\0", b"  \xff")


class Arcs(NamedTuple):
    """A model's n-grams as the arcs of an automaton, sorted by state and then by word."""

    states: Tensor
    words: Tensor
    log_probs: Tensor
    next_states: Tensor


def _blocks(sentences: Iterable[str]) -> Iterator[bytes]:
    remaining, first = iter(sentences), 0
    while batch := list(itertools.islice(remaining, _SENTENCES_AT_ONCE)):
        for i, sentence in enumerate(batch, first):
            if not isinstance(sentence, str):
                raise TypeError(f"sentence {i} must be a string, not {type(sentence).__name__}")
            if "\0" in sentence:
                raise ValueError(f"sentence {i} holds a NUL character, which is not text")
        text = "".join(sentence.replace("\n", " ") + "\n" for sentence in batch)
        yield text.replace("\r", " ").replace("\ufeff", "").encode()
        first += len(batch)


class NgramLM:
    """A back-off n-gram language model over words or tokens, as an automaton on a device.

    Every score is a natural logarithm: divide by `math.log(10)` for KenLM's. A state is a number that stands for as
    much of the history as the model can use. State 0 is the empty history.

    Args:
        path: an ARPA file of any order, plain or compressed, or a file from `save`, which is mapped into memory.
        encoding: that of an ARPA file that is not UTF-8 and has no byte-order mark.
        verify: whether to read all of a file from `save`, for its checksum. Otherwise pages are read as they are used,
            and damage gives wrong scores.

    Attributes:
        order: the length of the longest n-grams.
        num_words, num_states: words and states are numbered from 0 up to these.
        start_state: the state after <s>.
        bos_id, eos_id, unk_id: the ids of <s>, </s> and <unk>. A model that lacks <unk> gets one, last, with a log10
            probability of −100.
        table: the int64 tensor that the kernels read.

    Example:
        >>> lm = NgramLM("examples/sample.arpa")
        >>> round(lm.score("this is a start"), 3)
        -10.131
        >>> log_probs, states = lm.advance(lm.start_state, lm.word_ids(["this", "that"]))
        >>> log_probs
        tensor([-0.9210, -3.4539])
    """

    def __init__(self, path: str | os.PathLike[str], *, encoding: str | None = None, verify: bool = True) -> None:
        reading.check_encoding(encoding)
        self._adopt(*ngram_file.read(Path(path), encoding, verify))

    @classmethod
    def from_text(cls, sentences: Iterable[str], order: int = 3, *, prune: int | Sequence[int] = 0) -> "NgramLM":
        """Estimate an interpolated modified Kneser-Ney model, as `pathsum lm build` and KenLM's lmplz do.

        Args:
            sentences: each has spaces between its words or tokens. An open text file will do.
            prune: for each order from 1, n-grams seen at most so often are dropped. The last serves the higher orders.

        Example:
            >>> lm = NgramLM.from_text(["a rose is a rose", "a rose is red", "a day"], order=2)
            >>> lm.score("a rose") > lm.score("rose a")
            True
        """
        if isinstance(sentences, str | bytes | os.PathLike):
            raise TypeError("sentences must be a list of strings or an open text file, not one string or a path")
        estimate = kneser_ney.estimate(_blocks(sentences), kneser_ney.thresholds_of(order, prune))
        if estimate.fallback_orders:
            warnings.warn(estimate.note, stacklevel=2)
        lm = cls.__new__(cls)
        lm._adopt(*estimate.to_table())  # noqa: SLF001
        return lm

    def _adopt(self, table: ngram_file.Table, spellings: bytes) -> None:
        self._host, self._spellings = torch.from_numpy(table), spellings
        self.table = self._host
        self._tables = {self.table.device: self.table}
        header: list[int] = table[: layout.HEADER].tolist()
        self.order, self.num_words, _, self.num_states, self.start_state, self.bos_id, self.eos_id, self.unk_id = header

    def __repr__(self) -> str:
        return f"NgramLM(order={self.order}, words={self.num_words}, states={self.num_states}, device='{self.device}')"

    @property
    def device(self) -> torch.device:
        return self.table.device

    def to(self, device: str | torch.device) -> "NgramLM":
        """This model on a device. Each device gets one copy of the table, however often this is called."""
        device = torch.empty(0, device=device).device
        if device.type != "cuda":
            device = self._host.device
        if device not in self._tables:
            self._tables[device] = self._host.to(device)
        moved = copy.copy(self)
        moved.table = self._tables[device]
        return moved

    @functools.cached_property
    def num_ngrams(self) -> int:
        """Of all orders, with any contexts that the file lacked."""
        return self.num_words + int(np.count_nonzero(layout.parts(self._host.numpy())[0][:, 0]))

    @functools.cached_property
    def words(self) -> tuple[str, ...]:
        """The words by id, <s>, </s> and <unk> among them."""
        return tuple(self._spellings.decode(errors="replace").split("\n")[:-1])

    @functools.cached_property
    def _ids(self) -> dict[str, int]:
        return dict(zip(self.words, range(self.num_words), strict=True))

    def __contains__(self, word: str) -> bool:
        return self._ids.get(word, self.unk_id) != self.unk_id

    def word_ids(self, words: Iterable[str]) -> list[int]:
        """Each word's id, or `unk_id` for one that the model lacks. Letter case counts."""
        if isinstance(words, str):
            raise TypeError(f"words must be a list of words, not the string {words[:40]!r}")
        ids, unk = self._ids, self.unk_id
        return [ids.get(word, unk) for word in words]

    def _as_ids(self, name: str, values: checks.IntsLike, count: int, validate: bool) -> Tensor:
        ids = checks.as_tensor(name, values)
        if ids.is_floating_point() and ids.numel():
            raise TypeError(f"{name} must hold whole numbers, not {ids.dtype}")
        ids = ids.long()
        if ids.numel() and may_sync(ids, validate):
            for extreme in torch.stack(ids.aminmax()).tolist():
                if not 0 <= extreme < count:
                    raise ValueError(f"{name} holds {extreme}, but the model has {count} {name} (0 to {count - 1})")
        return ids.to(self.device)

    def advance(
        self, states: checks.IntsLike, words: checks.IntsLike, *, validate: bool = True
    ) -> tuple[Tensor, Tensor]:
        """Follow a word from each state.

        Args:
            states, words: whole numbers whose shapes broadcast.
            validate: whether to refuse a number out of range, which on a GPU waits for it. Otherwise such a word counts
                as <unk>, and such a state as 0.

        Returns:
            log P(word | state) in float32, and the next states in int64, on the model's device.
        """
        sources = self._as_ids("states", states, self.num_states, validate)
        ids = self._as_ids("words", words, self.num_words, validate)
        if sources.shape != ids.shape:
            try:
                sources, ids = torch.broadcast_tensors(sources, ids)
            except RuntimeError:
                shapes = f"{tuple(sources.shape)} and {tuple(ids.shape)}"
                raise ValueError(f"states and words have shapes {shapes}, which do not broadcast") from None
        log_probs, next_states = kernels.load("ngram", self.device).advance(
            self.table, sources.contiguous().view(-1), ids.contiguous().view(-1)
        )
        return log_probs.view(ids.shape), next_states.view(ids.shape)

    def log_probs(self, states: checks.IntsLike, *, validate: bool = True) -> Tensor:
        """log P(word | state) of every word: the shape of `states`, and then an axis of `num_words`."""
        states = self._as_ids("states", states, self.num_states, validate)
        return self.advance(states[..., None], torch.arange(self.num_words, device=self.device), validate=False)[0]

    def final_log_probs(self, states: checks.IntsLike, *, validate: bool = True) -> Tensor:
        """log P(</s> | state), in the shape of `states`."""
        states = self._as_ids("states", states, self.num_states, validate)
        return self.advance(states, torch.full_like(states, self.eos_id), validate=False)[0]

    @functools.cached_property
    def _index(self) -> Any:
        """Numbers a string's words several times faster than splitting it does."""
        index = kernels.on_host("ngram.cpu_words").WordIndex()
        index.add_listed(self._spellings)
        return index

    def _walk(self, sentence: str | Sequence[str], bos: bool, eos: bool) -> NDArray[np.float32]:
        if isinstance(sentence, str):
            ids = self._index.number(sentence.encode().translate(_ONE_LINE) + b"\n", add=False)
        else:
            ids = np.array([*self.word_ids(sentence), -1], np.int32)
        ids[-1] = self.eos_id
        scores = np.empty(len(ids), np.float32)
        kernels.on_host("ngram.cpu").walk_kernel(self._host.numpy(), self.start_state if bos else 0, ids, scores)
        return scores if eos else scores[:-1]

    def word_scores(self, sentence: str | Sequence[str], *, bos: bool = True, eos: bool = True) -> list[float]:
        """The log-probability of each word of a sentence, and with `eos`, last, that of its end.

        A string is split at spaces, tabs and line ends. Without `bos` the first word has no history.
        """
        scores: list[float] = self._walk(sentence, bos, eos).tolist()
        return scores

    def score(self, sentence: str | Sequence[str], *, bos: bool = True, eos: bool = True) -> float:
        """The log-probability of a sentence: the sum of its `word_scores`."""
        return float(self._walk(sentence, bos, eos).sum(dtype=np.float64))

    def arcs(self) -> Arcs:
        """Every n-gram, on the CPU. State 0 has an arc for each word. Those for <s> and </s> are included."""
        return Arcs(*map(torch.from_numpy, ngram_table.arcs(self._host.numpy())))

    def backoffs(self) -> tuple[Tensor, Tensor]:
        """Each state's back-off weight, and the state that it backs off to, on the CPU. State 0 has 0 and 0."""
        weights, states = ngram_table.backoffs(self._host.numpy())
        return torch.from_numpy(weights), torch.from_numpy(states)

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write ARPA if the name ends in .arpa, .gz or .xz, and otherwise our own file, which opens at once.

        Without `overwrite`, it replaces only pathsum's own unedited output.
        """
        path, table = Path(path), self._host.numpy()
        if ngram_file.is_named_arpa(path):
            ngram_file.write_arpa(path, ngram_table.listing(table, self._spellings), overwrite=overwrite)
        else:
            ngram_file.write(path, table, self._spellings, overwrite=overwrite)
