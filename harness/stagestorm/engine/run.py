"""One run, from start to finish: set up, drive, record, tear down."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from datetime import datetime
from importlib.metadata import version
from pathlib import Path

from msgspec.structs import replace

from stagestorm.engine.environment import Rig, set_up
from stagestorm.engine.guard_rails import GuardRails
from stagestorm.engine.interrupt import Cut, Interrupt, Interrupted
from stagestorm.engine.preflight import Runnable, explained
from stagestorm.engine.probing import send_probes, suspected_bypass, watch_calls
from stagestorm.engine.recorder import Recorder, saving
from stagestorm.engine.warm import Warm, can_be_forked
from stagestorm.faults.timeline import Timeline, sleep_until
from stagestorm.outbound.guard import guarding_plan
from stagestorm.plan.loader import LoadedPlan
from stagestorm.plan.options import Options
from stagestorm.processes.log_limit import limit_logs
from stagestorm.processes.supervisor import Supervisor
from stagestorm.record.folder import RunFolder, needing_room
from stagestorm.record.manifest import Manifest
from stagestorm.record.outbound import OutboundStop
from stagestorm.record.problems import OutOfBudget, Reason
from stagestorm.record.rows import RequestRow, Sink
from stagestorm.record.saver import Saver
from stagestorm.report.metrics.exporter import exporting
from stagestorm.report.progress import LiveTotals, Progress
from stagestorm.report.repeat import save_command
from stagestorm.report.watch import WatchServer
from stagestorm.worker.custom_metrics import custom_values

_HEAD_START_S = 0.2


async def execute(
    runnable: Runnable,
    options: Options,
    progress: Progress,
    interrupt: Interrupt,
    watch: WatchServer | None = None,
    warm: Warm | None = None,
    ends_at: float | None = None,
) -> Path:
    """Returns the run folder, for `open_run` to open. A run that never starts leaves none.

    At `ends_at` it is cut short, or raises TimeoutError if the load has not begun.
    """
    loaded = runnable.loaded
    draft, live = loaded.draft, LiveTotals(loaded.outline, loaded.traffic.schedule)
    folder = RunFolder.claim(loaded.plan.name, options.out)
    progress.say(f"{loaded.plan.name}: {loaded.traffic}. Starting…")
    async with AsyncExitStack() as stack:
        stack.callback(lambda: None if live.origin_at else folder.give_back())
        with needing_room(folder.path), explained(draft), interrupt.cancelling():
            supervisor = stack.enter_context(Supervisor(folder.logs, draft.secrets))
            port, prometheus = options.metrics_port, options.prometheus
            exporter = await stack.enter_async_context(
                exporting(supervisor, loaded, live, folder.path, port, prometheus, progress.say)
            )
            guard = await stack.enter_async_context(guarding_plan(supervisor, draft))
            async with asyncio.timeout_at(ends_at), guard.before_load():
                rig = await stack.enter_async_context(
                    set_up(supervisor, runnable, guard, options.ray, warm, progress.notify)
                )
                probes = await send_probes(loaded, rig)
            await exporter.before_load()
        manifest = Manifest(
            version=version("stagestorm"),
            started_at=datetime.now().astimezone().isoformat(timespec="seconds"),
            plan=rig.outline,
            proxy=rig.proxy,
            metrics_url=exporter.url,
            variables=draft.fingerprints,
            nodes=rig.node_summaries,
            warm=warm is not None and options.ray is None and can_be_forked(loaded.plan),
            probes=probes,
        )
        with needing_room(folder.path):
            draft.save(folder.path / "plan.yaml")
            save_command(folder.path, runnable.source, options, draft.secrets)
            saver = stack.enter_context(saving(folder.path, manifest, loaded, supervisor.scratch))
        progress.say(f"Running. Metrics are at {exporter.url}")

        stack.callback(asyncio.create_task(limit_logs(folder.logs)).cancel)
        rails = GuardRails(loaded, lambda: rig.outline, supervisor.scratch / "lately")
        views = [exporter.sink, *([watch.begin(manifest, live)] if watch else [])]
        cut = Cut(interrupt.stop, ends_at)
        problems, outbound = await _drive(loaded, rig, rails, saver, live, views, progress, cut)
        if names := rig.generators.left_out:
            progress.say(f"Left out as custom metrics, not requests: {', '.join(names)}.")
        mask = draft.secrets.mask
        manifest = replace(
            manifest,
            plan=rig.outline,
            complete=True,
            signal=interrupt.number,
            outbound=tuple(guard.contacts.noteworthy),
            cut_short=outbound or (OutOfBudget() if cut.out_of_budget else None),
            problems=tuple(problem.masked(mask) for problem in problems),
            aborted=rails.aborted and rails.aborted.masked(mask),
            unsteady=tuple(reason.masked(mask) for reason in rails.unsteady),
            nodes=rig.node_summaries,
        )
        saver.finish(manifest)
        await exporter.after_load(interrupt.stop)
        if loaded.plan.metrics and not saver.cut_short:
            with suppress(Interrupted, OSError), interrupt.cancelling():
                await _add_custom_values(supervisor, rig, manifest, folder.path)
    return folder.path


async def _add_custom_values(
    supervisor: Supervisor, rig: Rig, manifest: Manifest, folder: Path
) -> None:
    """They are the user's code, so the guard has a say too."""
    with rig.guard.closely():
        values = await custom_values(supervisor, rig.assignment, folder)
        await rig.guard.look()
    contacts = rig.guard.contacts
    cut_short = manifest.cut_short or contacts.first_offence
    outbound = tuple(contacts.noteworthy)
    replace(manifest, custom_values=values, outbound=outbound, cut_short=cut_short).save(folder)


