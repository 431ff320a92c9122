"""`exec` on a host with two GPUs, and under a real Docker and a real Slurm, in one sandbox."""

import contextlib
import json
import re
import shlex
from pathlib import Path

import pytest

from mps_agent.model.limits import MEMORY_VARIABLE, PIPE_VARIABLE, THREADS_VARIABLE
from tests.testbed import parts
from tests.testbed.cgroups import own_cgroup
from tests.testbed.gpu_host import GpuHost
from tests.testbed.rig import AS_NOBODY, MPS_AGENT, Rig, uuid
from tests.testbed.sandbox import Sandbox

pytestmark = pytest.mark.xdist_group("docker-and-slurm")
VISIBLE = "CUDA_VISIBLE_DEVICES"
# This prints the environment, and the GPUs that can be opened.
SHOW = "env; echo OPENS=$(for n in /dev/nvidia?; do head -c0 $n 2>/dev/null && echo $n; done)"


def shown(result):
    assert result.returncode == 0, result.stdout + result.stderr
    return dict(re.findall(r"^(\w+)=(.*)", result.stdout, re.MULTILINE))


def share(env):
    return env.get(MEMORY_VARIABLE), env.get(THREADS_VARIABLE)


@pytest.fixture(scope="module")
def host():
    with contextlib.closing(Rig("550")) as rig, contextlib.closing(Sandbox()) as box:
        (rig.nvml / "cores").write_text("2560")  # a T4's 40 SMs
        host = GpuHost(box, rig)
        (rig.dir / "show").write_text(f"#!/bin/sh\n{SHOW}\n")
        (rig.dir / "show").chmod(0o755)
        yield host


@pytest.fixture(scope="module")
def docker(host):
    parts.need_programs("dockerd", "jq")
    host.start_docker()
    return host


@pytest.fixture(scope="module")
def slurm(host):
    parts.need_programs("munged", "slurmctld", "slurmd", "srun")
    own_cgroup("devices")  # which skips on pure cgroup v2
    host.start_slurm()
    return host


def test_among_several_gpus_the_gpu_is_named_by_uuid(host):
    for group in ("gpu1", "/dev/nvidia1"):
        env = shown(host.cli("exec", group, "--", "sh", "-c", SHOW))
        assert (env[VISIBLE], env[PIPE_VARIABLE]) == (uuid(1), str(host.rig.pipe("gpu1")))
    assert "is known to have /dev/nvidia7" in host.cli("exec", "/dev/nvidia7", "--", "true").stderr


@pytest.mark.parametrize("user", [(), AS_NOBODY], ids=["root", "nobody"])
def test_with_the_others_hidden_the_gpu_is_a_number_as_vllm_needs(host, user):
    hidden = "exec", "gpu1", "--hide-other-gpus", "--"
    env = shown(host.cli(*hidden, "sh", "-c", f"{SHOW}; echo USER=$(id -u)", prefix=user))
    assert (int(env[VISIBLE]), env["OPENS"]) == (0, "/dev/nvidia1")
    assert env["USER"] == ("65534" if user else "0")
    assert shown(host.sh(SHOW))["OPENS"] == "/dev/nvidia0 /dev/nvidia1"
    inner = "/usr/local/bin/mps-agent", "exec", "gpu0", "--", "true"
    assert "may not open /dev/nvidia0" in host.cli(*hidden, *inner, prefix=user).stderr


def test_a_container_gets_its_share_and_real_cuda_finds_the_daemon(docker):
    result = docker.sh(
        "options=$(mps-agent exec gpu1 --memory-limit 2G --print-docker) && docker run --rm "
        "--user 1000 $options cuda sh -c 'env; echo CUDA=$(cuinit) CLEARED=$(env -i cuinit)'"
    )
    env = shown(result)
    assert (share(env), int(env[VISIBLE])) == (("0=2048M", None), 0)
    assert env["CUDA"] == "805 CLEARED=805"
    assert (docker.box.work / "hook").read_text() == f"NVIDIA_VISIBLE_DEVICES={uuid(1)}\n"
    assert docker.sh("docker run --rm cuda cuinit").stdout == "100\n"
    docker.cli("restart", "gpu1", check=True)  # its server has failed, for want of a GPU


