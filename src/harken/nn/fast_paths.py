"""Switches for the paths that stand in for plain torch. Training checks each one before step 1."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

log = logging.getLogger(__name__)


@dataclass
class FastPath:
    name: str
    on: bool

    @contextmanager
    def turned(self, on: bool) -> Iterator[None]:
        before, self.on = self.on, on
        try:
            yield
        finally:
            self.on = before

    def give_up(self, cause: Exception | str) -> None:
        self.on = False
        reason = (str(cause).strip() or type(cause).__name__).splitlines()[0]
        log.warning(
            f"Plain torch takes the place of {self.name} ({reason}). The run is slower, and still right."
        )


ALLOWED = os.environ.get("HARKEN_FAST_PATHS") != "0"
KERNELS = FastPath("the fused CPU kernels", on=ALLOWED)
# What these two do depends on the card, the driver and torch, so they are off until they have been checked.
VARIABLE_LENGTH = FastPath("variable-length attention", on=False)
COMPILED = FastPath("compiled blocks", on=False)
