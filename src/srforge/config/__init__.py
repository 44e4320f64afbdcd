"""YAML to objects, knowing where each key stands."""

from srforge.config.loading import load
from srforge.config.resolver import ConfigResolver
from srforge.config.source import ManyProblemsError

__all__ = ["ConfigResolver", "ManyProblemsError", "load"]
