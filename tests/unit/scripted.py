"""A pool on a virtual clock, with a scheduler that a test can make misbehave."""

import math

from snakemake_gpu_executor.model.job import JobSpec, kind_of
from snakemake_gpu_executor.model.request import Request
from snakemake_gpu_executor.model.scheduling import Grant, GrantedNode, Phase, Status
from snakemake_gpu_executor.model.site import NodeKind, Partition
from snakemake_gpu_executor.model.terms import Terms
from snakemake_gpu_executor.policy.fitting import fit
from snakemake_gpu_executor.pool import actions, events
from snakemake_gpu_executor.pool.pool import Pool
from snakemake_gpu_executor.protocol import messages

PARTITION = Partition("p", (NodeKind(frozenset("ab"), 16, 64000, (("a100", 4),)),), max_time=86400)


def job_spec(key, terms, gpus=1, runtime=60, **more):
    request = Request(math.ceil(gpus), gpus if gpus % 1 else None, runtime=runtime, mem_mb=3000, **more)
    kind = kind_of(f"rule{gpus}", fit(request, [PARTITION], terms), runtime)
    return JobSpec(key, kind, request, tight_shape=fit(request, [PARTITION], terms, exact_memory=True)[1])


class Scripted:
    def __init__(self, **terms):
        self.terms, self.now, self.jobs = Terms(**terms), 0.0, 0
        self.pool = Pool(self.terms, {})
        self.refusal = lambda spec: None
        self.is_blank = False  # it answers with nothing
        self.is_down = False
        self.accepted, self.statuses, self.speaking, self.log = {}, {}, set(), []

    def add_jobs(self, count, **request):
        return self.add([request] * count)

    def add(self, requests):
        specs = [job_spec(f"{self.jobs + n}.1", self.terms, **request) for n, request in enumerate(requests)]
        self.jobs += len(specs)
        self.tell(*map(events.JobArrived, specs))
        return self.wait(0.5)

    def tell(self, *news):
        for action in self.pool.handle(self.now, [events.Heard(tuple(self.speaking)), *news]):
            self.log.append((self.now, action))
            match action:
                case actions.Submit(number, spec) if refusal := self.refusal(spec):
                    self.tell(events.Refused(number, refusal))
                case actions.Submit(number, spec):
                    self.accepted[number], self.statuses[number] = spec, Status(str(number), Phase.PENDING)
                    self.tell(events.Submitted(number, str(number)))
                case actions.Query() if self.is_down:
                    self.tell(events.Unanswered("down"))
                case actions.Query():
                    self.tell(events.Answered({} if self.is_blank else dict(self.statuses)))
                case actions.Cancel(number) if number in self.statuses:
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
        self.tell(events.Reported(number, messages.Hello(Grant(str(number), nodes))))
        for start in (start for start in self.done(actions.Start) if start.allocation == number):
            self.tell(events.Reported(number, messages.Started(start.job)))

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
