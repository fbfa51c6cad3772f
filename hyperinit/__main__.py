"""``python -m hyperinit`` is the ``hyperinit`` command."""

from hyperinit.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
