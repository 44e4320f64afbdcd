"""The `srforge` command. Nothing here imports torch before a command runs."""

from srforge.cli.app import main

__all__ = ["main"]
