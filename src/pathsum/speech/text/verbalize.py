"""Text normalisation: the ways in which numbers and signs may be said. The audio chooses among them."""

import decimal
import functools
import itertools
import re
import unicodedata
from collections.abc import Iterator
from typing import Any

import num2words

from pathsum.speech import languages

MAX_READINGS = 12
MAX_DIGITS = 15
_CURRENCIES = {"$": "USD", "€": "EUR", "£": "GBP", "¥": "JPY", "₹": "INR", "₽": "RUB"}
_SIGNS = {
    "en": {"%": "percent,per cent", "&": "and", "+": "plus", "@": "at"},
    "de": {"%": "Prozent", "&": "und", "+": "plus"},
    "es": {"%": "por ciento", "&": "y", "+": "más"},
    "fr": {"%": "pour cent", "&": "et", "+": "plus"},
    "it": {"%": "per cento", "&": "e", "+": "più"},
    "nl": {"%": "procent", "&": "en", "+": "plus"},
    "pl": {"%": "procent", "&": "i", "+": "plus"},
    "pt": {"%": "por cento", "&": "e", "+": "mais"},
    "ru": {"%": "процентов,процента,процент", "&": "и", "+": "плюс"},
}
_AMOUNT, _MONEY = r"\d+(?:[.,'’]\d+)*", f"[{''.join(_CURRENCIES)}]"
_PIECE = re.compile(
    rf"(?P<before>{_MONEY})(?P<price>{_AMOUNT})|(?P<cost>{_AMOUNT})(?P<after>{_MONEY})"
    r"|(?P<rank>\d+)(?i:st|nd|rd|th|e|er|re|ère|ème|te|de|\.?[ºª])\b|(?P<decade>\d+0)['’]?[sS]\b"
    rf"|(?P<amount>{_AMOUNT})|(?P<sign>[%&+@]|{_MONEY})|(?P<letters>[^\W\d_]+(?:['’][^\W\d_]+)*)"
)


def check_language(language: str | None) -> str:
    """A code such as "pt-BR" or "deu", as num2words has it. In a language that it lacks, numbers have no readings."""
    if not isinstance(language, str | None):
        raise TypeError(f"language must be a code such as 'en', not {language!r}")
    if known := languages.matching((language or "en").replace("-", "_"), sorted(num2words.CONVERTER_CLASSES)):
        return known[0]
    if language is None or not languages.language_of(language):
        raise ValueError(f"language is {language!r}, but must be a code such as en, pt-BR or yor")
    return ""


def needs_reading(word: str) -> bool:
    return any(c.isdecimal() or c in "%&+@" or c in _CURRENCIES for c in word)


def _num2words(number: Any, language: str, to: str = "cardinal", **options: Any) -> list[str]:
    try:
        return [str(num2words.num2words(number, lang=language, to=to, **options))]
    except Exception:  # Each language has its own holes, and its own errors for them.
        return []


def _digit_by_digit(digits: str, language: str) -> list[str]:
    text = " ".join(word for digit in digits for word in _num2words(int(digit), language))
    return [text, text.replace("zero", "oh")] if language.startswith("en") else [text]


def _integer(digits: str, language: str, is_count: bool = False) -> list[str]:
    """A count of something is no year and no date."""
    if len(digits) > MAX_DIGITS:
        return _digit_by_digit(digits, language)
    number = int(digits)
    plain, years = _num2words(number, language), _num2words(number, language, "year") if 100 < number < 10_000 else []
    if language.startswith("en"):
        plain += [text.replace(" and ", " ") for text in plain]
        plain += [re.sub("^one (?=hundred|thousand|.illion)", "a ", text) for text in plain]
        plain += ["oh"] * (digits == "0") + ["o'clock", ""] * (digits == "00")
        plain = [f"oh {plain[0]}"] * (len(digits) == 2 and 0 < number < 10) + plain
    if is_count:
        return plain + [year for year in years if number % 100 == 0]
    found = years + plain if 1100 <= number < 2100 else plain + years
    return (
        found + _digit_by_digit(digits, language) + (_num2words(number, language, "ordinal") if 0 < number < 32 else [])
    )


