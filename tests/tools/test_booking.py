"""`exec` books what it asks for, and queues for room."""

import os
import re
import shlex
import signal
import subprocess

import pytest

from mps_agent.model.limits import MEMORY_VARIABLE, PIPE_VARIABLE
from mps_agent.rundir.bookings import read_bookings
from tests.testbed import parts
from tests.testbed.rig import AS_NOBODY, MPS_AGENT, OPEN_THE_CHECKOUT, uuid
from tests.testbed.waiting import eventually

HOLD = "sh", "-c", f"echo runs on ${PIPE_VARIABLE}; exec cat"
CLIENT = f"{MPS_AGENT} simulate-client gpu0"


def start(rig, *words, **options):
    """A job that runs until its input is closed."""
    return rig.start("exec", *words, "--", *HOLD, stdin=subprocess.PIPE, **options)


def group_of(job):
    job.says("runs on")
    return re.search(r"runs on .*/(\w+)/pipe", job.output)[1]


def configured(rig, text):
    (config := rig.dir / "config.toml").write_text(text)
    return rig.run("--config", config)


def test_twenty_at_once_do_not_overbook(rig):
    rig.gpus(2)
    rig.run()
    rig.wait("ready", "gpu1")
    jobs = [start(rig, "--memory-limit=4G") for _ in range(20)]
    eventually(lambda: all(job.output for job in jobs), timeout=120)
    running = [job for job in jobs if "runs on" in job.output]
    assert sorted(map(group_of, running)) == ["gpu0"] * 3 + ["gpu1"] * 3
    for job in set(jobs) - set(running):
        assert job.wait(30) == 1
        assert "no room for 4096 MiB: gpu0 has 3072 MiB free, gpu1 has 3072 MiB free" in job.output
    assert rig.cli("exec", "gpu0", "--memory-limit=4G", "--print-docker").returncode == 1
    assert rig.cli("exec", "gpu0", "--", "true").returncode == 0  # it names no share
    in_slurm = rig.cli("exec", "gpu0", "--share=1/2", "--", "true", env={"SLURM_JOB_GPUS": "0"})
    assert in_slurm.returncode == 0


def test_jobs_start_in_the_order_of_arrival_when_one_is_killed(rig):
    rig.run()
    group_of(first := start(rig, "--memory-limit=10G"))
    (large := start(rig, "--memory-limit=12G", "--wait")).says("waiting, since there is no room")
    (small := start(rig, "--wait", "--memory-limit=4G")).says("5120 MiB free with 1 job waiting")
    assert "2 jobs waiting" in rig.cli("exec", "--memory-limit=1G", "--", "true").stderr
    first.kill()
    assert group_of(large) == "gpu0"
    rig.wait(until=lambda s: [b["waits"] for b in s["bookings"]] == [False, True])
    assert "runs on" not in small.output
    large.stdin.close()
    assert group_of(small) == "gpu0"


def test_a_job_that_is_suspended_or_interrupted_in_the_queue_holds_up_nobody(rig):
    rig.run()
    group_of(start(rig, "--memory-limit=10G"))
    (large := start(rig, "--memory-limit=12G", "--wait=600", process_group=0)).says("waiting")
    large.send_signal(signal.SIGTSTP)
    assert group_of(start(rig, "--memory-limit=1G", "--wait")) == "gpu0"
    large.send_signal(signal.SIGINT)
    assert large.stop(signal.SIGCONT) == -signal.SIGINT


def test_a_booking_lasts_as_long_as_its_last_process_and_covers_a_job_within(rig):
    rig.run()
    os.mkfifo(fifo := rig.dir / "fifo")
    inner = f"{MPS_AGENT} exec --memory-limit=10G -- echo inner"
    script = f"exec 3>&- 4>&- 5>&- 6>&-; {inner}; cat {fifo} >/dev/null 2>&1 &"
    assert rig.cli("exec", "--memory-limit=10G", "--", "sh", "-c", script).stdout == "inner\n"
    assert rig.cli("exec", "--memory-limit=10G", "--", "true").returncode == 1
    fifo.write_text("")
    assert rig.cli("exec", "--memory-limit=10G", "--wait=60", "--", "true").returncode == 0


def test_a_service_that_sees_the_root_read_only_can_book(rig):
    parts.need_root()
    rig.run()
    script = f'mount --bind -o ro {rig.root} {rig.root} && exec "$@"'
    group_of(
        start(rig, "--memory-limit=10G", prefix=("unshare", "--mount", "sh", "-c", script, "-"))
    )
    assert [each.memory_mib for each in read_bookings(rig.root / "gpu0/bookings")] == [10240]


def test_allowances_and_a_factor(rig):
    parts.need_root()
    configured(rig, 'allowance = "6G"\noverbooking = 2\n[user.root]\nallowance = "none"\n')
    group_of(mine := start(rig, "--memory-limit=4G", prefix=AS_NOBODY))
    never = rig.cli("exec", "--memory-limit=7G", "--wait", "--", "true", prefix=AS_NOBODY)
    assert "7168 MiB is more than the 6144 that this host allows nobody" in never.stderr
    second = start(rig, "--memory-limit=4G", "--wait", prefix=AS_NOBODY)
    second.says("nobody has booked 4096 of the 6144 MiB")
    for _ in range(2):
        group_of(start(rig, "--memory-limit=12G"))
    assert "no room" in rig.cli("exec", "--memory-limit=3G", "--", "true").stderr
    mine.kill()
    assert group_of(second) == "gpu0"


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('user = "ann"', "one table per user"),
        ('[user.j.doe]\nallowance = "1G"', '[user."j.doe"]'),
        ('[user.root]\nallowance = "25%"', "user.root.allowance: '25%' is a share"),
        ('[user.no-such-person]\nallowance = "1G"', "names no user of this host"),
        ("overbooking = 0.5", "not a factor"),
        (f"gpus = {list(range(9000)) * 4}", "more than 256 GPUs"),
        ("a." * 100_000 + "a = 1", "more than 256 dots"),
    ],
    ids=range(7),
)
def test_odd_settings_are_named(sim, text, said):
    (config := sim.dir / "config.toml").write_text(text)
    assert said in sim.cli("run", "--check", "--config", config).stderr


