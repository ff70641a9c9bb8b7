"""The verdict, and the reasons why it is not a pass."""

import signal
from collections.abc import Sequence

from stagestorm.judge.doubts import doubts, excuses_for_abort, parts_down, standing_problems
from stagestorm.judge.expectations import Judged
from stagestorm.judge.ledger import Ledger
from stagestorm.judge.probes import broken_by_probes
from stagestorm.outcomes import Verdict
from stagestorm.record.fault_problems import CertificateRejected
from stagestorm.record.outbound import OutboundStop
from stagestorm.record.problems import Reason


class Broken(Reason, frozen=True):
    expectation: Judged

    def sentence(self) -> str:
        judged = self.expectation
        return (
            f"{judged.text}: observed {judged.shown}{f' ({judged.note})' if judged.note else ''}."
        )


class Undecided(Reason, frozen=True):
    expectation: Judged

    def sentence(self) -> str:
        return f"{self.expectation.text}: {self.expectation.note}."


class Signalled(Reason, frozen=True):
    signal: int

    def sentence(self) -> str:
        return f"Interrupted by {signal.Signals(self.signal).name}."


def verdict_of(ledger: Ledger, judged: Sequence[Judged]) -> tuple[Verdict, list[str]]:
    verdict, reasons = _decide(ledger, judged)
    return verdict, list(map(str, reasons))


def _decide(ledger: Ledger, judged: Sequence[Judged]) -> tuple[Verdict, list[Reason]]:
    failed = [j for j in judged if j.verdict is Verdict.FAIL]
    broken = [*map(Broken, failed), *broken_by_probes(ledger, failed)]
    unsure = [Undecided(j) for j in judged if j.verdict is Verdict.INCONCLUSIVE]
    manifest = ledger.recording.manifest
    endings = [manifest.cut_short] if manifest.cut_short else []
    if manifest.signal:
        endings.append(Signalled(manifest.signal))
    if isinstance(manifest.cut_short, OutboundStop):
        return Verdict.INCONCLUSIVE, endings
    # Such a client cannot reach its dependency at all, so its failures say nothing of the target.
    endings += (p for p in manifest.problems if isinstance(p, CertificateRejected))
    if endings:
        return Verdict.INCONCLUSIVE, [*endings, *broken]
    if manifest.aborted:
        ours = excuses_for_abort(ledger)
        verdict = Verdict.INCONCLUSIVE if ours and not broken else Verdict.FAIL
        return verdict, [*ours, manifest.aborted, *broken, *standing_problems(ledger)]
    if manifest.unsteady:
        # The experiment never took place, so nothing that was expected of it has been tested.
        return Verdict.INCONCLUSIVE, [
            *parts_down(ledger),
            *manifest.unsteady,
            *broken,
            *standing_problems(ledger),
        ]
    if broken:
        return Verdict.FAIL, [*broken, *doubts(ledger), *unsure]
    reasons = [*doubts(ledger), *unsure]
    return (Verdict.INCONCLUSIVE if reasons else Verdict.PASS), reasons
