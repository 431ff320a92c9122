"""Simulates a GPU and MPS. Only `--simulate` and tests load it.

`control.py` and `server.py` run as scripts and import only the standard library. The control
program keeps the real one's quirks; `tests/mps/test_conformance.py` holds both to the same answers.
"""
