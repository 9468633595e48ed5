"""The LSF back end: allocations through bsub or pythonlsf, further hosts through blaunch.

Terms
-----
host         LSF's word for a node.
queue        LSF's word for a partition.
slot         What `bsub -n` counts. An allocation asks for one for each CPU.
requirement  The string after -R, made of sections such as select[...],
             span[...] and rusage[...].
reservation  Of memory, what rusage[mem=N] sets aside. It limits nothing; -M does.
scope        What a memory size counts for: each "host", each "slot" or the "job".
quota        A limit on what runs at once, as `blimits` lists it.
conventions  The units and scopes in which a site reads a request.
memory form  One way to write the memory of a request. Sites refuse some.

Invariants
----------
- LSF has no steps. The agent splits the granted GPUs, and CPUs and memory are
  enforced only for the allocation as a whole.
- LSF has no dry run. Another memory form is submitted only after LSF has said
  that the job was not submitted, so an allocation never exists twice.
- Commands are judged by what they print. bjobs may fail with a good answer, and
  bsub may refuse a job and exit with 0.
- All of this is written from IBM's reference, and tested against
  tests/lsf_stand_in only. docs/contributing/testing.md says how to test it on a real LSF.

Modules
-------
backend  The `Backend`.
dialect  The `Dialect`: the lsf_* resources, and the options in lsf_extra.
site     What a site says of itself: conventions, hosts, queues and quotas.
request  An allocation in LSF's terms, which both clients start from.
states   What LSF's states, pending reasons and refusals mean.
clients  The two `Scheduler`s, for LSF's commands and for pythonlsf.
binding  The program that calls pythonlsf for the second client.
host     The `Host`.
inside   The `Wrappers`: bsub, bkill, blaunch and bjobs as a job finds them.
"""
