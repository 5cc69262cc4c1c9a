"""Audio that a shell command writes. A corpus is someone else's file, so its commands run only on request."""

from harken.audio.source import Source
from harken.data.formats import values
from harken.data.formats.reading import ReadOptions
from harken.data.formats.values import BadRow, shown


def command_source(command: str, options: ReadOptions) -> Source:
    """The folder in which it runs is left for `anchor` to fill in."""
    command = values.string(command, "command").strip().removesuffix("|").rstrip()
    if not options.allow_commands:
        raise BadRow(
            "command_not_allowed",
            f"The audio comes from the shell command {shown(command)}, and commands do not run unless you "
            "allow them. If you trust this corpus, add --allow-commands "
            "(in training, data.allow_commands=true).",
        )
    return Source("", "command", command)
