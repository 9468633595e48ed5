from argparse import Namespace

from snakemake_gpu_executor import yardstick
from snakemake_gpu_executor.cli import common
from snakemake_gpu_executor.history import History
from snakemake_gpu_executor.report import page, rules


def main(arguments: Namespace) -> int:
    history = History(common.runs(arguments)[-1])
    state, now = common.condition(history)
    by_rule = rules.summarise(history, now)
    arguments.output.write_text(page.render(history, state, now, by_rule), encoding="utf-8")
    advice = [f"{rule['rule']}: {text}" for rule in by_rule for text in rule["advice"]]
    idleness, plain = rules.advice_on_idleness(history, now), yardstick.estimate(history, now)
    data: dict[str, object] = {
        "run": history.folder.name,
        "state": state,
        "report": str(arguments.output),
        "rules": by_rule,
    }
    data |= {"advice": idleness, "one_allocation_for_each_job": plain and plain._asdict()}
    lines = [*history.summary(now), *yardstick.in_words(history, now), *idleness, *advice, f"Wrote {arguments.output}."]
    common.show(lines, data | {"totals": history.totals(now)}, arguments.json)
    return 0
