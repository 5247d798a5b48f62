"""`python -m ndflow` is the `ndflow` command."""

from ndflow._cli import main

if __name__ == "__main__":
    raise SystemExit(main())
