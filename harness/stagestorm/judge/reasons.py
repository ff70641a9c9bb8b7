"""The verdict, and the reasons why it is not a pass."""

import signal
from collections.abc import Sequence

from stagestorm.judge.doubts import doubts, parts_down
from stagestorm.judge.expectations import Judged
from stagestorm.judge.ledger import Ledger
from stagestorm.outcomes import Verdict


def verdict_of(ledger: Ledger, judged: Sequence[Judged]) -> tuple[Verdict, list[str]]:
    broken = [
        f"{j.text}: observed {j.shown}{f' ({j.note})' if j.note else ''}."
        for j in judged
        if j.verdict is Verdict.FAIL
    ]
    unsure = [f"{j.text}: {j.note}." for j in judged if j.verdict is Verdict.INCONCLUSIVE]
    manifest = ledger.recording.manifest
    endings = [manifest.cut_short] if manifest.cut_short else []
    if manifest.signal:
        endings.append(f"Interrupted by {signal.Signals(manifest.signal).name}.")
    if endings:
        return Verdict.INCONCLUSIVE, [*endings, *broken]
    down = parts_down(ledger)
    if manifest.aborted:
        verdict = Verdict.INCONCLUSIVE if down and not broken else Verdict.FAIL
        return verdict, [*down, f"Aborted {manifest.aborted}.", *broken, *manifest.troubles]
    if manifest.unsteady:
        # The experiment never took place, so nothing that was expected of it has been tested.
        unsteady = (f"Not steady, so no fault was injected: {why}." for why in manifest.unsteady)
        return Verdict.INCONCLUSIVE, [*down, *unsteady, *broken, *manifest.troubles]
    if broken:
        return Verdict.FAIL, [*broken, *doubts(ledger), *unsure]
    reasons = [*doubts(ledger), *unsure]
    return (Verdict.INCONCLUSIVE if reasons else Verdict.PASS), reasons
