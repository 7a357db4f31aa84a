"""Debian's Prometheus."""

import contextlib
import json

import aiohttp
import yaml

from gpuslice_cli.localcluster.processes import Process
from tests.chart.helm import CHART
from tests.debian import debian_source, unpack_from_debian
from tests.running import run

HOUR = 3600


def program(name):
    return unpack_from_debian(debian_source(), "prometheus", "promtool") / "usr/bin" / name


async def backfill(folder, lines):
    """Gives samples in OpenMetrics's text to the Prometheus that will start in that folder."""
    with (file := folder / "past").open("w") as past:
        past.writelines(lines)
        past.write("# EOF\n")
    # It reads the whole file again for each block.
    await run(
        *(program("promtool"), "tsdb", "create-blocks-from", "openmetrics"),
        *("--max-block-duration=54h", file, folder / "tsdb"),
    )
    file.unlink()


async def record(folder, server, start, end, every=HOUR):
    """Stores what the report's rules would have recorded, for the server's next start.

    They run hourly. With a longer `every`, each result is repeated for the hours between.
    """
    (group,) = yaml.safe_load((CHART / "files/report-rules.yaml").read_text())["groups"]
    for first in range(start, end, 20 * every):
        times, lines = {"start": first, "end": min(first + 19 * every, end), "step": every}, []
        for rule in group["rules"]:
            for series in (await server.get("query_range", query=rule["expr"], **times))["result"]:
                series["metric"].pop("__name__", None)
                labels = ",".join(f'{key}="{text}"' for key, text in series["metric"].items())
                lines += (
                    f"{rule['record']}{{{labels}}} {value} {hour}\n"
                    for at, value in series["values"]
                    for hour in range(at, min(at + every, end + 1), HOUR)
                )
        await backfill(folder, lines)


class Prometheus:
    def __init__(self, url):
        self.url = url

    async def get(self, route, **query):
        async with aiohttp.request("GET", f"{self.url}/api/v1/{route}", params=query) as response:
            assert response.ok, await response.text()
            return (await response.json())["data"]

    async def query(self, expression):
        return (await self.get("query", query=expression))["result"]

    async def is_ready(self):
        with contextlib.suppress(aiohttp.ClientError):
            async with aiohttp.request("GET", f"{self.url}/-/ready") as response:
                return response.ok


@contextlib.asynccontextmanager
async def prometheus(folder, port, settings, *flags):
    (folder / "prometheus.json").write_text(json.dumps(settings, default=str))
    command = (
        *(program("prometheus"), f"--config.file={folder}/prometheus.json"),
        *(f"--storage.tsdb.path={folder}/tsdb", f"--web.listen-address=127.0.0.1:{port}"),
        "--storage.tsdb.retention.time=1y",
        *flags,
    )
    server = Prometheus(f"http://127.0.0.1:{port}")
    async with Process("prometheus", command, folder / "prometheus.log") as process:
        await process.until(server.is_ready)
        yield server
