"""A host with two GPUs in the sandbox, with stand-in device files, for Docker and Slurm."""

import functools
import shutil
from pathlib import Path

from tests.testbed import parts
from tests.testbed.rig import MPS_AGENT, PROGRAM
from tests.testbed.sandbox import TESTBED
from tests.testbed.waiting import eventually


class GpuHost:
    """The agent and NVIDIA's daemons run in the sandbox, so they see its containers and jobs."""

    def __init__(self, box, rig):
        self.box, self.rig = box, rig
        rig.gpus(2)
        rig.stand_in_server()
        rig.env |= {name: box.env[name] for name in ("WORK", "K8S_BIN")}
        rig.env["PATH"] += ":/usr/sbin:/sbin"
        rig.env["DOCKER_HOST"] = "unix:///run/docker.sock"  # the sandbox has a /run of its own
        self.inside = TESTBED / "sandbox.sh", "exec"
        self.config = rig.dir / "config.toml"
        self.config.write_text("")
        box.up()
        box.inside(TESTBED / "gpu-nodes.sh")
        box.inside("ln", "-sf", MPS_AGENT, "/usr/local/bin/mps-agent")
        rig.run("--config", self.config, prefix=self.inside)
        rig.wait("ready", "gpu1")

    def cli(self, *words, prefix=(), **options):
        return self.rig.cli(*words, prefix=(*self.inside, *prefix), program=PROGRAM, **options)

    def sh(self, script, **options):
        """Run a shell script as a user would type it, with Debian's Docker client."""
        script = f"PATH=$PATH:/usr/local/bin; cd {self.rig.dir}; {script}"
        return self.rig.cli("-c", script, prefix=self.inside, program=["sh"], **options)

    def wait(self, condition, *logs):
        def story():
            return "".join((self.box.work / f"log/{log}.log").read_text()[-3000:] for log in logs)

        return eventually(condition, story, 60, 0.2)

    def start_docker(self):
        """Start Docker, with `rootfs` as the image `cuda`."""
        self.box.inside(TESTBED / "docker.sh", self.rootfs)

    @functools.cached_property
    def rootfs(self):
        """A directory with a shell, `cuinit` and the real libcuda."""
        image = self.box.work / "image"
        (image / "bin").mkdir(parents=True)
        programs = [parts.cuinit(), *map(shutil.which, ("sh", "env", "sleep"))]
        for program in programs:
            shutil.copy(program, image / "bin")
        library = self.rig.nvidia / "lib/libcuda.so.1"
        needed = self.box.outside("ldd", library, *programs).stdout.split()
        for path in {Path(word) for word in needed if word[0] == "/" and word[-1] != ":"}:
            (copy := image / path.relative_to("/")).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, copy)
        shutil.copy(library, image / "lib")
        return image

    def start_slurm(self):
        self.box.inside(TESTBED / "slurm.sh", parts.REPO / "examples/slurm-task-prolog")
