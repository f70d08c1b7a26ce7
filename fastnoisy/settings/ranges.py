"""The types of settings, with the values that each allows."""

from typing import Annotated, Literal

from annotated_types import Ge, Gt, Le, Lt

Count = Annotated[int, Ge(1)]
Fraction = Annotated[float, Ge(0), Le(1)]
Share = Annotated[float, Gt(0), Le(1)]
Weight = Annotated[float, Ge(0), Lt(1e9)]
Side = Annotated[int, Ge(8), Le(4096)]
Switch = Literal["auto", "on", "off"]
