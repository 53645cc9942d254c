"""What a suite asks of its results: the [[claim]]s to judge, and how [report] shows each arm.

An arm is written as a rule, a control's name, or `RULE:CONTROL`.
"""

import re
from typing import Annotated, Self

from pydantic import AfterValidator, NonNegativeFloat, StringConstraints, model_validator

from baselines.settings import Settings

Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


class Claim(Settings):
    """The arm `better` reaches a lower validation loss than the arm `than`, by at least `by` nats."""

    name: Text
    better: Text
    than: Text
    by: NonNegativeFloat = 0.0

    @model_validator(mode="after")
    def _compares_two_arms(self) -> Self:
        if self.better == self.than:
            raise ValueError(f"`better` and `than` must be two different arms, but both are {self.than!r}")
        return self


def _known_colour(colour: str) -> str:
    from PIL.ImageColor import (
        colormap,
    )  # Pillow has the CSS names too, and loads far quicker than matplotlib.

    colour = colour.lower()
    if colour not in colormap and not re.fullmatch(r"#([0-9a-f]{3}){1,2}", colour):
        raise ValueError(f'{colour!r} is no colour: write "#rrggbb", or a CSS name such as "teal"')
    return colour


class ReportSettings(Settings):
    """A suite's [report] table. A key that is None or empty leaves the choice to the report."""

    baseline: Text | None = None
    names: dict[str, Text] = {}
    colours: dict[str, Annotated[Text, AfterValidator(_known_colour)]] = {}
    order: list[Text] = []
    titles: bool | None = None

    @property
    def arms(self) -> list[str]:
        return [*filter(None, [self.baseline]), *self.names, *self.colours, *self.order]

    def updated(self, newer: Self) -> Self:
        """What `newer` says wins. Names and colours are replaced arm by arm."""
        by_arm = {"names": self.names | newer.names, "colours": self.colours | newer.colours}
        return self.model_copy(update=newer.model_dump(exclude_defaults=True) | by_arm)
