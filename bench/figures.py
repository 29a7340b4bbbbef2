"""Samples, and how a row of results is printed."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field


def timed(work: Callable[[], object]) -> float:
    """Milliseconds."""
    started = time.perf_counter()
    work()
    return (time.perf_counter() - started) * 1000


def percentiles(samples: list[float]) -> str:
    ordered = sorted(samples)
    p95, p99 = (ordered[min(int(len(ordered) * share), len(ordered) - 1)] for share in (0.95, 0.99))
    return f"p50 {statistics.median(ordered):.1f}  p95 {p95:.1f}  p99 {p99:.1f} ms  (n={len(ordered)})"


@dataclass
class Comparison:
    """`target` is the least ratio of the baseline's median to Hutch's that meets it."""

    title: str
    baseline_name: str
    target: float
    baseline: list[float] = field(default_factory=list)
    samples: list[dict[str, float]] = field(default_factory=list)
    """For each of Hutch's samples, the time of each phase. Together they are the whole."""

    def __str__(self) -> str:
        wholes = [sum(sample.values()) for sample in self.samples]
        ratio = statistics.median(self.baseline) / statistics.median(wholes)
        means = {phase: statistics.mean(sample[phase] for sample in self.samples) for phase in self.samples[0]}
        lines = [
            f"{self.title}: {ratio:.2f}x, target {self.target:.2f}x, {'met' if ratio >= self.target else 'MISSED'}",
            f"    hutch     {percentiles(wholes)}",
            f"    baseline  {percentiles(self.baseline)}  {self.baseline_name}",
        ]
        if len(means) > 1:
            phases = " + ".join(f"{phase} {mean:.1f}" for phase, mean in means.items())
            lines.append(f"    mean      {statistics.mean(wholes):.1f} ms = {phases}")
        return "\n".join(lines)
