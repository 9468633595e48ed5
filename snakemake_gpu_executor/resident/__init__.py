"""Runs the Python programs of successive jobs in one process, which keeps what they have imported and loaded.

The code here runs in the job's own Python, which may be 3.7 and lack our dependencies. So it imports only the standard
library. `agent/residence.py` is its counterpart in the supervisor.

Terms:

- The *resident process* runs one job's program after the other. The first job's client starts it, so it has that job's
  conda environment or modules. Its parent is the supervisor, which watches and ends it like any process of a job.
- The *client* is what a job runs in place of `python`. It hands the resident process its arguments, variables, working
  directory and open files, and then ends as the program has.
- The *program* is the script, module or command. Its own code runs again for each job, and what it imports does not.
- A job is *warm* if its process has served an earlier job, and otherwise *cold*.

Invariants:

- What an import has done stays. Of what a program has done to the process, all that is listed in `settings` is undone.
- A process goes on only after a program that has succeeded and left nothing unfinished. Otherwise it exits as any
  Python does, which finishes the rest.

Modules:

- `command`: turns a command line into that of a client. `__main__`: where the client's Python starts.
- `client`, `server`: the two ends. `folder`: the files through which they and the supervisor meet.
- `program`: runs a program as Python would. `ending`: does for it what Python's exit would.
- `imports`: what the imported modules depend on. `settings`: what is put back between jobs.
"""