def test_the_compose_example_gets_its_share_and_does_not_start_without_exec(docker):
    parts.need_programs("docker-compose")
    here = {"image": "cuda", "network_mode": "none"}
    here["command"] = ["sh", "-c", "env; echo CUDA=$$(cuinit)"]
    (docker.rig.dir / "here.yaml").write_text(json.dumps({"services": {"model": here}}))
    compose = f"docker-compose -f {parts.REPO}/examples/compose.yaml -f here.yaml run -T --rm model"
    options = "--wait 120 --share 1/4 --hide-other-gpus"
    env = shown(docker.sh(f"mps-agent exec gpu1 {options} -- {compose} </dev/null"))
    assert (share(env), env["GPU_SHARE_MIB"], env["CUDA"]) == (("0=3840M", "25"), "3840", "805")
    assert (docker.box.work / "hook").read_text() == f"NVIDIA_VISIBLE_DEVICES={uuid(1)}\n"
    assert "start this through mps-agent exec" in docker.sh(compose).stderr
    docker.cli("restart", "gpu1", check=True)


def test_no_container_starts_when_exec_refuses(docker):
    (example,) = re.findall(r"options=.*\s+docker run .*IMAGE", docker.cli("exec", "--help").stdout)
    example = example.replace("IMAGE", "cuda sh -c 'echo started'")
    assert docker.sh(example).stdout == "started\n"
    careless = "docker run $(mps-agent exec gpu0 {} --print-docker) cuda sh -c 'echo started'"
    for script in (
        example.replace("2G", "99G"),
        careless.format("--memory-limit 99G"),
        careless.format("--memory-limt 2G"),
    ):
        result = docker.sh(script)
        assert result.returncode != 0
        assert result.stdout == ""


def test_a_group_keeps_its_name_while_a_container_has_it_mounted(docker):
    rig = docker.rig

    def configure(text):
        docker.config.write_text(text)
        docker.sh(f"kill -HUP {rig.status('gpu1')['agent_pid']}", check=True)

    options = docker.cli("exec", "gpu0", "--print-docker").stdout.strip()
    docker.sh(f"docker run -d --name idle {options} cuda sleep 600", check=True)
    configure('[gpu.0]\ngroup = "new"')
    rig.wait(until=lambda s: s["pending"] == "it becomes new once no container has it mounted")
    assert docker.sh("docker exec idle cuinit").stdout == "805\n"
    docker.sh("docker rm -f idle", check=True)
    rig.wait("ready", "new")
    assert not (rig.root / "gpu0").exists()
    configure("")
    rig.wait("ready")


def test_a_job_gets_its_shards_of_the_gpu_in_its_device_cgroup(slurm):
    env = shown(slurm.sh(f"{MEMORY_VARIABLE}=0=9G PYTHONHOME=/none srun --gres=shard:2 ./show"))
    assert share(env) == ("0=3840M", "25")
    assert (env["SLURM_STEP_GPUS"], env["OPENS"]) == ("0", "/dev/nvidia1")
    assert (env[PIPE_VARIABLE], int(env[VISIBLE])) == (str(slurm.rig.pipe("gpu1")), 0)


def test_a_job_can_lower_its_share_and_what_an_earlier_job_got_does_not(slurm):
    lowered = slurm.sh(f"{THREADS_VARIABLE}=10 srun --gres=shard:2 ./show")
    assert share(shown(lowered)) == ("0=3840M", "10")
    fresh = "env $(env | sed -n 's/^\\(SLURM_[A-Z_]*\\)=.*/-u \\1/p')"
    (slurm.rig.dir / "submit").write_text(f"{fresh} srun --gres=shard:4 ./show")
    assert share(shown(slurm.sh("srun --gres=shard:1 sh submit"))) == ("0=7680M", "50")