def test_a_time_that_is_no_number_is_refused(sim):
    result = sim.cli("exec", "gpu0", "--wait", "nan", "--", "true")
    assert result.returncode == 2
    assert "not a number of seconds" in result.stderr


def test_a_job_stays_on_the_gpus_that_it_was_given(rig):
    rig.gpus(4)
    rig.run()
    rig.wait("ready", "gpu3")
    given = {"CUDA_VISIBLE_DEVICES": "2,3"}
    assert [group_of(start(rig, "--share=1/1", env=given)) for _ in range(2)] == ["gpu2", "gpu3"]
    assert "no room" in rig.cli("exec", "--share=1/4", "--", "true", env=given).stderr
    assert "2,3 leaves out the GPU of gpu0" in rig.cli("exec", "gpu0", "true", env=given).stderr
    one = {"CUDA_VISIBLE_DEVICES": uuid(1), MEMORY_VARIABLE: "0=6G,1=2G"}
    assert rig.cli("exec", "--", "printenv", MEMORY_VARIABLE, env=one).stdout == "0=6144M\n"
    assert rig.cli("exec", "--", "true", env={"CUDA_VISIBLE_DEVICES": "-1"}).returncode == 1


def test_memory_outside_mps_is_taken_and_status_says_whose_it_is(sim):
    sim.run()
    outsider = sim.client("--allocate=12000M", env={PIPE_VARIABLE: "/none"})
    sim.start("exec", "--memory-limit=2G", "--", *shlex.split(CLIENT)).says("holds")
    sim.wait(until=lambda s: s["other_processes"] and any(c["booking"] for c in s["clients"]))
    (late := start(sim, "--memory-limit=2G", "--wait")).says("gpu0 has 1312 MiB free")
    eventually(lambda: "1 job waiting" in (table := sim.cli("status").stdout) and table)
    table = sim.cli("status").stdout
    assert re.search(r"^gpu0 +ready .* 2048M +\[#+\.+\] 12256/15360M$", table, re.M), table
    assert re.search(r"^gpu0 +\w+.* 12000M outside MPS", table, re.M), table
    outsider.kill()
    assert group_of(late) == "gpu0"


def test_a_job_that_exceeds_its_booking_or_avoids_mps_is_named(sim):
    sim.run()
    clear = f"env -u MPS_AGENT_BOOKING {CLIENT} --allocate=1500M"  # as setproctitle does
    script = f"{CLIENT} --allocate=1500M & {clear} & {PIPE_VARIABLE}=/none {CLIENT} & wait"
    job = sim.start("exec", "--memory-limit=2G", "--", "sh", "-c", script)

    def said(status):
        return {each["kind"]: each["message"] for each in status["violations"]}

    found = said(sim.wait(until=lambda status: "uses 3256" in said(status).get("over_share", "")))
    whose = f"{sim.status()['bookings'][0]['user']}'s job {job.pid}"
    assert found["over_share"].startswith(f"{whose} has booked 2048 MiB")
    assert found["outside_mps"].startswith(f"{whose} uses the GPU outside MPS")


def test_three_users_queue_thirty_jobs_on_four_gpus(make_rig):
    """Each job notes when it starts and ends, so the proof does not rest on our own tables."""
    parts.need_root()
    rig = make_rig("555")
    rig.gpus(4)
    rig.stand_in_server()
    rig.run()
    rig.wait("ready", "gpu3")
    (notes := rig.dir / "notes").touch()
    notes.chmod(0o666)
    note = f"echo $$ ${PIPE_VARIABLE} {{}}$GPU_SHARE_MIB >>{notes}"
    script = f"{note.format('')}; {parts.cuinit()}; read how; {note.format('-')}; $how $$"
    jobs = []
    for n in range(30):
        become = f'exec setpriv --reuid={2000 + n % 3} --regid=2000 --clear-groups "$@"'
        user = "unshare", "--mount", "sh", "-c", f"{OPEN_THE_CHECKOUT} && {become}", "-"
        words = (
            "exec",
            f"--memory-limit={(3, 7, 5, 11)[n % 4]}G",
            "--wait",
            "--",
            "sh",
            "-c",
            script,
        )
        jobs.append(job := rig.start(*words, prefix=user, stdin=subprocess.PIPE, bufsize=0))
        eventually(lambda job=job: job.output)
    for job in jobs[25::2]:  # in the queue
        job.kill()
    for n, job in enumerate(jobs[:25] + jobs[26::2]):
        job.says("805", timeout=120)
        job.stdin.write(b"true\n" if n % 3 else b"kill -9\n")
        assert job.wait(30) == (0 if n % 3 else -9)

    held, most = {}, 0
    for _, pipe, mib in map(str.split, notes.read_text().splitlines()):
        held[pipe] = held.get(pipe, 0) + int(mib)
        most = max(most, held[pipe])
    assert (len(held), set(held.values()), 11264 < most <= 15360) == (4, {0}, True)
    assert [read_bookings(table) for table in rig.root.glob("*/bookings")] == [[]] * 4
