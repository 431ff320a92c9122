"""Build one archive that runs mps-agent on a node that has Python, but no network and no pip."""

import argparse
import json
import platform
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from mps_agent import __version__

REPO = Path(__file__).resolve().parents[1]
MAX_MIB = 60
GLIBC_MINOR = 28  # RHEL 8, the oldest system that the wheels are built for
ARCHITECTURES = {"x86_64": "x86_64", "amd64": "x86_64", "aarch64": "aarch64", "arm64": "aarch64"}


def python_version(text: str) -> str:
    if not re.fullmatch(r"3\.[1-9][0-9]", text) or int(text[2:]) < 11:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not 3.11 or later. Give the first two numbers of the node's `python3 -V`."
        )
    return text


def install(lib: Path, python: str, arch: str, *options: str) -> None:
    """Unpack the pinned wheels for a node's Python and architecture into a directory.

    This takes uv, since pip would pick the dependencies that suit the Python that runs it.
    """
    argv = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--only-binary=:all:"]
    argv += [f"--python-version={python}", f"--python-platform={arch}-manylinux_2_{GLIBC_MINOR}"]
    argv += [f"--target={lib}", "--link-mode=copy", "-r", "pyproject.toml", "-c", "constraints.txt"]
    if subprocess.run([*argv, *options], cwd=REPO).returncode:
        sys.exit(
            f"bundle: the pinned wheels cannot be had for Python {python} on {arch}. Choose "
            "another Python, or move the pin that is named above in constraints.txt."
        )


def assemble(top: Path, python: str, arch: str) -> None:
    lib = top / "lib"
    install(lib, python, arch)
    shutil.rmtree(lib / "bin", ignore_errors=True)  # these scripts name the builder's Python
    for unused in ("kubernetes/aio", "kubernetes/client/api"):  # as in the image
        shutil.rmtree(lib / unused)
    caches = shutil.ignore_patterns("__pycache__")
    shutil.copytree(REPO / "mps_agent", lib / "mps_agent", ignore=caches)
    shutil.copy(REPO / "scripts/bundle-launcher", top / "mps-agent")
    shutil.copy(REPO / "LICENSE", top)
    fits = {"python": python, "arch": arch, "glibc": f"2.{GLIBC_MINOR}"}
    (top / "bundle.json").write_text(json.dumps(fits) + "\n")


def for_everyone(member: tarfile.TarInfo) -> tarfile.TarInfo:
    """Give a file to root and let all read it, whoever built it and with whatever umask."""
    member.uid = member.gid = 0
    member.uname = member.gname = "root"
    member.mode = 0o755 if member.mode & 0o100 else 0o644
    return member


def main() -> None:
    parser = argparse.ArgumentParser(prog="bundle", description=__doc__)
    own = "{}.{}".format(*sys.version_info)
    parser.add_argument("--python", type=python_version, default=own, help="the node's version")
    parser.add_argument("--arch", choices=ARCHITECTURES, default=platform.machine())
    parser.add_argument("--into", type=Path, default=REPO / "dist", help="the archive's directory")
    parser.add_argument("--resolve-only", action="store_true", help="only check that wheels exist")
    options = parser.parse_args()
    python, arch = options.python, ARCHITECTURES[options.arch]

    with tempfile.TemporaryDirectory() as scratch:
        top = Path(scratch, "mps-agent")
        if options.resolve_only:
            install(top, python, arch, "--dry-run")
            print(f"The pins resolve for Python {python} on {arch}.")
            return
        assemble(top, python, arch)
        draft = Path(scratch, f"mps-agent-{__version__}-python{python}-{arch}.tar.gz")
        with tarfile.open(draft, "w:gz", compresslevel=6) as archive:
            archive.add(top, top.name, filter=for_everyone)
        mib = draft.stat().st_size / (1 << 20)
        if mib >= MAX_MIB:
            sys.exit(f"bundle: {mib:.0f} MiB is not under {MAX_MIB}. Leave out a dependency.")
        options.into.mkdir(parents=True, exist_ok=True)
        print(f"{shutil.move(draft, options.into / draft.name)} ({mib:.1f} MiB)")


if __name__ == "__main__":
    main()
