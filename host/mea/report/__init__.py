"""The report on a recording or on an experiment's log. See `docs/mea-report.md`.

`summary` computes its numbers, `figures` draws them, and `page` words them and writes the page.
"""
