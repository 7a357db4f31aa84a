"""gpuslice report, on a real Prometheus that has been given a day with known totals."""

import contextlib
import csv
import functools
import json
import random
import re
import time
from datetime import UTC, datetime

import pytest

from gpuslice_cli.localcluster.processes import Ports
from gpuslice_cli.prometheus import at_url
from gpuslice_cli.report import shares as reading
from gpuslice_cli.report.hours import read_report
from gpuslice_cli.report.printing import as_text
from gpuslice_cli.report.queries import Periods
from gpuslice_cli.report.spans import lengths_of
from tests.cli import gpuslice
from tests.commands.scripted_history import HOUR, Scraper, Share, lines_of, true_hours
from tests.debian import debian_source
from tests.prometheus import backfill, prometheus, record
from tests.seeds import seeds

needs_prometheus = pytest.mark.skipif(not debian_source(), reason="Prometheus comes from Debian")

DAY = 24 * HOUR
# A node's name is in the queries.
ODD = "twice.a+b"
MODELS = {"restarts": ("A100", 80), ODD: ("T4", 16), "slow": ("A100", 80), "down": ("A100", 80)}
MODELS["retuned"] = "T4", 16
OUTAGE = 20 * HOUR, 21 * HOUR + 1800


def minutes(hour, minute):
    return hour * HOUR + minute * 60


SCRAPERS = [
    Scraper("restarts", "1", 0, minutes(3, 20), 60),
    # It overlaps with the first.
    Scraper("restarts", "2", minutes(3, 5) + 7, minutes(9, 30), 60),
    Scraper("restarts", "3", minutes(9, 30), OUTAGE[0], 60, honours=False),
    Scraper(ODD, "4", 0, OUTAGE[0], 60),
    Scraper(ODD, "5", 11, OUTAGE[0], 60),
    Scraper("slow", "6", 0, OUTAGE[0], 600),
    Scraper("down", "7", 0, minutes(5, 10), 60),
    Scraper("down", "7", minutes(7, 40), OUTAGE[0], 60),
    Scraper("retuned", "8", 0, minutes(4, 20), 30),
    Scraper("retuned", "8", minutes(4, 20), OUTAGE[0], 120),
    *(Scraper(node, "9", OUTAGE[1], DAY, 60) for node in MODELS),
]
LEADERS = [Scraper("", "a", 0, minutes(6, 3), 120), Scraper("", "b", minutes(6, 0), DAY, 120)]
SHARES = [
    Share("quarter", "one", "restarts", HOUR, 5 * HOUR, team="007"),
    # It changes its department at 14:30, and borrows only one of its models.
    Share(
        "moved", "one", "retuned", 13 * HOUR, 15 * HOUR, borrowed=lambda at: 0.5 * (at < 14 * HOUR)
    ),
    Share("moved", "two", "restarts", 14 * HOUR, 19 * HOUR),
    Share("idle", "nb-0", "restarts", 0, DAY, load=lambda at: 0.5 * (at < minutes(8, 40))),
    Share(
        "resized",
        "one",
        "restarts",
        minutes(11, 10),
        minutes(12, 50),
        lambda at: 0.1 if at < minutes(11, 30) else 0.5,
        lambda at: 0.3 * (at < minutes(11, 30)),
    ),
    *(
        Share(
            "jobs", f"cron-2900000{n}-wp8q4", node, minutes(n, 50), minutes(n + 1, 4), team="=1+1"
        )
        for n, node in enumerate([ODD, "restarts"] * 5)
    ),
    Share("cores", "one", "slow", minutes(1, 10), minutes(9, 30), cores=0.5, team="1e5"),
    Share("gap", "one", "down", 0, DAY, load=lambda at: None if at < 2 * HOUR else 0),
    Share("retuned", "one", "retuned", minutes(4, 10), minutes(9, 30)),
    Share("spare", "one", "restarts", 2 * HOUR, minutes(13, 30), lambda _: 0, spare=0.1),
    Share("init", "one", "down", 9 * HOUR, DAY),
    Share("init", "one", "down", 9 * HOUR, DAY, load=lambda _: None, container="i", counts=False),
]


def department_of(namespace, at):
    if namespace == "moved":
        return "007" if at < minutes(14, 30) else "research"
    return "research" if namespace == "quarter" else namespace


def by_namespace(share, _):
    return share.namespace, MODELS[share.node][0]


@pytest.fixture(scope="module")
async def server(tmp_path_factory):
    """The day is yesterday. The rules ran from before it until 11:00, and again from 18:00."""
    folder, origin = tmp_path_factory.mktemp("report"), int(time.time()) // DAY * DAY - DAY
    await backfill(folder, lines_of(origin, MODELS, SHARES, SCRAPERS, LEADERS, department_of))
    with contextlib.closing(Ports()) as ports:
        async with prometheus(folder, ports.take(), {}) as started:
            await record(folder, started, origin, origin + 11 * HOUR)
            await record(folder, started, origin + 18 * HOUR, origin + DAY)
        async with prometheus(folder, ports.take(), {}) as started:
            started.origin = origin
            yield started


