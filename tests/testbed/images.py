"""These images run on the real kubelet. `make images` builds them in advance."""

import contextlib
import fcntl
import hashlib
import os
import shutil
from pathlib import Path

from tests.testbed import parts, release
from tests.testbed.sandbox import TESTBED, Sandbox

IMAGE = "localhost/mps-agent:test"
BASE = parts.PARTS / "base.tar"


def build_image(box):
    """From the Dockerfile, on a Debian base since no registry need be reachable."""
    names = ["Dockerfile.ubuntu", "pyproject.toml", "constraints.txt"]
    sources = [*map(parts.REPO.joinpath, names), *sorted(parts.REPO.glob("mps_agent/**/*.py"))]
    return _build(box, IMAGE, parts.REPO, sources)


def build_release_image(box):
    """Our image with the release's package in it, which spares a second round of pip."""
    release.source()
    recipe = parts.REPO / "tests/testbed/Dockerfile.release"
    return _build(box, release.IMAGE, release.SITE, [recipe], build_image(box).name)


def _build(box, name, context, sources, parent=""):
    """Return an image's archive, which is kept until a source changes. The first is its recipe."""
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, sources)) + parent.encode()).hexdigest()
    tag = name.rpartition(":")[2]
    archive = parts.PARTS / f"image-{tag}-{digest[:12]}.tar"
    with (parts.PARTS / "image.lock").open("w") as lock:  # two test workers may get here at once
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not BASE.exists():
            box.outside(TESTBED / "base-rootfs.sh", box.work / "base.tar")
            shutil.move(box.work / "base.tar", BASE)
        if not archive.exists():
            for old in parts.PARTS.glob(f"image-{tag}-*.tar"):
                old.unlink()
            env = {"WORK": str(parts.PARTS), "CA_BUNDLE": os.environ.get("SSL_CERT_FILE", "")}
            script, draft = TESTBED / "build-image.sh", box.work / "image.tar"
            box.outside(script, BASE, context, name, draft, "-f", sources[0], env=env)
            shutil.move(draft, archive)
    return archive


if __name__ == "__main__":
    with contextlib.closing(Sandbox("buildah", "mmdebstrap")) as sandbox:
        build_release_image(sandbox)
