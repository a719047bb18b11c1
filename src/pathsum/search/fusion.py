"""Shallow fusion: a language model, a lexicon and boosted phrases, prepared for the CTC and transducer searches."""

import functools
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pathsum import kernels
from pathsum._core import checks, reading
from pathsum.kernels.fusion import layout
from pathsum.kernels.fusion.layout import FusionTables
from pathsum.search.phrases import Boost, PhraseList, phrase_lists
from pathsum.text.ngram import NgramLM
from pathsum.text.spelling import Spelling
from pathsum.text.vocabulary import SEPARATORS, Vocabulary, folded, is_marker

LanguageModel = NgramLM | str | os.PathLike[str]
Lexicon = Iterable[str] | str | os.PathLike[str]
Array = NDArray[Any]

LM_WEIGHT, WORD_BONUS, UNKNOWN_PENALTY, BOOST_WEIGHT = 0.3, 0.8, 1.5, 1.5
TOKEN_BONUS = 0.3
"""In place of WORD_BONUS, for a model over tokens."""
UNKNOWN_LOG_PROB = -8.0
"""That of a word which the model lacks, before its letters are paid for."""
MAX_TEXT_BYTES = 1 << 26
"""Of a model's words, or of one call's phrases."""
CACHED_CALLS = 4
HOST = torch.device("cpu")


class Prepared(NamedTuple):
    tables: FusionTables
    start: Tensor
    """B×3 int32, on the host: each utterance's first state."""


def _read_lexicon(lexicon: Lexicon) -> list[str]:
    """A file's words are the first fields of its lines."""
    if isinstance(lexicon, str | os.PathLike):
        with reading.open_compressed(Path(lexicon)) as file:
            return [fields[0].decode() for _, fields in reading.fields_by_line(file)]
    words = list(lexicon)
    for word in words:
        if not isinstance(word, str):
            raise TypeError(f"lexicon must hold words, not {word!r}")
    return words


def _is_over_tokens(lm: NgramLM, vocabulary: Vocabulary) -> bool:
    """Nearly all its words are tokens, and one of them marks where words begin or end."""
    columns = {folded(name): token for token, name in enumerate(vocabulary.names)}
    if vocabulary.separator is not None:
        columns = dict.fromkeys(SEPARATORS, vocabulary.separator) | columns
    words = [word for word in lm.words[: 2 * len(columns) + 100] if not is_marker(word) or word in SEPARATORS]
    tokens = [columns.get(folded(word)) for word in words]
    if not vocabulary.word_breaks.isdisjoint(tokens) and tokens.count(None) <= len(tokens) // 10:
        return True
    are_characters = not set(words).isdisjoint(SEPARATORS) and all(len(w) == 1 or w in SEPARATORS for w in words)
    if are_characters or sum(word[0] in "\u2581\u0120" for word in words) > len(words) // 4:
        raise ValueError(f"lm is over another model's tokens, such as {words[-1]!r}: build it for these, or over words")
    return False


def _as_text(name: str, joined: bytes) -> Array:
    if len(joined) > MAX_TEXT_BYTES:
        raise ValueError(f"{name} has {len(joined):,} bytes of text, but may have at most {MAX_TEXT_BYTES:,}")
    return np.frombuffer(joined, np.uint8)