def test_a_batch_job_and_its_steps(slurm):
    script = (
        "./show >batch; srun -n2 ./show >step; srun -n1 --gres=none ./show >none; "
        "mps-agent exec gpu1 --memory-limit 50% -- true 2>raised; "
        "mps-agent exec gpu0 -- true 2>other; touch ended"
    )
    slurm.sh(f"sbatch -n2 --gres=shard:3 --wrap '{script}'", check=True)
    slurm.wait((slurm.rig.dir / "ended").exists, "slurmctld", "slurmd")
    assert share(shown(slurm.sh("cat batch"))) == ("0=5760M", "37")
    assert share(shown(slurm.sh("cat step"))) == ("0=2880M", "18")
    assert shown(slurm.sh("cat none"))["OPENS"] == ""
    assert "does not raise" in slurm.sh("cat raised").stdout
    assert "may not open /dev/nvidia0" in slurm.sh("cat other").stdout


def test_each_gpu_has_its_own_number_of_shards_and_a_small_share_gets_two_sms(slurm):
    slurm.wait(lambda: not slurm.sh("squeue -h").stdout, "slurmctld")
    # Slurm 22.05 can put more shards on its first GPU than that has, so that one is taken whole.
    job = slurm.sh("sbatch --parsable --gres=gpu:1 --wrap 'touch full; sleep 600'").stdout
    try:
        slurm.wait((slurm.rig.dir / "full").exists, "slurmctld", "slurmd")
        env = shown(slurm.sh("srun --gres=shard:2 ./show"))
    finally:
        slurm.sh(f"scancel {job}")
        slurm.wait(lambda: not slurm.sh("squeue -h").stdout, "slurmctld")
    assert (share(env), env["OPENS"]) == (("0=307M", "5"), "/dev/nvidia0")


@pytest.mark.parametrize("options", ["", "--cleanenv"])
def test_a_job_in_apptainer_reaches_its_daemon(slurm, options):
    """The root is in /tmp here, and so that must be as absent as /run is by default."""
    for directory in ("proc", "dev", "sys", "tmp", "etc"):
        (slurm.rootfs / directory).mkdir(exist_ok=True)
    run = f"{parts.apptainer()} exec --userns --no-mount=tmp,home,cwd {options} {slurm.rootfs}"
    run = f"env APPTAINER_BINDPATH=/usr/share:/etc {run}"
    env = shown(slurm.sh(f"srun --gres=shard:2 {run} sh -c 'env; echo CUDA=$(cuinit)'"))
    assert (share(env), env["CUDA"]) == (("0=3840M", "25"), "805")


def test_jobs_without_shards_get_no_share(slurm):
    one = shown(slurm.sh("srun --gres=gpu:1 ./show"))
    assert (share(one), one[PIPE_VARIABLE][-6:]) == ((None, None), f"{one['OPENS'][-1]}/pipe")
    for gres in ("gpu:2", "none"):
        assert PIPE_VARIABLE not in shown(slurm.sh(f"srun --gres={gres} ./show"))


def test_a_job_that_cannot_get_its_share_is_told_why(slurm):
    for group in ("gpu0", "gpu1"):
        slurm.cli("limits", group, "--memory-limit=1G", check=True)
    result = slurm.sh("srun --gres=shard:2 echo ran")
    whole = slurm.sh("MPS_AGENT_ROOT=/none srun --gres=gpu:1 ./show")  # as on a MIG instance
    for group in ("gpu0", "gpu1"):
        slurm.cli("limits", group, "--reset", check=True)
    assert PIPE_VARIABLE not in shown(whole)
    assert result.returncode != 0 and "ran" not in result.stdout.split()
    assert "1024 MiB and no thread limit, and this job asks for 3840 MiB" in result.stdout


