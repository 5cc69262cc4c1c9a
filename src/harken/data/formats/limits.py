"""Sizes past which an input is refused. Real corpora stay far below them; docs/formats.md lists them."""

MIB = 2**20

LINE_CHARACTERS = 16 * MIB
"""One line, or one object of a JSON array. A Lhotse cut with hours of word alignments takes a few MiB."""

LINES_ABOVE_HEADER = 50
LINES_IN_CELL = 100

UNPACKED_RATIO = 500
"""Manifests shrink up to about 50 times. Only a run of identical bytes comes near deflate's 1,032."""

WORKBOOK_BYTES = 2048 * MIB


def unpacked_bytes(packed_bytes: int) -> int:
    """The most that a compressed file of this size may hold."""
    return max(16 * MIB, UNPACKED_RATIO * packed_bytes)
