"""Scores of folders and of models, comparisons between them, tables and the report."""

from srforge.evaluation.comparison import Difference, differences
from srforge.evaluation.report.html import write_report
from srforge.evaluation.report.tables import as_json, as_table, write_csv
from srforge.evaluation.results import Evaluation, Result
from srforge.evaluation.scoring.folders import score
from srforge.evaluation.scoring.networks import score_model

__all__ = [
    "Difference",
    "Evaluation",
    "Result",
    "as_json",
    "as_table",
    "differences",
    "score",
    "score_model",
    "write_csv",
    "write_report",
]