def _values(amount: str) -> Iterator[tuple[str, str]]:
    """The whole digits and the decimals, in each way that the marks allow: 1.234 may be either."""
    if (
        re.fullmatch(r"\d+|[1-9]\d{0,2}(?:(\D)\d{2,3}(?=\1))*\D\d{3}", amount)
        and len(set(re.findall(r"\D", amount))) < 2
    ):
        yield re.sub(r"\D", "", amount), ""
    if (found := re.fullmatch(r"(\d+|\d{1,3}(?:\D\d{3})+)([.,])(\d+)", amount)) and found[2] not in found[1]:
        yield re.sub(r"\D", "", found[1]), found[3]


def _amount(amount: str, language: str, is_count: bool = False) -> list[str]:
    found = []
    for whole, decimals in _values(amount):
        if not decimals:
            found += _integer(whole, language, is_count or whole != amount)
            continue
        # The word for the point is the middle one of "one point five".
        point = " ".join("".join(_num2words(1.5, language)).split()[1:-1])
        fractions = _digit_by_digit(decimals, language) + _integer(decimals, language, True)[:1]
        found += [f"{text} {point} {rest}" for text in _integer(whole, language, True)[:1] for rest in fractions]
        found += [f"{point} {fractions[0]}"] * (whole == "0")
    # Times, dates and versions are said as their parts.
    return [*found, " ".join("".join(_integer(part, language, is_count)[:1]) for part in re.split(r"\D", amount))]


def _money(amount: str, sign: str, language: str) -> list[str]:
    found = []
    for whole, decimals in _values(amount) if len(amount) <= MAX_DIGITS else ():
        value, names = decimal.Decimal(f"{whole}.{decimals or '00'}"), _sign(sign, language)
        for text in _num2words(value, language, "currency", currency=_CURRENCIES[sign], separator="|"):
            units, _, cents = text.partition("|")
            found += (
                [f"{units} {cents}", f"{units} and {cents}", *[cents] * (value < 1)] if value % 1 and cents else [units]
            )
        cents = "".join(_integer(decimals, language)[:1]) if value % 1 else ""
        found += [
            f"{text} {name} {cents}"
            for text in list(dict.fromkeys(_integer(whole, language, True)))[:3]
            for name in names
        ]
    return found[: MAX_READINGS - 2] + _amount(amount, language, True)


def _sign(sign: str, language: str) -> list[str]:
    if sign not in _CURRENCIES:
        return list(filter(None, _SIGNS.get(language[:2], {}).get(sign, "").split(",")))
    said = _num2words(2.0, language, "currency", currency=_CURRENCIES[sign], separator="|")
    names = [name for text in said for name in text.partition("|")[0].split()[1:2]]
    plurals = [name.removesuffix("s") + "s" for name in names if language.startswith("en")]
    return list(dict.fromkeys([*plurals, *names, *(name.removesuffix("s") for name in names)]))


def _choices(piece: re.Match[str], language: str) -> list[str]:
    if amount := piece["price"] or piece["cost"]:
        return _money(amount, piece["before"] or piece["after"], language)
    if piece["rank"]:
        return _num2words(int(piece["rank"]), language, "ordinal")
    if piece["decade"]:
        return [re.sub("y$", "ie", text) + "s" for text in _integer(piece["decade"], language)[:1]]
    if piece["amount"]:
        return _amount(piece["amount"], language, is_count=any(sign in piece.string for sign in "%:"))
    return _sign(piece["sign"], language) if piece["sign"] else [piece["letters"]]


@functools.lru_cache(4096)
def verbalize(word: str, language: str) -> tuple[str, ...]:
    """A word's readings, the likeliest first. A code such as X42 has none: its letters may be said anyhow."""
    pieces = list(_PIECE.finditer(unicodedata.normalize("NFC", word))) if language and len(word) <= 64 else []
    if not pieces or any(0 < len(piece["letters"] or "") <= 2 for piece in pieces):
        return ()
    choices = [list(dict.fromkeys(_choices(piece, language))) for piece in pieces]
    if not all(choices):
        return ()
    picks = list(itertools.islice(itertools.product(*(range(len(each)) for each in choices)), 1000))
    # The same choice for every piece, as for a telephone number, and then the choices nearest the first.
    picks = [tuple(0 for _ in choices), tuple(len(each) - 1 for each in choices), *sorted(picks, key=sum)]
    texts = (" ".join(" ".join(each[i] for each, i in zip(choices, pick, strict=True)).split()) for pick in picks)
    return tuple(filter(None, dict.fromkeys(texts)))[:MAX_READINGS]
