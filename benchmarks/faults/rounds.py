"""Rounds of churn and trouble. After each, the cluster must come right by itself."""

import asyncio
import contextlib
import itertools
import random
import time
from collections.abc import AsyncIterator
from pathlib import Path

import msgspec
import yaml

from benchmarks.faults.checker import Checker, checking
from benchmarks.faults.churn import Churn
from benchmarks.faults.injection import Target, Trouble, schedule
from benchmarks.faults.mig import MIG_NODES, MigChurn
from benchmarks.faults.moves import Movers
from benchmarks.faults.pools import GROUPS, POOLS, await_placeholders
from benchmarks.faults.racks import QUIET_SECONDS, RACK_NODES, Racks
from benchmarks.faults.reservations import count_announced
from benchmarks.faults.teams import namespaces_with_a_guarantee, reclaimed_from
from benchmarks.replicas import SHORT_LEASE, replicated
from gpuslice.autoscaling.pools import Pools
from gpuslice.kube.client import Api, connect
from gpuslice.runtime.yamlfile import FollowedFile
from gpuslice.simulation.fleet import Fleet
from gpuslice_cli.localcluster.cluster import LocalCluster, local_cluster
from gpuslice_cli.localcluster.controlplane import LOOPBACK
from nodeagent.simulation.nodes import simulate

# A hold lasts 30 s and the scheduler's back-off 10 s. Its own last resort takes 300 s.
_PATIENCE_SECONDS = 90
# Most pods live for about 4 s.
_OPTIONS = ("--reserve-after-seconds=3", "--nominate-from-nodes=1")
_ROUNDS_BETWEEN_LOOP_CHECKS = 10
_FIRST_REPLACED = 12
_MOST_GENERATIONS = 12


async def fault_run(folder: Path, seed: int, rounds: int, pods_a_round: int) -> Checker:
    """Stops after a round with a finding."""
    async with contextlib.AsyncExitStack() as stack:
        enter = stack.enter_async_context
        (file := folder / "pools.yaml").write_bytes(msgspec.yaml.encode({"pools": POOLS}))
        options = *_OPTIONS, f"--autoscaling-config={file}"
        cluster = await enter(local_cluster(Fleet([]), folder, extender_options=options))
        # It would adopt the nodes that are simulated here, through the API server that stays up.
        cluster.processes["nodes"].kill()
        api = await enter(_second_api_server(cluster))
        pools = FollowedFile.of(file, Pools)
        publisher = await enter(simulate(Fleet([*GROUPS, MIG_NODES, *RACK_NODES]), api, api, pools))
        churn, movers = Churn(api, random.Random(seed)), Movers(api, random.Random(seed))
        mig, racks = MigChurn(api, random.Random(seed)), Racks(api, random.Random(seed))
        await churn.prepare()
        await movers.prepare()
        await racks.prepare()
        replicas = await enter(replicated(cluster, SHORT_LEASE))
        metrics_urls = [f"{replica.status_url}/metrics" for replica in replicas.members]
        checker = await enter(checking(api, metrics_urls))
        target = Target(cluster, replicas, api, publisher, random.Random(seed))

        async def strike(trouble: Trouble) -> None:
            await asyncio.sleep(target.chance.random())
            await trouble(target)

        await churn.fill()
        for number, troubles in enumerate(
            itertools.islice(schedule(random.Random(seed)), rounds), 1
        ):
            await asyncio.gather(movers.scatter(), racks.fill())
            await asyncio.gather(
                churn.run(pods_a_round),
                mig.run(churn.seconds_for(pods_a_round)),
                movers.move_one(),
                racks.submit(),
                *map(strike, troubles),
            )
            await replicas.ready()
            await publisher.up_to_date.wait()
            await churn.await_the_scheduler()
            # The pause in which the racks are watched is no part of the recovery.
            mended = time.monotonic() + QUIET_SECONDS
            checker.findings |= await racks.judge()
            await _count_events(api, checker)
            if checker.findings:
                return checker
            waiting = await checker.await_placement(_PATIENCE_SECONDS)
            await _check_placeholders(api, checker)
            await churn.ask_for_the_rest((await checker.snapshot())[1])
            await checker.await_placement(_PATIENCE_SECONDS)
            checker.findings.update(replicas.crashes, movers.findings)
            checker.moved, checker.rule_cases = movers.moved, racks.judged
            names = ", ".join(trouble.__name__.replace("_", " ") for trouble in troubles)
            print(f"{time.monotonic() - mended:5.1f} s, {waiting:2} wait: {names}", flush=True)
            if checker.findings:
                return checker
            await churn.give_the_rest_back()
            if number % _ROUNDS_BETWEEN_LOOP_CHECKS == 0:
                await _check_for_eviction_loops(churn, checker)

        await _check_for_eviction_loops(churn, checker)
        # With no pod pending, nothing may stay reserved, and so every GPU can be probed.
        await churn.withdraw_the_pending()
        await checker.await_no_reservation(_PATIENCE_SECONDS)
        await churn.ask_for_the_rest((await checker.snapshot())[1])
        await checker.await_placement(_PATIENCE_SECONDS)
        await churn.withdraw_all()
        await _check_placeholders(api, checker)
        await _count_events(api, checker)
        if not checker.reservations:
            checker.findings.add("no reservation was announced")
        if not checker.most_reserved:
            checker.findings.add("the metrics never showed a reserved GPU")
        if not checker.nominated:
            checker.findings.add("no pod was ever nominated")
        if not checker.nodes_asked_for:
            checker.findings.add("no node was ever asked for")
        return checker


async def _count_events(api: Api, checker: Checker) -> None:
    checker.reservations = await count_announced(api)
    reclaimed = await reclaimed_from(api)
    checker.reclaimed = len(reclaimed)
    for namespace in set(reclaimed) - await namespaces_with_a_guarantee(api):
        checker.findings.add(f"a pod of {namespace} was evicted for a guarantee")


async def _check_placeholders(api: Api, checker: Checker) -> None:
    findings, asked_for = await await_placeholders(api, _PATIENCE_SECONDS)
    checker.findings |= findings
    checker.nodes_asked_for += asked_for


async def _check_for_eviction_loops(churn: Churn, checker: Checker) -> None:
    """Replaces the latest victims, then the victims of those, and so on. That must end."""
    seen = max(len(checker.preempted) - _FIRST_REPLACED, 0)
    for _ in range(_MOST_GENERATIONS):
        if not (evicted := list(checker.preempted.values())[seen:]):
            break
        seen += len(evicted)
        await churn.replace(evicted)
        await asyncio.sleep(QUIET_SECONDS)
    else:
        checker.findings.add("the replacements of evicted pods went on evicting others")
    await churn.remove_the_replacements()


@contextlib.asynccontextmanager
async def _second_api_server(cluster: LocalCluster) -> AsyncIterator[Api]:
    port = cluster.ports.take()
    command = [*cluster.processes["kube-apiserver"].command, f"--secure-port={port}"]
    server = await cluster.spawn("second-apiserver", command)
    config, file = yaml.safe_load(cluster.kubeconfig.read_bytes()), cluster.folder / "second.yaml"
    url = config["clusters"][0]["cluster"]["server"] = f"https://{LOOPBACK}:{port}"
    file.write_text(yaml.safe_dump(config))
    await server.until(lambda: cluster.answers(f"{url}/readyz"))
    async with connect(file) as api:
        yield api
