"""Parsing and formatting the lines of an ARPA file's sections."""

import math

import numpy as np

from pathsum.kernels.common.cpu.launch import Array, kernel, step
from pathsum.kernels.ngram.cpu_words import NEWLINE, SPACE, TAB, Index, ends_field, read_word, skip_blanks

PLUS, MINUS, POINT, ZERO, LETTER_E = b"+-.0e"
INF = tuple(b"inf")
_POWERS = 10.0 ** np.arange(23)


@step
def _read_digits(text: Array, at: int, value: float) -> tuple[float, int]:
    while ZERO <= text[np.uint64(at)] <= ZERO + 9:
        value = value * 10 + (text[np.uint64(at)] - ZERO)
        at += 1
    return value, at


@step
def _read_sign(text: Array, at: int) -> tuple[float, int]:
    return -1.0 if text[at] == MINUS else 1.0, at + (text[at] == MINUS or text[at] == PLUS)


@step
def _read_number(text: Array, begin: int) -> tuple[float, int]:
    """A field in decimal or scientific notation, or inf, and where it ends. Anything else is NaN."""
    sign, first = _read_sign(text, begin)
    if text[first] | 32 == INF[0] and text[first + 1] | 32 == INF[1] and text[first + 2] | 32 == INF[2]:
        return sign * math.inf if ends_field(text[first + 3]) else math.nan, first + 3
    value, at = _read_digits(text, first, 0.0)
    digits, exponent = at - first, 0.0
    if text[at] == POINT:
        value, end = _read_digits(text, at + 1, value)
        digits, exponent, at = digits + end - at - 1, float(at + 1 - end), end
    if text[at] | 32 == LETTER_E:
        direction, first = _read_sign(text, at + 1)
        power, at = _read_digits(text, first, 0.0)
        exponent += direction * power if at > first else math.nan
    if not (0 < digits < 300 and abs(exponent) < 300 and ends_field(text[at])):
        return math.nan, at
    return sign * (value / _POWERS[int(-exponent)] if -23 < exponent <= 0 else value * 10.0**exponent), at


@kernel
def parse_kernel(
    index: Index, text: Array, at: int, line: int, limit: float, words: Array, weights: Array, lines: Array
) -> tuple[int, int, int]:
    """Fill the rows of `words` (N×order), `weights` (2×N) and `lines`, up to the first line that is not a plain n-gram
    with weights below `limit`. The words of 1-grams join the index. Returns the rows filled, and that line's place and
    number.
    """
    count, order = 0, words.shape[1]
    while at < len(text) and count < len(words):
        end = skip_blanks(text, at)
        if text[end] != NEWLINE:
            log_prob, end = _read_number(text, end)
            first, backoff, is_plain = skip_blanks(text, end), 0.0, log_prob < limit
            for column in range(order):
                end = skip_blanks(text, end)
                is_plain = is_plain and text[end] != NEWLINE
                if is_plain:
                    words[count, column], end = read_word(index, text, end, False)
                    is_plain = (words[count, column] < 0) == (order == 1)
            end = skip_blanks(text, end)
            if text[end] != NEWLINE:
                backoff, end = _read_number(text, end)
                end = skip_blanks(text, end)
            if not (is_plain and backoff < limit and text[end] == NEWLINE):
                break
            if order == 1:
                words[count, 0], _ = read_word(index, text, first, True)
            weights[0, count], weights[1, count], lines[count] = log_prob, backoff, line
            count += 1
        at, line = end + 1, line + 1
    return count, at, line


@step
def _write_number(text: Array, at: int, natural_log: float) -> int:
    """Its log10, to seven digits or decimals, without zeros at the end."""
    size, decimals = abs(natural_log) / math.log(10), 7
    while size >= _POWERS[7 - decimals] and decimals:
        decimals -= 1
    units = round(size * _POWERS[decimals])
    while decimals and units % 10 == 0:
        units, decimals = units // 10, decimals - 1
    text[at], digits = MINUS, decimals + 1
    while units >= _POWERS[digits]:
        digits += 1
    end = at = at + (natural_log < 0 and units > 0) + digits + (decimals > 0)
    for digit in range(digits):
        if decimals and digit == decimals:
            at -= 1
            text[at] = POINT
        at -= 1
        text[at], units = ZERO + units % 10, units // 10
    return end


@kernel
def format_kernel(
    spellings: Array, offsets: Array, words: Array, log_probs: Array, backoffs: Array, text: Array
) -> int:
    """Write the lines of N×order `words`, and return their bytes. Word i is at offsets[i], and ends with a newline."""
    at = 0
    for i in range(len(words)):
        at = _write_number(text, at, log_probs[i])
        for column in range(words.shape[1]):
            text[at] = SPACE if column else TAB
            for offset in range(offsets[words[i, column]], offsets[words[i, column] + 1] - 1):
                at += 1
                text[np.uint64(at)] = spellings[np.uint64(offset)]
            at += 1
        if backoffs[i]:
            text[at] = TAB
            at = _write_number(text, at + 1, backoffs[i])
        text[at] = NEWLINE
        at += 1
    return at
