"""The report of `snakemake-gpu report`: where a run's GPU-hours went, and what to change.

Terms
-----
held  GPU time from an allocation's start to its release.
used  GPU time during which a job had the GPU, busy or not.
idle  GPU time that was held and not used.
lane  A row of the timeline: one GPU of one allocation, or a row for jobs without a GPU.
bar   One start of a job, drawn in a lane.

Invariants
----------
- Everything comes from the run's `RunRecord`, so live, finished and dead runs all
  have a report. The argument `now` is the time up to which the journal speaks.
- The page is one file that loads nothing else.
- Users' text, such as rule names and wildcards, never becomes markup.

Modules
-------
advice     What each rule declared and used, why GPUs were idle, and the advice.
proposals  The memory and runtime that each rule should declare, their margins, and the profile that sets them.
page       Fills in report.html, with the lanes and bars that report.js draws.
"""
