"""Today's code offers all that each frozen release did. A failure is fixed in the code."""

import json

import pytest

from tests.released import (
    chart_values,
    commands,
    facts,
    kubernetes_names,
    limiter_layout,
    metrics,
    read_samples,
    services,
)


@pytest.fixture(params=sorted(facts.FROZEN.iterdir()), ids=lambda folder: folder.name)
def release(request):
    return request.param


@pytest.fixture(scope="module")
async def urls(tmp_path_factory):
    async with services.started(tmp_path_factory.mktemp("services")) as started:
        yield started


def frozen(release, name):
    return facts.load((release / f"{name}.txt").read_text())


def assert_none(breaks):
    assert not breaks, "\n".join(breaks)


def test_annotation_and_resource_names(release):
    assert_none(facts.breaks(frozen(release, "names"), kubernetes_names.current()))


def test_commands(release):
    assert_none(facts.breaks(frozen(release, "commands"), commands.current()))


def test_chart_values(release):
    assert_none(facts.breaks(frozen(release, "values"), chart_values.current()))


def test_metrics(release):
    assert_none(facts.breaks(frozen(release, "metrics"), metrics.current()))


async def test_the_services_export_those_metrics(release, urls):
    types = {name: own[:1] for name, own in frozen(release, "metrics").items()}
    assert_none(facts.breaks(types, await services.scraped(urls)))


async def test_routes(release, urls):
    routes = frozen(release, "routes")
    served = await services.routes(urls, {each for own in routes.values() for each in own})
    assert_none(facts.breaks(routes, served))


async def test_a_route_that_is_not_served_is_noticed(urls):
    routes = {"extender --listen": ["POST:/filter", "GET:/filter", "POST:/admit"]}
    assert facts.breaks(routes, await services.routes(urls, *routes.values())) == [
        "extender --listen has lost GET:/filter",
        "extender --listen has lost POST:/admit",
    ]


def test_stored_formats(release, tmp_path):
    assert_none(read_samples.breaks(json.loads((release / "samples.json").read_text()), tmp_path))


def test_the_limiters_layouts(release, tmp_path):
    assert_none(facts.breaks(frozen(release, "limiter"), limiter_layout.current(tmp_path)))
