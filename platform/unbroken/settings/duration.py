"""A run's length in epochs, kimg or tokens. launch/length.py turns it into `max_steps`."""

import re
from fractions import Fraction
from typing import Any, NamedTuple

_FORM = re.compile(r"((?:\d[\d_]*\.?\d*|\.\d+)(?:e[+-]?\d{1,2})?) ?(epochs?|kimg|tokens)", re.ASCII)
_MOST = 10**15


class Duration(NamedTuple):
    amount: Fraction
    unit: str  # epochs, kimg or tokens

    @classmethod
    def parse(cls, text: Any) -> "Duration":
        if not (match := isinstance(text, str) and _FORM.fullmatch(text.lower())):
            raise ValueError(
                "it should be a number with a unit, as in 3epochs, 200000kimg or 2e9tokens. "
                "For a number of steps, give max_steps"
            )
        if not 0 < float(number := match[1].replace("_", "")) < _MOST:
            raise ValueError("it should be above 0, and below 1e15")
        return cls(Fraction(number), "epochs" if match[2] == "epoch" else match[2])

    def __str__(self) -> str:
        """One text for each length, however it was written."""
        return f"{float(self.amount):.15g}{self.unit}"
