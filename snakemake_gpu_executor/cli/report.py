from argparse import Namespace

from snakemake_gpu_executor.cli import common
from snakemake_gpu_executor.report import page, rules
from snakemake_gpu_executor.store import baseline


def main(arguments: Namespace) -> int:
    record = common.read(common.runs(arguments)[-1])
    state, now = common.condition(record)
    by_rule = rules.summarise(record, now)
    arguments.output.write_text(page.render(record, state, now, by_rule), encoding="utf-8")
    advice = [f"{rule['rule']}: {text}" for rule in by_rule for text in rule["advice"]]
    idleness, plain = rules.advice_on_idleness(record, now), baseline.estimate(record, now)
    data: dict[str, object] = {
        "run": record.folder.name,
        "state": state,
        "report": str(arguments.output),
        "rules": by_rule,
    }
    data |= {"advice": idleness, "one_allocation_for_each_job": plain and plain._asdict()}
    lines = [*record.summary(now), *baseline.in_words(record, now), *idleness, *advice, f"Wrote {arguments.output}."]
    common.show(lines, data | {"totals": record.totals(now)}, arguments.json)
    return 0
