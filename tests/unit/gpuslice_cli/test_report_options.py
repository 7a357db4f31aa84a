"""The dates and the prices that gpuslice report takes."""

from datetime import UTC, datetime

import pytest
import typer

from gpuslice.runtime.errors import Failure
from gpuslice_cli.report.dates import time_to_report
from gpuslice_cli.report.prices import parse_prices, prices_for

NOW = int(datetime(2027, 1, 15, 12, tzinfo=UTC).timestamp())


def covered(since=None, month=None, first=None, last=None):
    times = time_to_report(NOW, since, month, first, last)
    return tuple(f"{datetime.fromtimestamp(at, UTC):%F %H}" for at in times)


@pytest.mark.parametrize(
    "month",
    ["2026-09", " 2026/9 ", "202609", "09/2026", "9.2026", "Sept. 2026", "SEPTEMBER 2026", "sep"],
)
def test_a_month_as_people_write_it(month):
    assert covered(month=month) == ("2026-09-01 00", "2026-10-01 00")


@pytest.mark.parametrize(
    "day", ["2026-08-01", "2026/8/1", "20260801", "1 Aug 2026", "August 1st, 2026", "01-AUG-2026"]
)
def test_a_day_as_people_write_it_counts_whole(day):
    assert covered(first=day, last=day) == ("2026-08-01 00", "2026-08-02 00")


@pytest.mark.parametrize(
    "moment",
    ["2027-01-15 06:00", "2027-01-15t06:00:00z", "2027-01-15T08:00+02:00", "2027-01-15 06:00 UTC"],
)
def test_a_moment_is_in_utc_unless_it_has_an_offset(moment):
    assert covered(first="yesterday", last=moment) == ("2027-01-14 00", "2027-01-15 06")


def test_a_month_that_is_not_over_ends_now_and_says_so(capsys):
    assert covered(month="last month") == ("2026-12-01 00", "2027-01-01 00")
    assert covered(month="2024-02") == ("2024-02-01 00", "2024-03-01 00")
    assert not capsys.readouterr().err
    assert covered(month="january") == covered(month="this") == ("2027-01-01 00", "2027-01-15 12")
    assert "not over yet" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "refusal"),
    [
        *(({"month": text}, "not a month") for text in ("", "9", "26-09", "2026-13", "9999-12")),
        *(
            ({"first": text}, "not a date")
            for text in ("", "01/09/2026", "2026-02-30", "2026-09", "2026-09-01 10:00 CET")
        ),
        ({"month": "2027-02"}, "not begun"),
        ({"first": "2026-09-02", "last": "2026-09-01"}, "later than --from"),
        ({"since": 60, "month": "last"}, "--since and --month"),
        ({"month": "last", "first": "today"}, "--month and --from"),
        ({"since": 60, "last": "today"}, "--to needs --from"),
    ],
)
def test_an_unclear_time_is_refused(options, refusal):
    with pytest.raises(typer.BadParameter, match=refusal):
        covered(**options)


def test_the_price_with_the_most_whole_words_counts(capsys):
    wanted = {"NVIDIA A100-SXM4-80GB": 3, "A100 40GB": 2, "A10G": 0.5, "A100 MIG 1g.5gb": 0}
    stated = parse_prices(["a100=2, A100 80gb = 3.0", "A10=1", ".5", "a100 1g.5gb=0"])
    assert prices_for(wanted, stated) == wanted
    assert capsys.readouterr().err == "The price for a10 matches no model in this report.\n"
    assert prices_for(["A100 MIG 2g.10gb", "T4"], parse_prices(["a100=2"])) == {
        "A100 MIG 2g.10gb": 2
    }
    said = capsys.readouterr().err
    assert "2g.10gb costs as much as a whole GPU" in said
    assert "No price matches T4" in said
    with pytest.raises(Failure, match="several prices match A100 80GB"):
        prices_for(["A100 80GB"], parse_prices(["a100=2", "80gb=3"]))


@pytest.mark.parametrize(
    "text", ["", "H100", "H100=2,50", "H100=2,50,T4=1", "H100=$2", "=2", "-1", "nan", "t4=1,T4=2"]
)
def test_an_unclear_price_is_refused(text):
    with pytest.raises(typer.BadParameter):
        parse_prices([text])
