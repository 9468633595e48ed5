from argparse import Namespace

from snakemake_gpu_executor.cli import common
from snakemake_gpu_executor.history import History
from snakemake_gpu_executor.report import page, rules


def main(arguments: Namespace) -> int:
    history = History(common.runs(arguments)[-1])
    state, now = common.condition(history)
    by_rule = rules.summarise(history, now)
    arguments.output.write_text(page.render(history, state, now, by_rule), encoding="utf-8")
    advice = [f"{rule['rule']}: {text}" for rule in by_rule for text in rule["advice"]]
    data = {"run": history.folder.name, "state": state, "report": str(arguments.output), "rules": by_rule}
    lines = [*history.summary(now), *advice, f"Wrote {arguments.output}."]
    common.show(lines, data | {"totals": history.totals(now)}, arguments.json)
    return 0
