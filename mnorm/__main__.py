"""`python -m mnorm`, as torchrun needs it."""

from mnorm.cli.main import run

if __name__ == "__main__":
    run()
