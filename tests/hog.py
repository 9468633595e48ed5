"""`hog MB [COMMAND…]` holds that much memory while the command runs."""

import subprocess
import sys

held = b"x" * (int(sys.argv[1]) << 20)
sys.exit(subprocess.run(sys.argv[2:] or ["true"]).returncode)
