"""`report.html`: one file that explains a run or an evaluation, and works offline."""

from harken.report.page import RunFacts, ScoredSet, write_report

__all__ = ["RunFacts", "ScoredSet", "write_report"]
