import pytest
from hypothesis import given
from hypothesis import strategies as st

from mps_agent.model.errors import UsageError
from mps_agent.model.limits import Limits, parse_memory, parse_percentage
from mps_agent.model.text import plain


@pytest.mark.parametrize(
    ("text", "mib"),
    [
        *[(text, 2048) for text in ("2G", "2Gi", "2GB", "2gib", " 2 G ", "2048M", "2097152K")],
        ("1.5G", 1536),
        (".5g", 512),
        ("0.01T", 10485),
        ("25%", 3840),
        ("33.3%", 5114),
        ("100%", 15360),
    ],
)
def test_sizes(text, mib):
    assert parse_memory(text).mib(15360) == mib


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("2048", "has no unit"),
        ("0M", "less than 1 MiB"),
        ("0.001%", "less than 1 MiB"),
        ("16G", "more than the GPU's 15360 MiB"),
        ("0%", "out of range"),
        ("101%", "out of range"),
        *[(text, "not a size") for text in ("", "G", "-1G", "1,5G", "1e3M", "2G\nquit", "٢G")],
    ],
)
def test_bad_sizes(text, cause):
    with pytest.raises(UsageError, match=cause):
        parse_memory(text).mib(15360)


def test_percentages():
    assert [parse_percentage(text) for text in ("1", "50%", " 100 ", "25.0")] == [1, 50, 100, 25]
    for text in ("0", "101", "-1", "abc", "12.5", ""):
        with pytest.raises(UsageError, match="from 1 to 100"):
            parse_percentage(text)


def test_variables_are_read_as_nvidia_reads_them():
    for memory in ("0=4096m", "0=4096MB", "0=4g", "0=4Gb"):
        assert Limits.from_variables(memory, "33.3") == Limits(4096, 33)
    assert Limits.from_variables(None, "0.5") == Limits(None, 1)
    for threads in ("0", "0.0", "100.1", "nan", "1e1", ""):
        with pytest.raises(UsageError, match="CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"):
            Limits.from_variables(None, threads)


@given(st.text() | st.from_regex(r"[0-9.]{1,30} ?[kmgtKMGT%]?i?B?", fullmatch=True))
def test_any_text_is_a_size_that_fits_or_a_usage_error(text):
    try:
        assert 1 <= parse_memory(text).mib(15360) <= 15360
    except UsageError as error:
        assert "memory limit" in str(error)


@given(st.text())
def test_plain_text_is_one_printable_line(text):
    assert plain(text).isprintable()
