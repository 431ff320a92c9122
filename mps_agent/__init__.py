"""mps-agent supervises NVIDIA's Multi-Process Service.

The Python API is private. The contract is the command line, the files, the annotations and
the metrics.
"""

__version__ = "0.4.0"
