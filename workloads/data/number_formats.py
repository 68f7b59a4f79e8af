"""Writes a workbook's number as Excel shows it. The zeros of 007 and the sign of $5 are in the format alone."""

import decimal
import functools
import math
import re
from typing import NamedTuple

from openpyxl.styles.numbers import BUILTIN_FORMATS

_LONGEST_FORMAT = 255
_ACCOUNTING = BUILTIN_FORMATS[44]
_PART = re.compile(
    r"""
    "(?P<quoted>[^"]*)" | \\(?P<escaped>.) | \[\$(?P<currency>[^]-]*)[^]]*]
    | (?P<unseen>[_*]. | \[(?:[a-z]+ | color\ ?\d+)])
    | (?P<code>general | e[+-]0+ | [0#?.,;%@/[])
    | (?P<plain>.)
    """,
    re.VERBOSE | re.IGNORECASE | re.DOTALL,
)
# In a section's shape, "x" stands for a text.
_NUMBER = re.compile(r"(?P<whole>(?:[x%]*[0#?](?:,(?=[0#?]))?)*)x*(?:\.(?P<decimals>[0#?]*))?(?P<thousands>,*)[x%]*")
# Excel's General, and the forms that write the very same number in another way.
_AS_GENERAL = re.compile(r"x*(?:g|@|[0#?]+(?:\.[0#?]*)?e|[0#?x]+/[0#?x]+)x*")


class _Part(NamedTuple):
    code: str
    text: str = ""


def shown(value: float, number_format: str) -> str | None:
    """Returns `value` in `number_format`, with English separators. None if that has a condition or an unknown code."""
    sections = _sections(number_format)
    if not (sections and math.isfinite(value)):
        return None
    index = 1 if value < 0 and len(sections) > 1 else 2 if value == 0 and len(sections) > 2 else 0
    digits = str(abs(value)) if isinstance(value, int) else f"{abs(value):.15g}"  # as many as Excel shows
    text = _in_section(digits, sections[index])
    return text and ("-" if value < 0 and index == 0 else "") + text.strip()


@functools.lru_cache(maxsize=256)
def _sections(number_format: str) -> list[list[_Part]] | None:
    """Returns the parts of the formats for positive numbers, negative ones and zero, as far as there are any."""
    if number_format == _ACCOUNTING:  # openpyxl's copy lacks the semicolons
        number_format = number_format.replace("_)_(", "_);_(").replace(r"\)_(", r"\);_(")
    sections: list[list[_Part]] = [[]]
    for found in _PART.finditer(number_format or "General"):
        if found["code"] == ";":
            sections.append([])
        elif found["code"]:
            sections[-1].append(_Part(found["code"][0].lower(), "%" if found["code"] == "%" else ""))
        elif not found["unseen"]:
            sections[-1].append(_Part("x", found[str(found.lastgroup)]))
    has_condition = any(part.code == "[" for section in sections for part in section)
    return None if has_condition or len(number_format) > _LONGEST_FORMAT else sections


def _in_section(value: str, parts: list[_Part]) -> str | None:
    shape = "".join(part.code for part in parts)
    if _AS_GENERAL.fullmatch(shape):
        start, end = len(shape) - len(shape.lstrip("x")), len(shape.rstrip("x"))
        after = [] if "/" in shape else parts[end:]  # a fixed denominator
        return f"{_joined(parts[:start])}{value}{_joined(after)}"
    if not (number := _NUMBER.fullmatch(shape)):
        return None
    places = number["decimals"] or ""
    with decimal.localcontext(prec=1000, rounding=decimal.ROUND_HALF_UP):
        scaled = decimal.Decimal(value).scaleb(2 * shape.count("%") - 3 * len(number["thousands"]))
        whole, _, decimals = f"{scaled:.{len(places)}f}".partition(".")
    decimals = decimals.rstrip("0").ljust(places.rfind("0") + 1, "0")
    slots = re.sub("[x%,]", "", number["whole"])
    digits = list(whole.lstrip("0").rjust(len(slots.lstrip("#?")), "0"))
    if "," in number["whole"]:
        digits[:-1] = [d + "," if (len(digits) - at) % 3 == 1 else d for at, d in enumerate(digits[:-1])]
    # Digits fill their places from the right, and the first place takes all that are left.
    texts, first = [], re.search("[0#?.]", shape)
    for at, (code, text) in reversed(list(enumerate(parts))):
        if code == ".":
            text = f".{decimals}" if decimals else ""
        if first and at == first.start():
            text = "".join(digits) + text
        elif code in "0#?" and at < number.end("whole") and digits:
            text = digits.pop()
        texts.append(text)
    return "".join(reversed(texts))


def _joined(parts: list[_Part]) -> str:
    return "".join(part.text for part in parts)
