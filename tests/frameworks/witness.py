"""What each rank of a training leaves for its test."""

import json
import os
import subprocess
import sys
from pathlib import Path

OUTPUT = Path(sys.argv[1])


def testify(rank, total, **more):
    """Waits for the test's word, so that neighbours hold their ports at the same time."""
    Path(f"{OUTPUT}.{rank}.json").write_text(json.dumps({"job": OUTPUT.stem, "rank": rank, "total": total, **more}))
    subprocess.run(["probe", f"{OUTPUT.stem}-{rank}", f"meet={os.environ['TEST_RANKS']}"], check=True)
    OUTPUT.touch()


def contribution():
    """A sum over the ranks shows how many took part, and that none was a neighbour's."""
    return float(OUTPUT.stem)
