"""`python -m srforge` is the `srforge` command."""

from srforge.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
