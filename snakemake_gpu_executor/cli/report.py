"""`snakemake-gpu report`: writes a run's HTML report, prints its totals and advice, and may write a profile."""

from argparse import Namespace

from snakemake_gpu_executor.cli import common
from snakemake_gpu_executor.report import advice, page, proposals
from snakemake_gpu_executor.store import baseline
from snakemake_gpu_executor.store.totals import run_summary, run_totals


def main(arguments: Namespace) -> int:
    """Report on the latest run that the arguments match."""
    record = common.read(common.runs(arguments)[-1])
    state, now = common.condition(record)
    rules = advice.summarise_rules(record, now)
    html = page.render(record, state, now, rules)
    arguments.output.write_text(html, encoding="utf-8")

    idleness = advice.advice_on_idleness(record, now)
    lines: list[common.Block] = [f"Run {record.folder.name} is {state}.", *run_summary(record, now)]
    lines += baseline.in_words(record, now)
    lines += idleness
    for summary in rules:
        lines += [f"{summary.rule}: {sentence}" for sentence in summary.advice]
    lines.append(f"Wrote {arguments.output}.")

    proposed = proposals.propose(record, now)
    if arguments.resources:
        rows = [(proposal.rule, proposal.resource, proposal.value, proposal.reason) for proposal in proposed]
        lines += [common.Table(("rule", "resource", "proposed", "why"), rows), ""]
        lines += proposals.savings_in_words(proposed)
        lines += proposals.write_profile(arguments.resources, proposed)

    estimate = baseline.estimate(record, now)
    data = {
        "run": record.folder.name,
        "state": state,
        "report": str(arguments.output),
        "rules": [summary._asdict() | {"advice": summary.advice} for summary in rules],
        "advice": idleness,
        "proposals": [proposal._asdict() for proposal in proposed],
        "savings": proposals.savings(proposed),
        "profile": str(arguments.resources) if arguments.resources else None,
        "one_allocation_for_each_job": estimate._asdict() if estimate else None,
        "totals": run_totals(record, now),
    }
    common.show(lines, data, arguments.json)
    return 0
