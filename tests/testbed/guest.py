"""A `Node` whose kubelet runs in an emulated Debian guest, with systemd and pure cgroup v2.

The control plane stays native. The emulator runs in the sandbox, so the guest has no way out.
Everything there is many times slower, so start one pod at a time, and measure no latency. Of the
node's files, only `share` can be reached from outside.
"""

import json

from tests.testbed import parts
from tests.testbed.cluster import kai_objects
from tests.testbed.images import build_image
from tests.testbed.node import Node
from tests.testbed.sandbox import TESTBED

GUEST = parts.PARTS / "guest"


class GuestNode(Node):
    patience = 400

    def start(self):
        box, image = self.box, build_image(self.box)
        if not (GUEST / "root.img").exists():
            box.outside(TESTBED / "guest-build.sh", GUEST)
        box.env["GUEST"] = str(GUEST)
        self.share = box.work / "share"
        self.install_driver(self.share / "driver")
        box.up()
        box.inside(TESTBED / "control-plane.sh")
        box.inside(TESTBED / "guest.sh", "up", image)
        self.apply(*kai_objects())

    def run(self, *argv, check=True):
        return self.box.inside(TESTBED / "guest.sh", "exec", *argv, check=check).stdout.strip()

    def group(self, name):
        return json.loads(self.run("cat", f"/run/mps-agent/{name}/status.json"))
