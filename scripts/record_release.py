"""Records the public surface and some small runs and a sweep of the imported Milepost, to hold later code to."""

import argparse
import runpy
import sys
import tempfile
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1] / "tests"


def record(release: Path, wanted: list[str]) -> None:
    from support import stored_runs, surface

    targets = {"surface": release / "surface.json"} | {name: release / name for name in stored_runs.RUNS}
    if unknown := set(wanted) - set(targets):
        sys.exit(f"There is no {', '.join(sorted(unknown))} to record. Choose from: {', '.join(targets)}.")
    if taken := [str(targets[part]) for part in wanted or targets if targets[part].exists()]:
        sys.exit(f"Recorded already: {', '.join(taken)}. What is released never changes, so give another name.")
    release.mkdir(exist_ok=True)
    for part in wanted or targets:
        if part == "surface":
            with tempfile.TemporaryDirectory() as folder:
                targets[part].write_text(surface.as_text(surface.describe(Path(folder))))
        else:
            stored_runs.record(part, targets[part])
        print(f"Wrote {targets[part]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="The release's version or commit. It goes to tests/fixtures/release-NAME.")
    parser.add_argument("parts", nargs="*", help="`surface`, or runs of tests/support/stored_runs.py. Default: all.")
    arguments = parser.parse_args()
    sys.path.insert(0, str(TESTS))
    # The tests' own set-up keeps this away from the developer's accounts and servers.
    conftest = runpy.run_path(str(TESTS / "conftest.py"))
    try:
        record(TESTS / f"fixtures/release-{arguments.name}", arguments.parts)
    finally:
        conftest["pytest_unconfigure"]()


if __name__ == "__main__":
    main()
