"""Namespaces of our own, with no way out, for a real kubelet or systemd."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.testbed import cgroups, findings, parts

TESTBED = parts.REPO / "tests/testbed/scripts"


class Sandbox:
    def __init__(self, *programs):
        parts.need_root()
        if cgroups.PURE_V2:
            enabled = cgroups.hands_down_controllers(*cgroups.parents())
            parts.need(enabled, f"cpu, memory and pids in {cgroups.ROOT}/cgroup.subtree_control")
        else:
            parts.need((cgroups.ROOT / "unified").exists(), "cgroup v2, or the v1 hybrid layout")
        parts.need_programs("ip", "nsenter", "pgrep", *programs)
        self.work = Path(tempfile.mkdtemp(prefix="mps-box-", dir=parts.SCRATCH))
        self.work.chmod(0o755)
        self.env = os.environ | {
            "WORK": str(self.work),
            "K8S_BIN": str(parts.PARTS / "kubernetes/bin"),
            "TEST_PYTHON": sys.executable,
        }

    def up(self):
        self.outside(TESTBED / "sandbox.sh", "up")
        self.files = Path(f"/proc/{(self.work / 'pid/init').read_text().strip()}/root")

    def close(self):
        if (self.work / "pid/init").exists():
            self.outside(TESTBED / "sandbox.sh", "down")
        shutil.rmtree(self.work)

    def outside(self, *argv, check=True, stdin=None, env=None):
        result = subprocess.run(
            [str(word) for word in argv],
            env=self.env | (env or {}),
            input=stdin or "",
            capture_output=True,
            text=True,
            timeout=600,
        )
        assert not check or result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
        return findings.note(result)

    def inside(self, *argv, **options):
        return self.outside(TESTBED / "sandbox.sh", "exec", *argv, **options)
