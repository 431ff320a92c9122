"""What a new Python breaks first. `make test-pythons` runs this on other versions too."""

import subprocess
import sys

IMPORT_ALL = """
import importlib, pkgutil, mps_agent
for module in pkgutil.walk_packages(mps_agent.__path__, "mps_agent."):
    importlib.import_module(module.name)
from mps_agent.cli.app import dispatch
dispatch(["--help"])
"""


def test_every_module_and_command_loads_without_a_warning():
    argv = [sys.executable, "-W", "default", "-c", IMPORT_ALL]
    result = subprocess.run(argv, capture_output=True, text=True)
    assert (result.returncode, result.stderr, "verify" in result.stdout) == (0, "", True)