def asking(server, *, has_rules):
    direct = at_url(server.url)

    async def ask(query, /, **times):
        return await direct(query if has_rules else query.replace(":report_", ":none_"), **times)

    return ask


async def report_of(server, *words, **options):
    nowhere = {"GPUSLICE_PROMETHEUS": server.url, "KUBECONFIG": "/nonexistent", "TZ": "XXX-9"}
    return await gpuslice("report", *words, environment=nowhere, **options)


def written(server, seconds, form="%F"):
    return f"{datetime.fromtimestamp(server.origin + seconds, UTC):{form}}"


def hours_in(report):
    return {row: hours._asdict() for row, hours in report.rows.items()}


def assert_true_to(rows, truth):
    found = {(*row, name): value for row, own in rows.items() for name, value in own.items()}
    wanted = {(*row, name): value for row, own in truth.items() for name, value in own.items()}
    assert found == pytest.approx(wanted, rel=0.01, abs=1e-6)


@needs_prometheus
@pytest.mark.parametrize("most_fetched", [0, reading.MOST_FETCHED])
@pytest.mark.parametrize(
    ("late", "days", "has_rules"), [(0, 2, False), (1234, 2, False), (0, 30, False), (0, 30, True)]
)
async def test_the_totals_and_the_gaps(server, monkeypatch, most_fetched, late, days, has_rules):
    monkeypatch.setattr(reading, "MOST_FETCHED", most_fetched)
    end = server.origin + DAY + late
    periods = Periods.between(end - days * DAY, end)
    report = await read_report(asking(server, has_rules=has_rules), periods, "namespace")
    truth = true_hours(SHARES, SCRAPERS, by_namespace)
    assert truth["quarter", "A100"]["allocated"] == pytest.approx(1)
    assert_true_to(hours_in(report), truth)
    gaps = [
        (gap.start.timestamp() - server.origin, gap.end.timestamp() - server.origin, gap.nodes)
        for gap in report.gaps
    ]
    wanted = [
        (DAY + late - days * DAY, 0, []),
        (minutes(5, 10), minutes(7, 40), ["down"]),
        (*OUTAGE, []),
        *[(DAY, DAY + late, [])] * bool(late),
    ]
    assert gaps == [(pytest.approx(a, abs=60), pytest.approx(b, abs=60), c) for a, b, c in wanted]