class ShallowFusion:
    """Makes the tables that `kernels.fusion` reads. The arguments are those of `CTCDecoder`."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        lm: LanguageModel | None = None,
        lexicon: Lexicon | None = None,
        *,
        lm_weight: float = LM_WEIGHT,
        word_bonus: float | None = None,
        unknown_penalty: float = UNKNOWN_PENALTY,
        boost_weight: float = BOOST_WEIGHT,
    ) -> None:
        self.lm_weight = checks.as_float("lm_weight", lm_weight)
        self.unknown_penalty = checks.as_float("unknown_penalty", unknown_penalty)
        self.boost_weight = checks.as_float("boost_weight", boost_weight)
        if not isinstance(lm, NgramLM | str | os.PathLike | None):
            raise TypeError(f"lm must be an NgramLM or its file, not {type(lm).__name__}")
        self.vocabulary, self.lm = vocabulary, lm if lm is None or isinstance(lm, NgramLM) else NgramLM(lm)
        self.mode = 0
        if self.lm is not None:
            self.mode = layout.TOKEN_LM if _is_over_tokens(self.lm, vocabulary) else layout.WORD_LM
        usual_bonus = TOKEN_BONUS if self.mode & layout.TOKEN_LM else WORD_BONUS
        self.word_bonus = checks.as_float("word_bonus", usual_bonus if word_bonus is None else word_bonus, -np.inf)
        lm_words = self.lm.words if self.lm is not None and self.mode & layout.WORD_LM else ()
        listed = [word for word in _read_lexicon(lexicon) if not is_marker(word)] if lexicon is not None else None
        self.spelling = Spelling(vocabulary, any("-" in word.strip("-") for word in listed or lm_words))
        self._lexicon = None if listed is None else set(self.spelling.join(listed).replace(b"\0", b" ").split())
        self.has_lexicon = listed is not None
        self._words = self._word_trie(lm_words)
        table = torch.zeros(8, dtype=torch.int64, device=HOST) if self.lm is None else self.lm.to(HOST).table
        segments, words = torch.from_numpy(self._segment_table()), torch.from_numpy(self._words)
        self._on_device = {HOST: FusionTables(table, segments, words, words, self.mode)}
        self._phrases: dict[tuple[PhraseList, ...], dict[torch.device, Tensor]] = {}

    def _word_trie(self, lm_words: Sequence[str]) -> Array:
        """A token or a lexicon's word that the model lacks counts as its rarest word."""
        unigrams = np.zeros(0)
        if self.lm is not None:
            unigrams = (
                self.lm_weight * self.lm.to(HOST).log_probs(0).numpy().clip(layout.MIN_LOG_PROB) + self.word_bonus
            )
        texts = self.spelling.join(lm_words).split(b"\0")
        entries = [(texts[i], i) for i, word in enumerate(lm_words) if texts[i] and not is_marker(word)]
        if lm_words:
            self._check_spellable("lm", (text for text, _ in entries))
        if self._lexicon is not None:
            self._check_spellable("lexicon", self._lexicon)
            entries = [entry for entry in entries if entry[0] in self._lexicon]
            entries += [(text, layout.UNKNOWN) for text in sorted(self._lexicon - {text for text, _ in entries})]
        self.mode |= layout.WORDS * bool(entries)
        ids, rarest = np.array([i for _, i in entries], np.int32), self.lm_weight * self._least_log_prob
        trie: Array = np.zeros((1, layout.ROW), np.int32)
        if entries:
            trie = kernels.on_host("fusion.cpu_tables").word_trie(
                _as_text("the vocabulary of words", b"".join(text + b"\0" for text, _ in entries)),
                ids,
                np.append(unigrams, rarest + self.word_bonus if lm_words else 0.0)[ids],
                self.lm_weight * UNKNOWN_LOG_PROB + self.word_bonus if self._lexicon is None else -np.inf,
                -self._letter_penalty,
            )
        header = [layout.LM_WEIGHT, layout.WORD_BONUS, layout.UNKNOWN_SCORE]
        trie.view(np.float32)[0, header] = self.lm_weight, self.word_bonus, rarest
        return trie

    def _check_spellable(self, name: str, words: Iterable[bytes]) -> None:
        if not any(map(self.spelling.can_spell, words)):
            raise ValueError(f"{name} has no word that the tokens can spell, in any letter case")

    @property
    def _letter_penalty(self) -> float:
        spells_unknown_words = self.mode & layout.WORD_LM and self._lexicon is None
        return self.lm_weight * self.unknown_penalty if spells_unknown_words else 0.0

    @functools.cached_property
    def _least_log_prob(self) -> float:
        """Of the model's words without a history. Files write −99 for a word that never comes."""
        log_probs = np.zeros(0) if self.lm is None else self.lm.to(HOST).log_probs(0).numpy()
        return float(log_probs.min(initial=0, where=log_probs > -200))

    def _token_words(self) -> list[int]:
        """Each token's id in a model over tokens: that of its name, or else of its name in another letter case."""
        if self.lm is None or not self.mode & layout.TOKEN_LM:
            return [layout.UNSCORED] * len(self.vocabulary.names)
        ids = {folded(word): i for i, word in enumerate(self.lm.words)} | {w: i for i, w in enumerate(self.lm.words)}
        if (separator := self.vocabulary.separator) is not None:
            for name in filter(ids.__contains__, SEPARATORS):
                ids.setdefault(self.vocabulary.names[separator], ids[name])
        found = []
        for token, (name, segments) in enumerate(zip(self.vocabulary.names, self.spelling.segments, strict=True)):
            is_spoken = any(text for _, text in segments) or token in self.vocabulary.word_breaks
            word = ids.get(name, ids.get(folded(name), layout.UNKNOWN if is_spoken else layout.UNSCORED))
            is_special = token == self.vocabulary.blank or word in (self.lm.bos_id, self.lm.eos_id, self.lm.unk_id)
            found.append(layout.UNSCORED if is_special else word)
        return found

    def _segment_table(self) -> Array:
        by_token = self.spelling.segments
        segments, following = [first for first, *_ in by_token], [0] * len(by_token)
        for token, (_, *others) in enumerate(by_token):
            row = token
            for segment in others:
                following[row] = row = len(segments)
                segments.append(segment)
                following.append(0)
        table, letters = np.zeros((len(segments), layout.ROW), np.int32), layout.LETTERS.tolist()
        table.view(np.uint64)[:, :2] = np.array([layout.key_and_power(text) for _, text in segments], np.uint64)
        scores = [-self._letter_penalty * sum(letters[byte] for byte in text) for _, text in segments]
        table.view(np.float32)[:, layout.SPELLING_SCORE] = scores if self._lexicon is None else -np.inf
        table[:, layout.STARTS_WORD], table[:, layout.NEXT] = [starts for starts, _ in segments], following
        table[: len(by_token), layout.TOKEN_WORD] = self._token_words()
        return table

    def _phrase_trie(self, lists: Sequence[PhraseList]) -> Array:
        phrases = [phrase for each in lists for phrase in each.phrases]
        joined = self.spelling.join(phrases)
        text, builder = _as_text("boost", joined), kernels.on_host("fusion.cpu_tables")
        letters = builder.count_letters(text)
        if len(letters) != len(phrases):
            raise ValueError(f"boost has the phrase {next(each for each in phrases if chr(0) in each)!r}, with a NUL")
        if (index := self.spelling.find_unspellable(joined) if letters.all() else letters.argmin()) is not None:
            raise ValueError(f"boost has the phrase {phrases[index]!r}, which the tokens cannot spell")
        if self._lexicon is not None:
            for phrase, words in zip(phrases, joined.split(b"\0"), strict=False):
                if not self._lexicon.issuperset(words.split()):
                    raise ValueError(f"boost has the phrase {phrase!r}, with a word that the lexicon lacks")
        sizes = [len(each.phrases) for each in lists]
        parts = zip(lists, np.split(letters, np.cumsum(sizes)[:-1]), strict=True)
        bonuses = np.concatenate([each.bonuses_for(part, self.boost_weight) for each, part in parts])
        owners = np.repeat(np.arange(len(lists)), sizes)
        as_rarest = self.lm_weight * (self._least_log_prob - UNKNOWN_LOG_PROB), self._letter_penalty
        refund = as_rarest if self.mode & layout.WORD_LM and self._lexicon is None else (0.0, 0.0)
        trie: Array = builder.phrase_trie(text, owners, len(lists), bonuses, self._words, refund)
        return trie

    def on_device(self, tables: FusionTables, device: torch.device) -> FusionTables:
        """Tables that `prepare` made on the host. The model, and phrases that are still kept, are copied only once."""
        if device not in self._on_device:
            lm = tables.lm.to(device) if self.lm is None else self.lm.to(device).table
            segments, words = tables.segments.to(device), tables.words.to(device)
            self._on_device[device] = FusionTables(lm, segments, words, words, self.mode)
        if not tables.mode & layout.PHRASES:
            return self._on_device[device]
        copies = next((each for each in self._phrases.values() if each[HOST] is tables.phrases), {})
        if device not in copies:
            copies[device] = tables.phrases.to(device)
        return self._on_device[device]._replace(phrases=copies[device], mode=tables.mode)

    def prepare(self, boost: Boost | None, batch: int, device: torch.device = HOST) -> Prepared:
        """The tables for one call. Only `phrases` differs between calls, and the last few are kept."""
        tables, (lists, chosen) = self._on_device[HOST], phrase_lists(boost, batch)
        start = np.full((batch, 3), layout.ROOT, np.int32)
        start[:, 0] = 0 if self.lm is None else self.lm.start_state
        if lists:
            if (copies := self._phrases.get(lists)) is None:
                copies = {HOST: torch.from_numpy(self._phrase_trie(lists))}
                # Replaced and never changed, so that threads need no lock.
                self._phrases = dict([*self._phrases.items(), (lists, copies)][-CACHED_CALLS:])
            tables = tables._replace(phrases=copies[HOST], mode=tables.mode | layout.PHRASES)
            start[:, 2] += chosen
        return Prepared(self.on_device(tables, device), torch.from_numpy(start))
