"""Scores of folders and of models, comparisons between them, tables and the report."""

from srforge.evaluation.comparison import Difference, difference, differences
from srforge.evaluation.groups import by_group
from srforge.evaluation.report.figure import write_figure
from srforge.evaluation.report.html import write_report
from srforge.evaluation.report.records import as_json, write_csv
from srforge.evaluation.report.tables import as_paper_table, as_table
from srforge.evaluation.results import Evaluation, Result
from srforge.evaluation.scoring.folders import score
from srforge.evaluation.scoring.networks import score_model

__all__ = [
    "Difference",
    "Evaluation",
    "Result",
    "as_json",
    "as_paper_table",
    "as_table",
    "by_group",
    "difference",
    "differences",
    "score",
    "score_model",
    "write_csv",
    "write_figure",
    "write_report",
]
