"""The time that a report covers, from dates as people write them."""

import contextlib
import re
from datetime import UTC, datetime, timedelta

import typer

from gpuslice.runtime.options import DAY
from gpuslice_cli.tables import remark

# No form has both the day and the month as numbers before the year, since countries differ on it.
_DAYS = "%Y %m %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y"
_MONTHS = "%Y %m", "%m %Y", "%b %Y", "%B %Y", "%Y %b", "%Y %B"


def time_to_report(
    now: int, since: int | None, month: str | None, first: str | None, last: str | None
) -> tuple[int, int]:
    """Returns its start and its end, which is no later than now."""
    options = {"--since": since, "--month": month, "--from": first}
    if len(given := [name for name, value in options.items() if value is not None]) > 1:
        raise typer.BadParameter(f"{' and '.join(given)} cannot be used together")
    if last is not None and first is None:
        raise typer.BadParameter("--to needs --from, and does not go with --since or --month")
    today = datetime.fromtimestamp(now - now % DAY, UTC)
    if month is not None:
        begins = _month(month, today)
        start, end = begins.timestamp(), (begins + timedelta(31)).replace(day=1).timestamp()
    elif first is not None:
        start = _day_or_moment(first, today, "--from")[0]
        end = now if last is None else _day_or_moment(last, today, "--to")[1]
    else:
        return now - (since or 30 * DAY), now
    if start >= now:
        raise typer.BadParameter("that time has not begun yet, in UTC", param_hint=given[0])
    if start >= end:
        raise typer.BadParameter("--to must be later than --from")
    if end > now:
        remark("That time is not over yet, so the report ends now.")
    return int(start), min(int(end), now)


def _month(text: str, today: datetime) -> datetime:
    words, this = _words(text).removesuffix(" month"), today.replace(day=1)
    if words in ("this", "current"):
        return this
    if words in ("last", "previous"):
        return (this - timedelta(1)).replace(day=1)
    if found := _parsed(words, _MONTHS):
        return found
    if found := _parsed(f"{words} {today.year}", ("%b %Y", "%B %Y")):
        return found if found <= today else found.replace(year=today.year - 1)
    raise typer.BadParameter(f"{text!r} is not a month such as 2026-09", param_hint="--month")


def _day_or_moment(text: str, today: datetime, option: str) -> tuple[float, float]:
    """Returns its start and its end."""
    named = {"today": today, "yesterday": today - timedelta(1)}
    if day := named.get(_words(text)) or _parsed(_words(text), _DAYS):
        return day.timestamp(), day.timestamp() + DAY
    with contextlib.suppress(ValueError):
        written = re.sub(r"\s*UTC$", "Z", text.strip().upper())
        if re.match(r"2\d{3}-\d\d-\d\d[T ]\d", written):
            moment = datetime.fromisoformat(written)
            seconds = moment.replace(tzinfo=moment.tzinfo or UTC, microsecond=0).timestamp()
            return seconds, seconds
    message = f"{text!r} is not a date such as 2026-09-30, 30 Sep 2026 or 2026-09-30T18:00+02:00"
    raise typer.BadParameter(message, param_hint=option)


def _words(text: str) -> str:
    plain = re.sub(r"(?<=\d)(st|nd|rd|th)\b|(?<=sep)t\b", "", text.lower().strip())
    plain = re.sub(r"^(\d{4})(\d\d)(\d\d)?$", r"\1 \2 \3", plain)
    return " ".join(re.sub(r"[-/.,]", " ", plain).split())


def _parsed(words: str, forms: tuple[str, ...]) -> datetime | None:
    for form in forms:
        with contextlib.suppress(ValueError):
            if 2000 <= (found := datetime.strptime(words, form).replace(tzinfo=UTC)).year < 3000:
                return found
    return None
