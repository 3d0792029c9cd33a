"""`python -m benchmarks`: each case is checked against a reference, then timed beside its peers."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent / "examples"))  # the models are the examples' own
