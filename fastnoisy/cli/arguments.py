"""The arguments that several commands take."""

from typing import Annotated

import tyro

Unprefixed = tyro.conf.arg(name="")
DataFolder = Annotated[str, tyro.conf.arg(metavar="DATA")]
RunFolder = Annotated[str, tyro.conf.arg(metavar="RUN")]
OutFolder = Annotated[str, tyro.conf.arg(metavar="OUT")]
