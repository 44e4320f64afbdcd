"""Scores of folders and of models, comparisons between them, tables and the report."""

from srforge.evaluation.comparison import Difference, differences
from srforge.evaluation.folders import score
from srforge.evaluation.networks import score_model
from srforge.evaluation.report import write_report
from srforge.evaluation.results import Evaluation, Result
from srforge.evaluation.tables import as_json, as_table, write_csv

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
