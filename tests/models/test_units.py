import pytest

from hutch import InvalidError
from hutch.models.units import format_duration, format_size, parse_duration, parse_size


@pytest.mark.parametrize("text", [8 << 30, "8g", "8G", "8GiB", "8 GB", " 8192M ", "8589934592", 8.0 * (1 << 30)])
def test_sizes(text):
    assert parse_size(text) == 8 << 30


@pytest.mark.parametrize("text", [5400, "5400", "90m", "1h30m", "1h 30m", "1.5H", "5400000ms"])
def test_durations(text):
    assert parse_duration(text) == 5400


@pytest.mark.parametrize("text", ["", "-1", -1, "1,5G", "1h30", "soon", True, None, float("nan"), "9" * 999])
@pytest.mark.parametrize("parse", [parse_size, parse_duration])
def test_anything_else_is_refused(parse, text):
    with pytest.raises(InvalidError):
        parse(text)


def test_formats():
    assert [format_size(size) for size in (0, 1023, 1536, 1 << 30, 5 << 40)] == ["0B", "1023B", "1.5K", "1G", "5T"]
    assert [format_duration(time) for time in (0.5, 90, 3600, 90061)] == ["0.5s", "1m30s", "1h", "1d1h"]
