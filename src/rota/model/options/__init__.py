"""The options of a job, each declared once, in table.py.

The command line, `#ROTA` lines, Python's keywords, `alter`, `show`, `--dry-run` and docs/reference.md all come from
that table. Any layer may import this. Every command does, so it must stay cheap to import.
"""
