"""How often `stagestorm compare` is right, and what it costs.

python -m benchmarks.compare                 # seeded recordings
python -m benchmarks.compare --real FOLDER   # real runs, made in FOLDER unless it has them
python -m benchmarks.compare --large         # a million requests a side
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from itertools import combinations
from pathlib import Path

import numpy as np

from benchmarks.compare_real import make_runs
from benchmarks.compare_seeded import MEDIANS_MS, exit_codes, pool
from benchmarks.large_report import write_recording
from stagestorm.record.reader import Recording
from stagestorm.search.compare.comparison import compare
from stagestorm.search.compare.digest import Digest, digest
from stagestorm.search.compare.rows import HEADLINE

NOISES = (0.0, 0.02, 0.03, 0.04, 0.06, 0.1)


def scatter(runs: list[Digest]) -> str:
    return f"{np.std(np.log([run.seen[HEADLINE].value for run in runs]), ddof=1):.1%}"


def seeded(noises: list[float], runs: int, draws: int, seed: int) -> None:
    print("| Noise put in | Scatter of P50 | Equal: exit 1 | Equal: exit 3 ", end="")
    print("| 20% slower: exit 1 | 20% slower: exit 0 | One stage 20% slower: exit 1 ", end="")
    print("| One stage 20% slower: exit 0 | Equal, one run a side: exit 1 |")
    for noise in noises:
        first = seed * 10_000 + round(noise * 1000) * 3
        equal = pool(first, runs, noise)
        slower = pool(first + 1, runs // 2, noise, **dict.fromkeys(MEDIANS_MS, 1.2))
        one_stage = pool(first + 2, runs // 4, noise, retrieve=1.2)
        same, slow, part = (exit_codes(equal, other, draws) for other in (None, slower, one_stage))
        single = exit_codes(equal, None, draws, a_side=1)
        counts = same[1], same[3], slow[1], slow[0], part[1], part[0], single[1]
        shares = (f"{count / draws:.1%}" for count in counts)
        print(f"| {noise:.0%} | {scatter(equal)} | {' | '.join(shares)} |", flush=True)


def real(folder: Path) -> None:
    make_runs(folder)
    equal, slower = (
        [digest(Recording.open(run)) for run in sorted(folder.glob(pattern))]
        for pattern in ("equal-*/*", "slower/*")
    )
    print(f"Scatter of P50 between equal runs: {scatter(equal)}")
    for size in (3, 1):
        for name, others in (("equal", equal), ("20% slower", slower)):
            codes = Counter(
                compare(a, b).exit_code
                for a in combinations(equal, size)
                for b in combinations(others, size)
                if not {run.folder for run in a} & {run.folder for run in b}
            )
            print(f"{size} a side, {name}: exit codes {dict(sorted(codes.items()))}")


def large() -> None:
    with tempfile.TemporaryDirectory() as folder:
        a, b = Path(folder, "a"), Path(folder, "b")
        a.mkdir()
        write_recording(a, 1_000_000)
        shutil.copytree(a, b)
        command = [sys.executable, "-m", "stagestorm", "compare", str(a), str(b)]
        with subprocess.Popen([*command, "--html", f"{folder}/compare.html"]) as process:
            _, _, used = os.wait4(process.pid, 0)
    peak_bytes = used.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"{used.ru_utime + used.ru_stime:.1f} s of CPU, {peak_bytes / 1e6:,.0f} MB at the peak")


def main() -> None:
    parser = argparse.ArgumentParser(description=(__doc__ or "").splitlines()[0])
    parser.add_argument("--real", type=Path, metavar="FOLDER", help="compare real runs")
    parser.add_argument("--large", action="store_true", help="measure time and memory")
    parser.add_argument("--noise", type=float, nargs="+", default=NOISES, help="between runs")
    parser.add_argument("--runs", type=int, default=120, help="in the pool of equal runs")
    parser.add_argument("--draws", type=int, default=400, help="comparisons for each figure")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    if options.real:
        real(options.real)
    elif options.large:
        large()
    else:
        seeded(options.noise, options.runs, options.draws, options.seed)


if __name__ == "__main__":
    main()
