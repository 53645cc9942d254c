"""`python -m harness` is the same as `yuriibench`, and needs no installation."""

from harness.cli import main

if __name__ == "__main__":
    main()