async def _drive(
    loaded: LoadedPlan,
    rig: Rig,
    rails: GuardRails,
    saver: Saver,
    live: LiveTotals,
    views: Sequence[Sink],
    progress: Progress,
    cut: Cut,
) -> tuple[list[Reason], OutboundStop | None]:
    """Send the load, play the faults and record it all.

    Returns the harness's own problems, and what the outbound guard stopped the run for.
    """
    live.origin_at = origin_at = time.monotonic() + _HEAD_START_S
    stop, over = asyncio.Event(), asyncio.Event()
    rails.origin_at = origin_at
    saver.begin(origin_at)
    recorder = Recorder([saver, live, *views], rails.lately)

    def ended(rows: Sequence[RequestRow]) -> None:
        live.sent = rig.generators.sent
        recorder.requests(rows)

    outbound: OutboundStop | None = None

    async def stop_for_calls() -> None:
        nonlocal outbound
        outbound = await watch_calls(loaded, rig, live)
        stop.set()
        await rig.site.halt()

    timeline = Timeline(loaded.plan.faults, rig.injector, recorder.events)
    rig.listen(recorder)
    async with asyncio.TaskGroup() as tasks:
        background = [
            tasks.create_task(rig.watch(recorder)),
            tasks.create_task(progress.follow(live)),
            tasks.create_task(rails.watch(stop)),
            tasks.create_task(saver.watch(lambda: rig.outline, stop)),
            tasks.create_task(cut.watch(stop)),
            tasks.create_task(stop_for_calls()),
        ]
        tasks.create_task(timeline.run(origin_at, over, lambda: rails.steady(over, stop)))
        await rig.generators.run(origin_at, ended, stop)
        # The last request may end before the last phase or fault does.
        if not rig.generators.problems:
            await sleep_until(origin_at + rig.outline.duration_s, stop)
        # Only now are faults lifted, so that what lifting does is not the target's error.
        over.set()
        for task in background:
            task.cancel()
    # A target may call out as it closes, to flush what it has gathered.
    with rig.guard.closely():
        await rig.guard.look()
        problems = await rig.stop()
        await (rig.guard.look() if stop.is_set() else rig.guard.after_the_run())
    outbound = outbound or rig.guard.contacts.first_offence
    if not (outbound or stop.is_set()):
        outbound = suspected_bypass(loaded, rig, at_end=True)
    if not stop.is_set():
        await timeline.check_effect()
    return list(dict.fromkeys([*problems, *timeline.problems, *rails.problems])), outbound
