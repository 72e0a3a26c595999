"""`python -m radioformer_fast` is the `radioformer` command."""

from .cli import main

main()