def test_without_a_device_cgroup_the_prolog_asks_slurm_for_the_gpu_and_its_shards(slurm):
    def prolog(gpus, shards, conf="/etc/slurm/slurm.conf"):
        variables = f"SLURM_CONF={conf} SLURM_JOB_GPUS={gpus} SLURM_SHARDS_ON_NODE={shards}"
        return slurm.sh(f"{variables} {parts.REPO}/examples/slurm-task-prolog")

    quarter = {f"export {VISIBLE}={uuid(1)}", f"export {MEMORY_VARIABLE}=0=3840M"}
    assert quarter < set(prolog("0", 2).stdout.splitlines())
    slurm.sh("sed s/shard:108/shard:48/ /etc/slurm/slurm.conf >slurm.conf", check=True)
    (slurm.rig.dir / "gres.conf").write_text(
        "Name=gpu File=/dev/nvidia[0-1]\nName=shard Count=48\n"
    )
    assert quarter < set(prolog("1", 6, slurm.rig.dir / "slurm.conf").stdout.splitlines())
    for gpus, shards, cause in (
        ("7", 2, "no NVIDIA device for GPU 7"),
        ("0,1", 10, "on several GPUs"),
        ("0", 9, "gives its GPU 8"),
    ):
        result = prolog(gpus, shards)
        assert result.returncode == 1 and re.search(f"^print .*{cause}", result.stdout, re.M)


@pytest.mark.parametrize("root", ["", "--root=/none"], ids=["the host's", "its own"])
def test_the_ranks_of_an_ordinary_users_step_share_one_daemon(slurm, root):
    """The job's GPU is the second one, which its device cgroup turns into number 0."""

    def daemons():
        return slurm.sh("pgrep -r R,S,D -f 'nvidia-cuda-mps-control [-]f'").stdout.split()

    (script := slurm.rig.dir / "job").write_text(
        f"{SHOW}; [ $SLURM_PROCID != 0 ] || echo CUDA=$({parts.cuinit()}) $(id -u); exit 9"
    )
    before = daemons()
    job = shlex.join([*AS_NOBODY, MPS_AGENT, "run", "--no-start-server", "--memory-limit=2G"])
    result = slurm.sh(f"srun -n4 --gres=gpu:1 {job} {root} -- sh {script}", timeout=120)
    assert result.returncode == 9, result.stdout + result.stderr
    env = dict(re.findall(r"^(\w+)=(.*)", result.stdout, re.MULTILINE))
    assert (env["CUDA"], env[MEMORY_VARIABLE], env[VISIBLE]) == ("805 65534", "0=2048M", "0")
    (pipe,) = set(re.findall(f"^{PIPE_VARIABLE}=(.*)", result.stdout, re.MULTILINE))
    assert pipe.startswith("/tmp/mps-agent-65534-" if root else str(slurm.rig.pipe("gpu1")))
    slurm.wait(lambda: daemons() == before, "slurmd")
    slurm.sh(f"rm -rf {Path(pipe).parents[1] if root else ''}")  # Slurm has killed its agent


def test_status_names_a_clients_container_or_job(docker, slurm):
    container = docker.sh("docker run -d cuda sleep 600", check=True).stdout.strip()
    job = slurm.sh("sbatch --parsable --wrap 'echo $$ >pid; exec sleep 600'").stdout.strip()
    try:
        pids = [docker.sh(f"docker inspect -f '{{{{.State.Pid}}}}' {container}").stdout.strip()]
        pids.append(slurm.wait(lambda: slurm.sh("cat pid").stdout.strip(), "slurmctld"))
        docker.rig.gpu_processes(*(f"0 mps {pid} 100 0" for pid in pids))
        docker.rig.wait(until=lambda status: len(status["clients"]) == 2)
        table = docker.cli("status", "gpu0").stdout
    finally:
        docker.rig.gpu_processes()
        docker.sh(f"docker rm -f {container}; scancel {job}")
    assert f"root in container {container[:12]}" in table
    assert f"root in Slurm job {job}" in table
