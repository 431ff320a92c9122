"""What can be tried of drivers after 555, whose daemons are in no registry."""

import asyncio
import json
import re
from pathlib import Path

import pytest

from mps_agent.mps import launch
from mps_agent.mps.log import PREFIX, ClientHit, ClientRefused, GpuFault, NoteReader
from mps_agent.mps.programs import Programs
from tests.testbed import parts
from tests.testbed.rig import MPS_AGENT

LOG = Path(__file__).with_name("driver-595.log")  # put together from the messages in libcuda 595


def test_driver_595s_victims_refusals_and_failures_are_understood():
    *notes, version, memory = NoteReader().read(LOG.read_text())
    assert [(type(note), getattr(note, "pid", None)) for note in notes] == [
        (GpuFault, 41),
        (GpuFault, None),
        (ClientHit, 41),
        (ClientHit, 42),
        *[(ClientRefused, None)] * 3,
    ]
    assert "differ in version" in version.cause
    assert "shared memory" in memory.cause


@pytest.mark.slow
@pytest.mark.parametrize(
    ("version", "log"), [("595", LOG), ("575", LOG.with_name("server-failures.log"))]
)
def test_libcuda_has_the_messages_that_the_log_reader_is_tested_on(version, log):
    library = (parts.libcuda(version) / "libcuda.so.1").read_bytes()
    formats = re.findall(rb"\0((?:Client|Server|MPS|Status|Failed|Number|Driver)[ -~]+)", library)
    patterns = [re.sub(r"%[dsu]", ".*", re.escape(each.decode())) for each in formats]
    lines = [line for line in log.read_text().splitlines() if "Server  " in line]
    messages = [re.sub(PREFIX, "", line) for line in lines if " set to " not in line]
    assert len(messages) > 1
    assert [each for each in messages if not any(re.fullmatch(p, each) for p in patterns)] == []


@pytest.mark.parametrize("version", ["575", "595"])
def test_a_newer_libcuda_reaches_the_daemon_and_doctor_warns_of_it(rig, version):
    rig.stand_in_server()
    rig.run()

    def findings():
        report = rig.cli("exec", "gpu0", "--", MPS_AGENT, "doctor", "--json").stdout
        return {each["id"]: each["message"] for each in json.loads(report)["findings"]}

    assert "newer-libcuda" not in findings()
    rig.env["LD_LIBRARY_PATH"] = str(parts.libcuda(version))
    assert rig.cuinit() == 805
    assert f"its libcuda is {version}." in findings()["newer-libcuda"]


@pytest.mark.parametrize("flag", ["--multiuser-server", "--multiuser", "-M", "-m"])
def test_each_reported_spelling_of_multi_user_mode_is_found(rig, flag):
    script = f'case "$2" in ""|{flag}) echo "cannot access the directory";; *) echo usage;; esac'
    programs = Programs((str(rig.program("control", script)),), "")
    assert asyncio.run(launch.multi_user_flag(programs)) == flag
