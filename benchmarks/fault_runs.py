"""The seeded fault test of tests/faults.py, many times: python -m benchmarks.fault_runs FIRST_SEED LAST_SEED"""

import argparse
import collections
import contextlib
import sys
import tempfile
import traceback
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))


def main():
    import faults

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("last", type=int)
    parser.add_argument("--fresh", action="store_true", help="start workers as new interpreters, as a search does")
    options = parser.parse_args()
    struck, failed = collections.Counter(), []
    for seed in range(options.first, options.last + 1):
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            try:
                hits = faults.run(seed, options.fresh)
                struck.update(hits or ["runs that ended before any fault"])
            except Exception:
                failed.append(seed)
                print(f"seed {seed}:", traceback.format_exc(), flush=True)
    print(f"Seeds {options.first} to {options.last}: {dict(struck)}. Failed: {failed}")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
