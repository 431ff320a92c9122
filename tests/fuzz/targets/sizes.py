"""This target reads what an operator types: sizes, shares, settings and the config file."""

import contextlib
import math
import re
from fractions import Fraction

from mps_agent.model import parsing, settings
from mps_agent.model.errors import UsageError
from mps_agent.model.gpu import Gpu
from mps_agent.model.limits import Limits, parse_memory, parse_percentage
from mps_agent.model.paths import check_group_name
from mps_agent.model.text import plain
from mps_agent.sources.host.config import parse_config

TOTAL = 15360
GPUS = [Gpu(n, f"GPU-5d1c90aa-{n}", "Tesla T4", TOTAL, "550.163.01", (7, 5)) for n in range(2)]
COMMANDS = settings.RunSettings, settings.PluginSettings, settings.WebhookSettings
SETTINGS = {name: each for command in COMMANDS for name, each in command.declared().items()}
SEEDS = [
    *(b"2G", b"1.5 GiB", b"512mb", b"2048K", b".01t", b"25%", b"100.0 %", b"none", b"0=7680M"),
    *(b"30s", b"+9450", b"below_normal", b"true", b"0,GPU-5d1c90aa-73be", b"all", b"a=b"),
    b'memory_limit = "2G"\nthread-percentage = 50\ngpus = [0, 1]\ndrain_timeout = 1.5\n',
    b'[gpu.0]\ngroup = "a"\nmemory_limit = "25%"\n[gpu.GPU-5d1c90aa-1]\nstart_server = false\n',
    b'compute_mode = "exclusive"\nmetrics_port = 0x24ea\ngpu = { 1 = { client_priority = 1 } }',
    b'address = "::1"\r\nlog_format = "json" # comment\r\n',
]
FOUND = [b" \x1c101"]


def check(data):
    text = data.decode(errors="surrogateescape")  # as Python reads a command line
    for reader in (size, percentage, variables, seconds, gpu, group_name):
        with refusal():
            reader(text)
    for setting in SETTINGS.values():
        with refusal():
            setting.parse([text] if setting.repeatable else text)
    with refusal():
        config(data)


@contextlib.contextmanager
def refusal():
    """Allow the one error that a parser declares, which must be safe to print once it is plain."""
    try:
        yield
    except UsageError as error:
        assert plain(str(error)).isprintable()


def in_range(limits):
    assert limits.memory_mib is None or 1 <= limits.memory_mib <= TOTAL
    assert limits.thread_percentage is None or 1 <= limits.thread_percentage <= 100


def size(text):
    mib = parse_memory(text).mib(TOTAL)
    in_range(Limits(mib))
    number, unit = re.match(r"([.0-9]+) ?(.)", text.strip().lower()).groups()
    units = {"k": Fraction(1, 1024), "m": 1, "g": 1024, "t": 1024**2, "%": Fraction(TOTAL, 100)}
    assert mib == math.floor(Fraction(number) * units[unit])


def percentage(text):
    in_range(Limits(None, percent := parse_percentage(text)))
    assert percent == float(text.strip().removesuffix("%"))


def variables(text):
    limits = Limits.from_variables(text, "50")
    assert limits.memory_mib >= 1 and re.fullmatch("0=[0-9]+[MmGg][Bb]?", text)


def seconds(text):
    assert 0.1 <= parsing.seconds(0.1)(text) <= 1e9


def gpu(text):
    found = parsing.gpu(text)
    assert parsing.gpu(str(found)) == found and str(found).isprintable()


def group_name(text):
    assert "/" not in check_group_name(text) and text[0] != "." and text.isprintable()


def config(data):
    groups = parse_config(data.decode(errors="replace")).desired(settings.RunSettings(), GPUS)
    assert len({group.paths.directory for group in groups}) == len(GPUS)
    for group in groups:
        in_range(group.limits)
