"""The figures that are read when Prometheus asks, beside those that `telemetry.metrics` counts."""

import os
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from prometheus_client import generate_latest
from prometheus_client.core import GaugeMetricFamily

from ..models.health import Slo
from ..sandboxes.pressure import used_inodes, used_share
from ..sandboxes.service import Sandboxes
from ..tasks.service import Tasks
from ..telemetry.metrics import STAGES


@dataclass
class Gauges:
    sandboxes: Sandboxes
    tasks: Tasks
    slos: list[Slo]

    def exposition(self) -> bytes:
        return generate_latest() + generate_latest(self)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        yield from self._of_tasks()
        yield from self._of_sandboxes()
        yield from self._of_the_host()
        left = {(slo.name,): slo.budget_left for slo in self.slos}
        burnt = {(slo.name, period): share for slo in self.slos for period, share in slo.burnt.items()}
        yield _labelled("slo_budget_left_ratio", "Of each objective's error budget", ["slo"], left)
        yield _labelled("slo_budget_burnt_ratio", "Of that budget, within the last period", ["slo", "period"], burnt)

    def _of_tasks(self) -> Iterator[GaugeMetricFamily]:
        scheduler, now = self.tasks.scheduler, time.time()
        states, ages = Counter[str](), dict.fromkeys(STAGES, 0.0)
        for task in (each for each in self.tasks.registry if not each.info.ended):
            states[state := task.info.state] += 1
            ages[state] = max(ages[state], now - (task.journal.stage_began or task.info.created_at.timestamp()))
        yield _gauge("tasks_active", "Tasks that have been let in and have not ended", len(scheduler.at_work()))
        for stage in STAGES:
            yield _gauge(f"tasks_{stage}", f"Tasks that are {stage}", states[stage])
        oldest: dict[tuple[str, ...], float] = {(stage,): age for stage, age in ages.items()}
        yield _labelled("task_stage_oldest_seconds", "The longest that a task has been in a stage", ["stage"], oldest)
        yield _gauge("task_slots", "How many attempts may run at once", scheduler.limit)
        yield _gauge("task_slots_available", "How many more may start", max(scheduler.limit - scheduler.taken(), 0))
        yield _gauge("task_queue_limit", "How many tasks may wait", self.sandboxes.config.tasks.queue)

    def _of_sandboxes(self) -> Iterator[GaugeMetricFamily]:
        sandboxes = self.sandboxes
        states, pools = Counter(each.info.state for each in sandboxes.directory), sandboxes.pools.describe(None)
        size, ready = sum(pool.size for pool in pools), sum(pool.ready for pool in pools)
        yield _gauge("sandboxes_active", "Sandboxes that are running", states["running"])
        yield _gauge("sandboxes_provisioning", "Sandboxes that are starting", states["starting"])
        yield _gauge("sandboxes_paused", "Sandboxes that are paused", states["paused"])
        yield _gauge("sandboxes_waiting", "Creates that wait for room", sandboxes.capacity.queued)
        yield _gauge("sandboxes_orphaned", "Live sandboxes that have no record", len(sandboxes.adoption.orphans))
        yield _gauge("sandbox_headroom", "How many more idle sandboxes fit", sandboxes.capacity.headroom())
        yield _gauge("sandbox_pool_size", "The sizes of all pools together", size)
        yield _gauge("sandbox_pool_available", "Members that are ready", ready)
        yield _gauge("sandbox_pool_used", "Members that have yet to be replaced", size - ready)
        yield _gauge("sandbox_pools_empty", "Pools with no member ready", sum(not pool.ready for pool in pools))
        yield _gauge("runtime_circuits_open", "Runtimes that keep timing out", len(sandboxes.boots.hanging()))

    def _of_the_host(self) -> Iterator[GaugeMetricFamily]:
        sandboxes = self.sandboxes
        disk, (total, available) = os.statvfs(sandboxes.workshop.directory), sandboxes.capacity.memory()
        yield _gauge("storage_usage_bytes", "Of the home's file system", (disk.f_blocks - disk.f_bfree) * disk.f_frsize)
        yield _gauge("storage_available_bytes", "Of the home's file system", disk.f_bavail * disk.f_frsize)
        yield _gauge("storage_usage_percent", "Of the home's file system", 100 * used_share(disk))
        yield _gauge("storage_inodes_usage_percent", "Of the home's file system", 100 * used_inodes(disk))
        yield _gauge("memory_usage_bytes", "Of the host", total - available)
        yield _gauge("memory_available_bytes", "Of the host", available)
        yield _gauge("load_per_core", "The host's load over a minute", os.getloadavg()[0] / (os.cpu_count() or 1))
        yield _gauge("degradation_level", "From 0, normal, to 4, emergency", sandboxes.pressure.worst().level)
        yield _gauge("drained", "1 while it is drained for maintenance", sandboxes.pressure.drained)


def _gauge(name: str, text: str, value: float) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"hutch_{name}", text, value)


def _labelled[Key: tuple[str, ...]](
    name: str, text: str, labels: list[str], values: Mapping[Key, float]
) -> GaugeMetricFamily:
    family = GaugeMetricFamily(f"hutch_{name}", text, labels=labels)
    for key, value in values.items():
        family.add_metric(key, value)
    return family
