"""The ways in which a command ends early without a traceback."""

import difflib
from collections.abc import Iterable


class HarkenError(Exception):
    """A mistake that the user can mend. The message gives the place, the value, the rule and the remedy.

    The command line prints it without a traceback and exits with status 2.
    """

    exit_status = 2


class RankLost(HarkenError):
    """Another process of the run is gone, which need not be the user's doing."""

    exit_status = 3


class StoreError(HarkenError):
    """A remote store stays out of reach. That is no row's fault, so it stops the work and skips none."""


class Interrupted(SystemExit):
    """A signal stopped the work at a safe point. Uncaught, it ends the program with the signal's status."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(128 + signal_number)
        self.signal_number = signal_number
        self.exit_status = 128 + signal_number


def suggest(name: str, valid: Iterable[str]) -> str:
    """The remedy for an unknown `name`: the nearest valid one, or else all of them."""
    choices = sorted(valid)
    nearest = difflib.get_close_matches(name, choices, n=1)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {', '.join(choices)}."
