"""What the agent's loops share, and what outlives a change of settings."""

from dataclasses import dataclass, field

from gpuslice.gpus.inventory import Inventory
from gpuslice.kube.client import Api
from gpuslice.kube.events import Events
from nodeagent.core.expected_use import ExpectedUse
from nodeagent.host.files import Host
from nodeagent.loops.configuration import Configuration
from nodeagent.loops.idle.timers import IdleTimers
from nodeagent.loops.pod_cache import PodCache
from nodeagent.loops.publisher import Publisher
from nodeagent.loops.registration import Registration
from nodeagent.metrics import Counters, GpuMetrics


@dataclass
class AgentContext:
    node: str
    address: str
    host: Host
    round_seconds: float
    stale_seconds: float
    expected_use: ExpectedUse
    timers: IdleTimers
    api: Api
    configuration: Configuration
    pod_cache: PodCache
    events: Events
    publisher: Publisher
    counters: Counters
    gpu_metrics: GpuMetrics
    registration: Registration = field(default_factory=Registration)
    announced: Inventory = field(default_factory=lambda: Inventory(gpus=()))
