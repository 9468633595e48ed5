"""The workloads of the sandbox benchmark. Jobs note their own times and sleep."""

from dataclasses import dataclass

GPUS_PER_NODE = 4


@dataclass(frozen=True)
class Rule:
    name: str
    jobs: int
    seconds: int
    runtime: int = 2
    after: str | None = None
    longest: int | None = None  # the jobs take from `seconds` up to this, in even steps
    mem_mb: int | None = None
    gpus: int = 1

    def lengths(self) -> list[int]:
        step = ((self.longest or self.seconds) - self.seconds) / max(self.jobs - 1, 1)
        return [round(self.seconds + index * step) for index in range(self.jobs)]

    def text(self) -> str:
        needs = f'    input: "out/{self.after}-{{i}}"\n' if self.after else ""
        memory = f", mem_mb={self.mem_mb}" if self.mem_mb else ""
        return (
            f'rule {self.name}:\n{needs}    output: "out/{self.name}-{{i}}"\n'
            f"    params: seconds=lambda wildcards: {self.lengths()}[int(wildcards.i)]\n"
            f"    resources: gpu={self.gpus}, runtime={self.runtime}{memory}\n"
            f'    shell: "a=$EPOCHREALTIME; sleep {{params.seconds}}; '
            f'echo $a $EPOCHREALTIME {self.gpus} > {{output}}"\n'
        )


@dataclass(frozen=True)
class Workload:
    rules: tuple[Rule, ...]
    nodes: int = 2
    queue_wait: int = 0
    whole_nodes: bool = False
    group_size: int | None = None  # where Snakemake's groups are a way to pack

    def snakefile(self) -> str:
        targets = [f"out/{rule.name}-{index}" for rule in self.rules for index in range(rule.jobs)]
        return "\n".join([f"rule all:\n    input: {targets}\n", *(rule.text() for rule in self.rules)])

    def bound(self) -> float:
        """One queue wait, then the longest chain or the work spread over all GPUs."""
        ends: dict[str | None, int] = {None: 0}
        for rule in self.rules:
            ends[rule.name] = ends[rule.after] + max(rule.lengths())
        work = sum(rule.gpus * sum(rule.lengths()) for rule in self.rules)
        return self.queue_wait + max(*ends.values(), work / (self.nodes * GPUS_PER_NODE))


WORKLOADS = {
    "uneven": Workload((Rule("work", 8, 10, runtime=720, longest=140, mem_mb=8000),)),
    "burst": Workload((Rule("work", 32, 10),)),
    "chain": Workload(tuple(Rule(f"s{n}", 8, 10, after=f"s{n - 1}" if n else None) for n in range(5)), queue_wait=20),
    "whole-node": Workload((Rule("work", 24, 10),), whole_nodes=True, group_size=4),
    "straggler": Workload((Rule("short", 14, 10, runtime=1), Rule("long", 1, 90, runtime=9))),
    "widths": Workload(tuple(Rule(f"width{gpus}", 12, 4, longest=32, gpus=gpus) for gpus in (1, 2, 4)), nodes=3),
    "tiny": Workload((Rule("work", 64, 0),)),
    "long-burst": Workload((Rule("work", 32, 120, runtime=5),)),
}
