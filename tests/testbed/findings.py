"""A pytest plugin: a whole run fails unless `doctor` has really reported each of its findings."""

import ast
import re

import pytest

from mps_agent.model.codes import Code
from tests.testbed.parts import REPO

_of_this_test, _of_the_run = set(), set()


def declared():
    sources = (path.read_text() for path in REPO.glob("mps_agent/tools/doctor/*.py"))
    calls = (n for text in sources for n in ast.walk(ast.parse(text)) if isinstance(n, ast.Call))
    made = (each for each in calls if ast.unparse(each.func) in ("error", "warning", "make"))
    literal = {each.args[0].value for each in made if isinstance(each.args[0], ast.Constant)}
    return literal | {code.finding for code in Code if code.finding}


def note(result):
    """Record the findings in a finished command's output, as JSON or as text, and return it."""
    if "doctor" in map(str, result.args):
        _of_this_test.update(re.findall(r'(?:"id": "|\[)([-a-z]+)["\]]', result.stdout))
    return result


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    report.findings = sorted(_of_this_test)  # xdist sends it on to the first process
    _of_this_test.clear()
    return report


def pytest_runtest_logreport(report):
    _of_the_run.update(getattr(report, "findings", ()))


def pytest_sessionfinish(session, exitstatus):
    config = session.config
    terminal = config.pluginmanager.get_plugin("terminalreporter")
    option = config.option
    chosen = option.file_or_dir or option.keyword or option.collectonly
    chosen = chosen or config.getoption("lf", False)
    if hasattr(config, "workerinput") or chosen or option.markexpr != "not v2":
        return
    if not terminal.stats.get("skipped") and (unseen := sorted(declared() - _of_the_run)):
        terminal.write_line(f"\nNo test has made `doctor` report: {', '.join(unseen)}", red=True)
        session.exitstatus = exitstatus or pytest.ExitCode.TESTS_FAILED
