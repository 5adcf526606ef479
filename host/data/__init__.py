"""Users' data: labelled data sets (`datasets`, `sequences`), tables (`tables`), and what a network has seen
(`provenance`). `answers` runs a network on samples, and `prediction` on a user's files.
"""
