"""The run as the master's core knows it. The logbook adds its bytes and metrics."""

from ef21.common.names import natural_order
from ef21.common.summary import Summary, WorkerStatus, WorkerSummary
from ef21.server.core.coordinator import Coordinator
from ef21.server.core.peers import Stage
from ef21.server.core.roster import Site


def summarize(coordinator: Coordinator) -> Summary:
    job, training = coordinator.lobby.job or coordinator.lobby.stated, coordinator.training
    sites = {peer.name: Site() for peer in coordinator.peers}
    summary = Summary(
        status="training" if training and training.started else "waiting",
        planned_rounds=job.rounds,
        planned_workers=job.workers,
        method=job.method.name,
    )
    if training is not None:
        run, rounds = training.run, training.rounds
        sites |= training.roster.sites
        summary.rounds, summary.seconds = run.state.round, rounds.seconds
        summary.parameters, summary.downlink = run.state.manifest.layout.size, run.charter.downlink
        summary.discarded_updates, summary.waiting_for = (
            rounds.discarded_updates,
            training.awaited(),
        )
        summary.exchanges = rounds.exchanges
        summary.local_steps = rounds.course.pace.steps if job.local else 1
        summary.pace_reason = rounds.pacer.reason if rounds.pacer else ""
    for name in sorted(sites, key=natural_order):
        site = sites[name]
        known = dict(vars(site))
        known["missing_rounds"] = site.missing_until(summary.rounds)
        del known["missing_since"]
        status = _status(coordinator, name, site)
        summary.workers.append(WorkerSummary(**known, name=name, status=status))
        summary.resyncs += site.resyncs
    return summary


def _status(coordinator: Coordinator, name: str, site: Site) -> WorkerStatus:
    if peer := coordinator.peers.by_name.get(name):
        seated = peer.stage in (Stage.SEATED, Stage.LEAVING, Stage.FINISHED)
        return "training" if seated else "joining"
    if site.round is not None:
        return "left"
    training = coordinator.training
    return "away" if training and training.roster.is_active(name) else "gone"
