"""A pronouncing dictionary, as CMUdict, the Montreal Forced Aligner and Kaldi write it, and its phones as tokens."""

import dataclasses
import hashlib
import itertools
import os
import re
import unicodedata
from pathlib import Path

from pathsum._core import reading
from pathsum.speech.text.tokenize import Tokenizer, normalizations, spoken_parts
from pathsum.text.vocabulary import Vocabulary, folded

MAX_SIZE, MAX_PRONUNCIATIONS, MAX_PHONES = 256 << 20, 256, 1000
_SAMPLE_WORDS = 1000
_COMMENT = re.compile(r"^;;;.*|^#(?:[ \t].*)?$|[ \t]#[ \t].*", re.MULTILINE)
_VARIANT = re.compile(r"(?<=.)\(\d+\)$")
_DECIMAL = re.compile(r"\d*\.\d+(?:[eE][-+]?\d+)?|\d+[eE]-\d+")
_STRESS = re.compile("[\u02c8\u02cc]|(?<=[A-Za-z])[012]$")
_IPA_VARIANTS = str.maketrans({"g": "\u0261", "\u0261": "g", "\u0361": None})

Pronunciation = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Lexicon:
    """Its `repr` shows only what a result depends on."""

    name: str = dataclasses.field(repr=False)
    entries: dict[str, list[str]] = dataclasses.field(repr=False)
    """For each word in lower case, its pronunciations: phones with spaces between them."""
    checksum: str

    @staticmethod
    def load(given: "str | os.PathLike[str] | Lexicon | None", encoding: str | None) -> "Lexicon | None":
        return given if isinstance(given, Lexicon | None) else Lexicon.read(Path(given), encoding)

    @staticmethod
    def read(path: Path, encoding: str | None) -> "Lexicon":
        """A line is a word, any numbers, and its phones. The numbers are probabilities or counts, and are ignored."""
        data = bytearray()
        with reading.open_compressed(path) as file:
            for _, block in reading.text_blocks(file, encoding):
                data += block
                if len(data) > MAX_SIZE:
                    raise ValueError(f"is larger than a lexicon may be ({MAX_SIZE >> 20} MB)")
        lines = _COMMENT.sub("", data.decode()).split("\n")
        # In X-SAMPA a digit is a phone, so a whole number is skipped only if every line has a number there.
        seconds = (fields[1] for line in lines if len(fields := line.split(maxsplit=2)) > 1)
        has_numbers = all(field.isdecimal() or _DECIMAL.fullmatch(field) for field in seconds)
        entries = dict[str, list[str]]()
        for number, line in enumerate(lines, 1):
            if not (fields := line.split()):
                continue
            word, tab, rest = line.strip().partition("\t")
            if tab and " " in word.strip():  # A phrase, which no single word of a text can be.
                fields = [word, *rest.split()]
            phones = list(itertools.dropwhile(_DECIMAL.fullmatch, fields[1 + has_numbers :]))
            if not 0 < len(phones) <= MAX_PHONES:
                raise ValueError(
                    f"{path}, line {number}: must be a word and then 1 to {MAX_PHONES:,} phones, set apart by spaces "
                    f"or tabs, but is {line.strip()[:60]!r}"
                )
            own = entries.setdefault(folded(_VARIANT.sub("", fields[0])).replace("\u2019", "'"), [])
            if (said := " ".join(phones)) not in own:
                own.append(said)
            if len(own) > MAX_PRONUNCIATIONS:
                raise ValueError(f"{path}, line {number}: a word may have {MAX_PRONUNCIATIONS} pronunciations")
        if not entries:
            raise ValueError(f"{path}: holds no pronunciations")
        return Lexicon(str(path), entries, hashlib.sha256(data).hexdigest())


class LexiconTokenizer(Tokenizer):
    """A word's tokens are those of its first pronunciation that the model can spell."""

    def __init__(self, lexicon: Lexicon, vocabulary: Vocabulary) -> None:
        super().__init__(vocabulary, by_character=False)
        self.lexicon, self._phones = lexicon, dict[str, Pronunciation]()
        self._words = dict[str, list[list[Pronunciation]] | None]()
        sample = list(itertools.islice(lexicon.entries, 0, None, len(lexicon.entries) // _SAMPLE_WORDS + 1))
        if len(lost := [word for word in sample if not self._listed(word)]) > len(sample) / 2:
            raise ValueError(
                f"{lexicon.name}: most of its words have phones that are not the model's tokens, such as "
                f"{self.unknown_phone(lost[0])!r} in {lost[0]!r}: choose a model of the same phones"
            )

    def _tokens(self, phone: str) -> Pronunciation:
        """In either case, without its stress if need be. A phone of IPA may be several tokens, as a diphthong is."""
        if phone not in self._phones:
            known, bare = self.vocabulary.ordinary, _STRESS.sub("", phone)
            forms = [unicodedata.normalize(form, each) for each in (phone, bare) for form in ("NFC", "NFD")]
            if phone.isascii():
                forms += [case for form in forms for case in (form.lower(), form.upper())]
            forms.append(bare.translate(_IPA_VARIANTS))
            ways = [[form] for form in forms] + [list(form) for form in forms if not phone.isascii()]
            way = next((way for way in ways if all(name in known for name in way)), [])
            self._phones[phone] = tuple(known[name] for name in way)
        return self._phones[phone]

    def _listed(self, word: str) -> list[Pronunciation]:
        spelled = (list(map(self._tokens, said.split())) for said in self.lexicon.entries.get(folded(word), ()))
        return [tuple(itertools.chain(*phones)) for phones in spelled if all(phones)]

    def unknown_phone(self, word: str) -> str | None:
        """One that the lexicon gives the word, and the model lacks."""
        listed = self.lexicon.entries.get(folded(" ".join(spoken_parts(word)) or word), ())
        return next((phone for said in listed for phone in said.split() if not self._tokens(phone)), None)

    def missing(self, words: list[str]) -> str:
        """A warning for words that have no pronunciation."""
        listed = [
            word + (f" (the model has no {phone!r})" if (phone := self.unknown_phone(word)) else "")
            for word in words[:10]
        ]
        others = f" and {len(words) - 10:,} more" * (len(words) > 10)
        return f"the lexicon has no pronunciation for these words, which are wildcards: {', '.join(listed)}{others}"

    def _look_up(self, *forms: str) -> list[Pronunciation]:
        nearest = (next(filter(None, map(self._listed, normalizations(form))), []) for form in forms)
        return list(dict.fromkeys(itertools.chain(*nearest)))

    def pronunciations(self, text: str) -> list[list[Pronunciation]] | None:
        """For each part of the text. A word such as "well-known" or "a.m." is one part if the lexicon has it whole."""
        if text not in self._words:
            found = []
            for word in text.split():
                if parts := spoken_parts(word):
                    inner = re.sub(r"^\W+|\W+$", "", word)
                    whole = self._look_up(parts[0] if len(parts) == 1 else inner, word.rstrip(",;:!?"))
                    found += [whole] if whole else [self._look_up(part) for part in parts]
            self._words[text] = found if all(found) else None
        return self._words[text]

    def _encode(self, text: str, after_space: bool) -> list[int] | None:
        if (parts := self.pronunciations(text)) is None:
            return None
        between = [] if self.vocabulary.separator is None else [self.vocabulary.separator]
        return [token for ways in parts for token in (*between, *ways[0])][len(between) :]

    def tokenize(self, word: str, after_space: bool = True) -> list[int] | None:
        return self._encode(word, after_space)
