"""A pool on a virtual clock, with a scheduler that a test can make misbehave."""

import math

from snakemake_gpu_executor.fit.candidates import fit
from snakemake_gpu_executor.model.cluster import NodeType, Partition
from snakemake_gpu_executor.model.config import PlannerConfig
from snakemake_gpu_executor.model.job import JobSpec, job_class_of
from snakemake_gpu_executor.model.request import Request
from snakemake_gpu_executor.model.scheduling import Grant, GrantedNode, Phase, Status
from snakemake_gpu_executor.pool import actions, events
from snakemake_gpu_executor.pool.pool import Pool, SiteKnowledge
from snakemake_gpu_executor.protocol import messages

PARTITION = Partition("p", (NodeType(frozenset("ab"), 16, 64000, (("a100", 4),)),), max_time=86400)


def job_spec(key, config, gpus=1, runtime=60, rule=None, **more):
    request = Request(math.ceil(gpus), gpus if gpus % 1 else None, runtime=runtime, mem_mb=3000, **more)
    kind = job_class_of(rule or f"rule{gpus}", fit(request, [PARTITION], config), runtime)
    return JobSpec(key, kind, request, tight_shapes=(fit(request, [PARTITION], config, exact_memory=True)[0].shape,))


class Scripted:
    def __init__(self, **config):
        self.config, self.now, self.jobs = PlannerConfig(**config), 0.0, 0
        self.pool = Pool(self.config, SiteKnowledge())
        self.refusal = lambda spec: None
        self.is_blank = False  # it answers with nothing
        self.is_down = False
        self.accepted, self.statuses, self.speaking, self.log = {}, {}, set(), []

    def add_jobs(self, count, **request):
        return self.add([request] * count)

    def add(self, requests):
        specs = [job_spec(f"{self.jobs + n}.1", self.config, **request) for n, request in enumerate(requests)]
        self.jobs += len(specs)
        self.tell(*map(events.JobArrivedEvent, specs))
        return self.wait(0.5)

    def tell(self, *news):
        decided = self.pool.handle(self.now, [events.HeardEvent(tuple(self.speaking)), *news])
        self.log += [(self.now, action) for action in decided]
        for action in decided:
            match action:
                case actions.SubmitAction(number, spec) if refusal := self.refusal(spec):
                    self.tell(events.RefusedEvent(number, refusal))
                case actions.SubmitAction(number, spec):
                    self.accepted[number], self.statuses[number] = spec, Status(str(number), Phase.PENDING)
                    self.tell(events.SubmittedEvent(number, str(number)))
                case actions.QueryAction() if self.is_down:
                    self.tell(events.UnansweredEvent("down"))
                case actions.QueryAction():
                    self.tell(events.AnsweredEvent({} if self.is_blank else dict(self.statuses)))
                case actions.CancelAction(number) if number in self.statuses:
                    self.end(number)

    def wait(self, seconds):
        until = self.now + seconds
        while self.now < until:
            self.now = min(max(self.pool.wake_at, self.now + 0.01), until)
            self.tell()
        return self

    def start(self, number):
        spec, self.statuses[number] = self.accepted[number], Status(str(number), Phase.RUNNING)
        self.speaking.add(number)
        nodes = tuple(GrantedNode(name, spec.size) for name in "ab"[: spec.nodes])
        self.tell(events.ReportedEvent(number, messages.Hello(Grant(str(number), nodes))))
        for start in (start for start in self.done(actions.StartAction) if start.allocation == number):
            self.tell(events.ReportedEvent(number, messages.Started(start.job)))

    def end(self, *numbers):
        for number in numbers:
            self.statuses[number] = Status(str(number), Phase.ENDED, "FAILED")
            self.speaking.discard(number)

    def pending(self):
        return [number for number, status in self.statuses.items() if status.phase is Phase.PENDING]

    def done(self, kind):
        return [action for _, action in self.log if isinstance(action, kind)]

    def times(self, kind):
        return [at for at, action in self.log if isinstance(action, kind)]
