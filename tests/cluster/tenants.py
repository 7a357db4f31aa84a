"""Users with few rights, and what they must and must not get to see."""

import json

import aiohttp
import msgspec
from playwright.async_api import expect

from gpuslice.kube import paths
from tests.browser import relayed_page
from tests.builders import manifest
from tests.cluster.pages import page_in_a_new_browser, row

RBAC = "rbac.authorization.k8s.io/v1"
# In the name of everything that the other tenant has.
SECRET = "confidential"
TOLERANT = {"tolerations": [{"operator": "Exists"}]}
DATA_ROUTES = ("/metrics", "/", "/fleet", "/overview", "/usage", "/objects?path=/api/v1/nodes")
DATA_ROUTES += ("/teams", "/queue")


async def let_list_pods(env, subject):
    rule = {"apiGroups": [""], "resources": ["pods"], "verbs": ["list"]}
    await env.add(RBAC, "Role", name := f"list-pods-{subject['name']}", rules=[rule])
    await env.add(
        RBAC, "RoleBinding", name, roleRef={"kind": "Role", "name": name}, subjects=[subject]
    )


async def account(env, name):
    """A service account with no rights, as a binding names it."""
    await env.add("v1", "ServiceAccount", name)
    return {"kind": "ServiceAccount", "name": name, "namespace": env.namespace}


async def token_of(env, name, *audiences):
    path = paths.named(paths.namespaced(env.namespace, "serviceaccounts"), name)
    reply = await env.api.call("POST", f"{path}/token", {"spec": {"audiences": audiences}})
    return json.loads(reply)["status"]["token"]


def kubeconfig_with(env, name, credentials):
    file = env.cluster.plane.write_kubeconfig(f"{env.namespace}-{name}", "")
    config = msgspec.yaml.decode(file.read_bytes())
    config["users"][0]["user"] = credentials
    config["contexts"][0]["context"]["namespace"] = env.namespace
    file.write_bytes(msgspec.yaml.encode(config))
    return file


async def get(url, **headers):
    headers = {key.replace("_", "-"): value for key, value in headers.items()}
    async with aiohttp.request("GET", url, headers=headers) as response:
        return response.status, await response.text()


async def forged_review(url, **request):
    body = {"request": {"uid": "forged", "userInfo": {}, **request}}
    connector = aiohttp.TCPConnector(ssl=False)
    async with (
        aiohttp.ClientSession(connector=connector) as session,
        session.post(url, json=body) as response,
    ):
        reply = await response.json()
        return reply.get("response", reply)


async def check_she_sees_her_own(env, other, kubeconfig, *, used_mib, free_mib):
    """Her pod `mine` has 4000 MiB beside the other's two of 3000, and `waits` does not fit.

    Her quota allows 90000 MiB.
    """

    async def answer(*arguments, **options):
        shown = await env.gpuslice(*arguments, kubeconfig=kubeconfig, **options)
        printed = await env.gpuslice(*arguments, "-ojson", kubeconfig=kubeconfig, **options)
        assert [name for name in (SECRET, other.namespace) if name in shown + printed] == []
        return json.loads(printed)

    pods = {each["name"]: each for each in (await answer("pods"))["items"]}
    assert pods["mine"]["cards"][0]["usedMiB"] == used_mib
    assert [(c["pod"], c["usedMiB"]) for c in (await answer("top"))["items"]] == [
        ("mine", used_mib)
    ]
    assert (await answer("why", "mine"))["cards"][0]["usedMiB"] == used_mib
    why = await answer("why", "waits")
    assert why == await env.answer("why", "waits")
    assert f"set gpuslice.io/gpumem: {free_mib}Mi" in why["changes"]
    (fit,) = (await answer("fit", "-f-", stdin=json.dumps(manifest(gpumem=1000, spec=TOLERANT))))[
        "items"
    ]
    assert fit["replicasThatFit"] == free_mib // 1000
    (team,) = (await answer("quota"))["items"]
    assert (team["ceiling"]["memoryMiB"], team["allocated"]["memoryMiB"]) == (90000, 4000)
    (node,) = (await answer("nodes"))["items"]
    assert [each["memoryMiB"] for each in node["cards"][0]["tenants"]] == [4000, 6000]

    async with relayed_page(kubeconfig) as url, page_in_a_new_browser() as page:
        await page.goto(url)
        await expect(page.locator(".node li")).to_have_text(
            f"{env.namespace}/mine{used_mib:,} MiB of 3.9 GiB"
        )
        await expect(page.locator(".gpu")).to_contain_text("2 other shares, 5.8 GiB")
        await expect(page.locator("#waiting li")).to_contain_text(f"gpumem: {free_mib}Mi")
        await expect(row(page, "teams", env.namespace).nth(3)).to_have_text("87.8 GiB")
        # Asking for another namespace changes nothing, and a search cannot try out names.
        views = {}
        for query in ("", f"namespace={other.namespace}", f"q={SECRET}", "q=no-such-name"):
            status, text = await get(f"{url}fleet?{query}")
            assert (status, SECRET in text, other.namespace in text) == (200, False, False)
            views[query] = json.loads(text)["fleet"]["totals"]
        assert views[""] == views[f"namespace={other.namespace}"]
        assert views[f"q={SECRET}"] == views["q=no-such-name"]