@needs_prometheus
async def test_behind_thanos_the_totals_are_the_same_and_a_partial_answer_is_named(server, capsys):
    direct = at_url(server.url)

    async def thanos(query, /, **times):
        """As the middleware stepAlign of its query frontend, with one store down."""
        if step := int(times.get("step", 0)):
            for key in ("start", "end"):
                times[key] = str(int(times[key]) // step * step)
        reply = json.loads(await direct(query, **times))
        return json.dumps(reply | {"warnings": ["store-1: connection refused"]}).encode()

    # Half a period past a multiple of the period, which is 6 hours.
    end = (server.origin + DAY) // (6 * HOUR) * 6 * HOUR + 9 * HOUR
    report = await read_report(thanos, Periods.between(end - 30 * DAY, end), "namespace")
    truth = true_hours(SHARES, SCRAPERS, by_namespace)
    assert_true_to(hours_in(report), truth)
    assert capsys.readouterr().err.count("left data out: store-1: connection refused") == 1


@needs_prometheus
async def test_samples_are_summed_only_for_the_periods_that_no_rule_has_recorded(
    server, monkeypatch
):
    monkeypatch.setattr(reading, "MOST_FETCHED", 0)
    direct, ends = at_url(server.url), []

    async def ask(query, /, **times):
        if "gpuslice:" not in query and "(" in query:
            first, last = (int(times.get(key) or times["time"]) for key in ("start", "end"))
            ends.extend(at - server.origin for at in range(first, last + 1, 6 * HOUR))
        return await direct(query, **times)

    await read_report(
        ask, Periods.between(server.origin - 6 * DAY, server.origin + DAY), "namespace"
    )
    assert {at for at in ends if at >= 0} == {12 * HOUR}


@needs_prometheus
async def test_the_records_of_a_replica_that_has_missed_scrapes_are_not_believed(server):
    direct = at_url(server.url)

    async def ask(query, /, **times):
        is_halved = any(f"report_{name}:" in query for name in ("gpus", "counts", "readings"))
        return await direct(f"floor({query} / 2)" if is_halved else query, **times)

    periods = Periods.between(server.origin - 6 * DAY, server.origin + DAY)
    report = await read_report(ask, periods, "namespace")
    assert_true_to(hours_in(report), true_hours(SHARES, SCRAPERS, by_namespace))


@needs_prometheus
async def test_a_calendar_month(server):
    month = written(server, 0, "%b %Y")
    answer = json.loads(await report_of(server, "--month", month, "-nquarter", "-ojson"))
    assert answer["start"] == written(server, 0, "%Y-%m-01T00:00:00Z")
    assert server.origin + DAY <= datetime.fromisoformat(answer["end"]).timestamp() <= time.time()
    assert answer["items"][0]["allocatedGpuHours"] == pytest.approx(1, rel=0.01)
    assert "knows of no GPU in that time" in await report_of(server, "--month=2020-01", status=1)


@needs_prometheus
async def test_departments_as_they_stood_with_their_costs(server):
    prices = "--price=a100=2.50", "--price=A10=9,Tesla T4=9"
    words = f"--from={written(server, -6 * DAY)}", "--by=departments", *prices
    answer = json.loads(await report_of(server, *words, "-ojson"))
    rows = {(row.pop("department"), row.pop("model")): row for row in answer["items"]}
    truth = true_hours(
        SHARES, SCRAPERS, lambda own, at: (department_of(own.namespace, at), MODELS[own.node][0])
    )
    assert rows.keys() == truth.keys()
    for row, own in truth.items():
        wanted = {f"{name}GpuHours": hours for name, hours in own.items()}
        cost = pytest.approx(2.5 * own["allocated"], rel=0.01) if row[1] == "A100" else None
        assert rows[row].pop("cost") == cost
        assert rows[row] == pytest.approx(wanted, rel=0.01, abs=1e-6)
    lines = (await report_of(server, *words, "-nmoved", "-ocsv")).splitlines()
    assert lines[0].split(",") == ["department", "model", *wanted, "cost"]
    assert lines[2] == "'007,T4,0.375000,0.300000,0.000000,0.000000,0.125000,0.000000,"


@needs_prometheus
async def test_from_and_to_cut_the_pods_that_ran_across_them(server):
    day = written(server, 0)
    words = f"--from={day}T04:30+02:00", f"--to={day} 04:30", "-ngap", "--price=2"
    table = (await report_of(server, *words)).splitlines()
    assert table[1].split() == ["gap", "A100", "0.50", "0.00", "0.50", *["0.00"] * 3, "1.00"]
    assert f"from {day} 02:30 to {day} 04:30 UTC" in table[3]
    whole_day = json.loads(await report_of(server, "--from", day, "--to", day, "-nidle", "-ojson"))
    assert whole_day["items"][0]["allocatedGpuHours"] == pytest.approx(22.5 / 4, rel=0.01)


@needs_prometheus
async def test_hours_from_before_the_metrics_of_teams_have_no_department(server):
    direct = at_url(server.url)

    async def ask(query, /, **times):
        return await direct(re.sub("gpuslice_(team|namespace)", "none", query), **times)

    periods = Periods.between(server.origin, server.origin + DAY)
    report = await read_report(ask, periods, "department", "quarter")
    assert list(report.rows) == [("", "A100")]
    assert report.hours_without_teams == pytest.approx(1, rel=0.01)


@needs_prometheus
async def test_the_command_needs_no_cluster_and_keeps_text_as_text(server):
    report = functools.partial(report_of, server)
    (cron, _) = json.loads(await report("--by=Workloads", "-njobs", "-ojson"))["items"]
    assert (cron["workload"], cron["allocatedGpuHours"]) == ("cron", pytest.approx(70 / 240, 0.01))
    rows = list(csv.DictReader((await report("--by=label:x.io/team", "-ocsv")).splitlines()))
    assert {row["label"] for row in rows} == {"", "'007", "'=1+1", "'1e5"}
    assert ["quarter", "A100", "1.00", "0.80", "0.00", "0.00", "0.00", "0.00"] in [
        line.split() for line in (await report("--since", "3 days")).splitlines()
    ]
    assert "No GPU was allocated" in await report('-n"} or vector(1) #\\')
    assert "monitoring.podLabels to {cost_centre: x.io/cost-centre}" in await report(
        "--by=label:x.io/cost-centre", status=1
    )
    assert "label:team" in await report("--by=label:a)b", status=2)


def test_what_a_spreadsheet_would_change_is_marked_as_text():
    changed = (
        "=A1",
        "+1",
        "-1",
        "@x",
        "\t=1",
        " =1",
        "007",
        "1e5",
        "1-2",
        "TRUE",
        "mar-1",
        "\uff1d1",
    )
    assert [as_text(each) for each in changed] == [f"'{each}" for each in changed]
    plain = ["team-a", "NVIDIA A10", "marketing", "e5", ""]
    assert list(map(as_text, plain)) == plain


@pytest.mark.parametrize("seed", seeds(200, 20))
def test_samples_stand_for_the_time_that_was_scraped_at_any_interval(seed):
    chance, times, at, scraped = random.Random(seed), [], 0, 0
    interval = chance.choice([1, 15, 60, 900])
    for _ in range(chance.randint(1, 6)):
        count = chance.randint(6, 50)
        times += [at + (n + chance.uniform(0, 0.005)) * interval for n in range(count)]
        at, scraped = at + (count + chance.choice([1, 2, 100])) * interval, scraped + count
    assert sum(lengths_of(times, 30)) == pytest.approx(scraped * interval, rel=0.002)
