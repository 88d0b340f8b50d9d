"""A compiled parser for lines of plain numbers, several times as quick as NumPy's and with the same bits.

It declines whatever is unusual, and leaves that to NumPy.
"""

from fractions import Fraction

import numpy as np

from voxloom.runtime.jit import cpu_inline, cpu_kernel

_TAB, _NEWLINE, _SPACE, _PLUS, _MINUS, _POINT, _ZERO, _A, _E, _N = b"\t\n +-.0aen"
_LOWER = 32  # the bit that makes a letter lower case
_MOST_DIGITS = 19  # that fit 64 bits
_REACH = 200  # powers of ten whose products neither overflow nor lose bits to underflow
# Each power of ten, as a float and what that leaves over.
_POWERS = np.array(
    [
        (float(power), float(power - Fraction(float(power))))
        for power in (Fraction(10) ** e for e in range(-_REACH, _REACH + 1))
    ]
)


@cpu_inline
def _halves(value: float) -> tuple[float, float]:
    """Veltkamp's split, into parts whose products are exact."""
    wide = value * (2.0**27 + 1)
    high = wide - (wide - value)
    return high, value - high


@cpu_inline
def _scaled(digits: np.uint64, exponent: int, powers: np.ndarray) -> float:
    """Return the float nearest to digits * 10**exponent, or -1 if some 100 bits of the product leave that open."""
    if abs(exponent) > _REACH:
        return -1.0
    high, low = float(digits & ~np.uint64(2047)), float(digits & np.uint64(2047))  # both exact
    value = high + low
    low -= value - high
    power = powers[exponent + _REACH, 0]
    product = value * power
    a, b = _halves(value)
    c, d = _halves(power)
    error = a * c - product + a * d + b * c + b * d  # Dekker's exact remainder of the product
    error += value * powers[exponent + _REACH, 1] + low * power
    doubt = product * 2.0**-96
    result = product + (error + doubt)
    return result if result == product + (error - doubt) else -1.0


@cpu_inline
def _number(text: np.ndarray, at: int, powers: np.ndarray) -> tuple[float, int]:
    """Return the number at `at` and where it ends, or an end of -1."""
    sign = -1.0 if text[at] == _MINUS else 1.0
    if text[at] == _MINUS or text[at] == _PLUS:
        at += 1
    if text[at] | _LOWER == _N and text[at + 1] | _LOWER == _A and text[at + 2] | _LOWER == _N:
        return np.nan, at + 3
    digits, significant, first, point = np.uint64(0), 0, at, -1
    while True:
        if _ZERO <= text[at] <= _ZERO + 9:
            digits = digits * np.uint64(10) + np.uint64(text[at] - _ZERO)
            significant += significant > 0 or text[at] != _ZERO
        elif text[at] == _POINT and point < 0:
            point = at
        else:
            break
        at += 1
    if at - first == (point >= 0) or significant > _MOST_DIGITS:
        return 0.0, -1
    exponent = 0 if point < 0 else point + 1 - at
    if text[at] | _LOWER == _E:
        direction = -1 if text[at + 1] == _MINUS else 1
        at += 2 if text[at + 1] == _MINUS or text[at + 1] == _PLUS else 1
        first, written = at, 0
        while _ZERO <= text[at] <= _ZERO + 9 and at < first + 4:
            written = 10 * written + (text[at] - _ZERO)
            at += 1
        if at == first:
            return 0.0, -1
        exponent += direction * written
    value = _scaled(digits, exponent, powers)
    return sign * value, -1 if value < 0 else at


@cpu_kernel
def _scan(text: np.ndarray, delimiter: int, powers: np.ndarray, table: np.ndarray) -> int:
    # Fills rows of `table` from `text`, and returns how many, or -1. A delimiter of 0 is any run of blanks.
    # `text` ends with a newline, at which every inner loop stops.
    at = row = column = 0
    wanted, separated = False, True  # a number must come next; one may
    while at < len(text):
        if text[at] == _NEWLINE:
            if wanted or 0 < column < table.shape[1]:
                return -1
            row, column, separated = row + (column > 0), 0, True
        elif text[at] == delimiter and delimiter:
            if separated:
                return -1
            wanted = separated = True
        elif text[at] == _SPACE or text[at] == _TAB:
            separated = separated or not delimiter
        else:
            value, at = _number(text, at, powers)
            if at < 0 or not separated or row == table.shape[0] or column == table.shape[1]:
                return -1
            table[row, column] = value
            column, wanted, separated = column + 1, False, False
            continue
        at += 1
    return row


def scan(lines: list[str], width: int, delimiter: str | None) -> np.ndarray | None:
    """Return lines of `width` numbers as a float64 table, less the blank ones, or None to decline."""
    text = np.frombuffer("\n".join([*lines, ""]).encode(), np.uint8)
    table = np.empty((min(len(lines), len(text) // (2 * width)), width))
    rows = _scan(text, ord(delimiter or "\0"), _POWERS, table) if lines and (delimiter or " ") in " \t,;|" else -1
    return table[:rows] if rows > 0 else None
