"""The commands parse, call and print.

They import late, so that each starts quickly, and so that `kubectl mps` loads nothing of Linux's.
"""
