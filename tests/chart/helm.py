"""Running Helm on the chart."""

import json
import os
from pathlib import Path

import yaml

from gpuslice_cli.localcluster.programs import fetch
from tests.running import run

DEPLOY = Path(__file__).parents[2] / "deploy"
CHART = DEPLOY / "chart"
PRESETS = ("gke", "k3s", "amd-operator", "strix-halo", "hami", "openshift")
OPERATORS = "monitoring.coreos.com/v1", "nfd.k8s-sigs.io/v1alpha1"


class Helm:
    def __init__(self, program, kubeconfig):
        self._program, self._kubeconfig = program, kubeconfig

    @classmethod
    async def of_version(cls, major, kubeconfig=os.devnull):
        prefix = await fetch(f"helm-{major}", [f"kubernetes-helm {major}.*"], print)
        return cls(prefix / "bin/helm", kubeconfig)

    async def __call__(self, *arguments, preset=None, values=None, status=0):
        files = ["-f", DEPLOY / f"presets/{preset}.yaml"] * bool(preset) + ["-f", "-"] * bool(
            values
        )
        environment = {"KUBECONFIG": str(self._kubeconfig), "KUBECACHEDIR": os.devnull}
        command = self._program, *arguments, *files
        return await run(*command, stdin=json.dumps(values), status=status, environment=environment)

    async def template(self, preset=None, values=None, *more, version="1.34.3", status=0):
        options = "--namespace=gpuslice-system", f"--kube-version={version}", *more
        return await self(
            "template", "gpuslice", CHART, *options, preset=preset, values=values, status=status
        )

    async def render(self, *arguments, **options):
        return Rendered(await self.template(*arguments, **options))


WITH_OPERATORS = [f"--api-versions={each}" for each in OPERATORS]


class Rendered(dict):
    """By kind and name."""

    def __init__(self, text):
        objects = [each for each in yaml.load_all(text, yaml.CSafeLoader) if each]
        super().__init__({(each["kind"], each["metadata"]["name"]): each for each in objects})
        assert len(self) == len(objects)
        self.kinds = {kind for kind, _ in self}
        self.scheduler = self["Deployment", "gpuslice-scheduler"]["spec"]["template"]["spec"]
        self.agent = self["DaemonSet", "gpuslice-agent"]["spec"]["template"]["spec"]
        self.arguments = self.scheduler["containers"][0]["args"]
        self.settings = json.loads(self["ConfigMap", "gpuslice-agent"]["data"]["settings.json"])
        self.webhooks = self["MutatingWebhookConfiguration", "gpuslice"]["webhooks"]
