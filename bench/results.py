"""The result of each job, its status against the targets, and the file that stores a run."""

import json
import math
from dataclasses import asdict, dataclass, field
from typing import NamedTuple

from bench.case import Shape, Target

LOWER_BOUND_MARGIN = 1.25


class Measurement(NamedTuple):
    """The time, correctness and peak memory of one implementation in one job."""

    name: str
    role: str
    seconds: float
    is_correct: bool
    byte_count: int | None = None


@dataclass(frozen=True)
class JobResult:
    case: str
    series: str
    shape: Shape
    threads: int
    lower_bound: float | None = None
    targets: list[Target] = field(default_factory=list)
    memory_limit: float = 0.0
    measurements: list[Measurement] = field(default_factory=list)
    python_version: str = ""
    duration: float = 0.0  # in seconds, with the data generation, pauses and checks
    failure: str = ""  # why the job has no measurements

    @property
    def key(self):
        """The fields of the `plan.Job`, to which this tuple compares equal."""
        return self.case, self.series, self.shape, self.threads

    @property
    def implementation_names(self):
        return {measurement.name for measurement in self.measurements}

    @property
    def fastml_measurement(self):
        return next(
            (measurement for measurement in self.measurements if measurement.role == "ours"), None
        )

    @property
    def peers(self):
        return [measurement for measurement in self.measurements if measurement.role == "peer"]

    def select_peer(self, target):
        """Return the peer that `target` names, or else the fastest. Correct peers take priority."""
        peers = [peer for peer in self.peers if target.against in (None, peer.name)]
        return min(peers, key=lambda peer: (not peer.is_correct, peer.seconds), default=None)

    def compute_ratio(self, target):
        """Return the speedup over the peer of `target`, or infinity without such a peer."""
        peer = self.select_peer(target)
        return peer.seconds / self.fastml_measurement.seconds if peer else math.inf

    def get_status(self, target):
        seconds, peer = self.fastml_measurement.seconds, self.select_peer(target)
        if not self.fastml_measurement.is_correct:
            return "WRONG"
        if target.seconds is not None:
            return "met" if seconds <= target.seconds else "below target"
        if peer is None:
            return "no peer"
        if self.compute_ratio(target) >= target.ratio:
            return "met"
        if seconds > peer.seconds + target.slack:
            return "SLOWER"
        return (
            "met (lower bound)"
            if self.lower_bound and seconds <= LOWER_BOUND_MARGIN * self.lower_bound
            else "below target"
        )

    def get_memory_status(self):
        if not self.fastml_measurement.is_correct:
            return "WRONG"
        return "met" if self.fastml_measurement.byte_count <= self.memory_limit else "OVER"


@dataclass
class Run:
    """The results from one machine, in one or more Python environments.

    A ratio needs both times from one process, so a job keeps a result from each environment that
    has a peer which the others lack.
    """

    machine: dict
    environments: list[dict] = field(default_factory=list)
    results: list[JobResult] = field(default_factory=list)

    def is_done(self, job):
        names = {implementation.name for implementation in job.implementations}
        return any(old.key == job and names <= old.implementation_names for old in self.results)

    def add_result(self, new):
        """Add `new` in place of the job's failures, and of its results that have no other peer."""
        self.results = [
            old
            for old in self.results
            if old.key != new.key or not old.implementation_names <= new.implementation_names
        ] + [new]

    def select_results(self):
        """Return the least favorable result of each job."""

        def rank_result(result):
            if result.failure or not result.fastml_measurement.is_correct:
                return 0
            return result.compute_ratio(Target())

        results_by_key = {}
        for result in self.results:
            results_by_key.setdefault(result.key, []).append(result)
        return [min(results, key=rank_result) for results in results_by_key.values()]

    def save(self, path):
        """Replace the file atomically, so that a killed run leaves a complete one."""
        temporary_path = path.with_suffix(".tmp")
        temporary_path.write_text(json.dumps(asdict(self)), encoding="utf-8")
        temporary_path.replace(path)

    @classmethod
    def load(cls, path):
        record = json.loads(path.read_text(encoding="utf-8"))
        for fields in record["results"]:
            fields["shape"] = Shape(*fields["shape"])
            fields["targets"] = [Target(**target) for target in fields["targets"]]
            fields["measurements"] = [Measurement(*entry) for entry in fields["measurements"]]
        results = [JobResult(**fields) for fields in record["results"]]
        return cls(record["machine"], record["environments"], results)
