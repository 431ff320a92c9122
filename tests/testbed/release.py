"""The release that the upgrade tests start from, installed from git beside the working tree."""

import fcntl
import functools
import subprocess
import sys

from tests.testbed import parts

COMMIT = "b85be78"
IMAGE = f"localhost/mps-agent:{COMMIT}"
HOME = parts.PARTS / f"release-{COMMIT}"
SITE = HOME / "site"


@functools.cache
def source():
    """Return the release's checkout, which is made and installed on first use."""
    found = subprocess.run(["git", "-C", parts.REPO, "cat-file", "-e", COMMIT], capture_output=True)
    parts.need(found.returncode == 0, f"a git checkout with the history back to {COMMIT}")
    HOME.mkdir(parents=True, exist_ok=True)
    with (HOME / "lock").open("w") as lock:  # several test workers may get here at once
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (SITE / "bin/mps-agent").exists():
            _install()
    return HOME / "source"


def _install():
    (checkout := HOME / "source").mkdir(exist_ok=True)
    archive = subprocess.check_output(["git", "-C", parts.REPO, "archive", COMMIT])
    subprocess.run(["tar", "-x", "-C", checkout], input=archive, check=True)
    pip = sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--upgrade"
    subprocess.run([*pip, "--target", SITE, checkout], check=True)


def program():
    """Return the command line of an `mps-agent` that imports the release, and not our tree."""
    source()
    return "env", f"PYTHONPATH={SITE}", sys.executable, "-P", SITE / "bin/mps-agent"


def chart():
    return source() / "charts/mps-agent"
