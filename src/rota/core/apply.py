"""The core's one entry point: `apply(state, input, now)`.

An input changes the state at once, and its events are kept there. `Tick` runs the scheduler's pass and hands all
of them out. So any number of inputs share one pass and one commit:

    job = apply(state, SubmitJob(...), now)
    apply(state, TasksEnded(...), now)
    events = apply(state, Tick(), now)

An input that is refused raises a RotaError, and has changed nothing. To add one, declare it in `inputs/` and
give it a line in the table at the end of this file. Rules belong in the modules that the handlers call.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from msgspec.structs import replace

from rota.core import queues_and_users, recovery
from rota.core.autoscaler import condor_demand, listings, machines, pools, scaling
from rota.core.autoscaler.cloud import bans, spot_notices
from rota.core.autoscaler.cloud.budgets import Funds
from rota.core.autoscaler.pool_supply import Supply
from rota.core.inputs import Answer, Input, autoscaler, cluster, jobs, nodes, slots
from rota.core.jobs import (
    attempts,
    cached_calls,
    call_inputs,
    cancellation,
    credential_expiry,
    lifecycle,
    node_uses,
    paired_tasks,
    retries,
)
from rota.core.nodes import maintenance, membership, scratch_disk, unbooked_memory
from rota.core.scheduler import batching
from rota.core.scheduler.loans import cpu_loans
from rota.core.state.clock import Now
from rota.core.state.cluster import Cluster
from rota.core.step import step
from rota.errors import RefusedError
from rota.model.cluster.pools import Machine

_Kind = TypeVar("_Kind", bound=Input[Any])
_HANDLERS: dict[type, Callable[[Cluster, Any, Now], Any]] = {}


def apply(state: Cluster, input: Input[Answer], now: Now) -> Answer:
    answer: Answer = _HANDLERS[type(input)](state, input, now)
    return answer


def _on(kind: type[_Kind], handler: Callable[[Cluster, _Kind, Now], object]) -> None:
    _HANDLERS[kind] = handler


def _restore(state: Cluster, it: cluster.Restore, now: Now) -> None:
    recovery.restore_projects(state, it.projects)
    recovery.restore(state, it.queues, it.users, it.nodes, it.jobs, now)
    if it.from_backup:  # its runners may have had the next batch numbers already
        for slot in state.slots.values():
            membership.retire_slot(state, slot)
    recovery.restore_pools(state, it.pools, it.machines, it.charges)
    spot_notices.restore(state)


def _submit(state: Cluster, it: jobs.SubmitJob, now: Now) -> int:
    ancestors = () if it.parent is None else cpu_loans.ancestors(state, state.slots[it.parent])
    job = lifecycle.submit(state, it.name, it.owner, it.policy, it.total, it.finished, now, ancestors)
    return job.record.id


def _add_calls(state: Cluster, it: jobs.AddCalls, now: Now) -> bool:
    job = state.jobs[it.job]
    return lifecycle.add_calls(state, job, it.client, it.first, it.stop, it.weight_bytes, it.node)


def _await_inputs(state: Cluster, it: jobs.AwaitInputs, now: Now) -> None:
    call_inputs.link(state, state.jobs[it.job], it.depends_on, it.unsuccessful)


def _await_counterparts(state: Cluster, it: jobs.AwaitCounterparts, now: Now) -> None:
    paired_tasks.link(state, state.jobs[it.job], it.pairing, it.spans)


def _release(state: Cluster, it: jobs.ReleaseJob, now: Now) -> None:
    credential_expiry.check_unexpired(state.jobs[it.job], now)
    lifecycle.release(state, state.jobs[it.job])


def _cancel_tasks(state: Cluster, it: jobs.CancelTasks, now: Now) -> None:
    cancellation.cancel_tasks(state, state.jobs[it.job], it.span.start, it.span.stop, kill=it.kill)


def _spec_replaced(state: Cluster, it: jobs.SpecReplaced, now: Now) -> None:
    job = state.jobs[it.job]
    batching.renew_slots(state, job)
    state.update_slots(job.all_slots)


def _await_files(state: Cluster, it: jobs.AwaitFiles, now: Now) -> None:
    job = state.jobs[it.job]
    is_paired = any(after.each for after in job.record.policy.after)
    state.change_job(job, awaits_files=True, inherits_by_task=is_paired)


def _files_delayed(state: Cluster, it: jobs.FilesDelayed, now: Now) -> None:
    state.jobs[it.job].files_trouble = it.of_job, it.because


def _files_arrived(state: Cluster, it: jobs.FilesArrived, now: Now) -> None:
    job = state.jobs[it.job]
    job.files_trouble = None
    state.change_job(job, awaits_files=False)


def _task_files_arrived(state: Cluster, it: jobs.TaskFilesArrived, now: Now) -> None:
    job = state.jobs[it.job]
    job.files_trouble = None
    paired_tasks.files_arrived(state, job, it.spans)


def _credential_changed(state: Cluster, it: jobs.CredentialChanged, now: Now) -> None:
    credential_expiry.put(state, state.jobs[it.job], it.state, now)


def _task_started(state: Cluster, it: slots.TaskStarted, now: Now) -> None:
    attempts.started(state, state.slots[it.slot], it.batch, it.task, it.at)


def _tasks_ended(state: Cluster, it: slots.TasksEnded, now: Now) -> None:
    attempts.ended(state, state.slots[it.slot], it, now)


def _large_results_made(state: Cluster, it: slots.LargeResultsMade, now: Now) -> None:
    call_inputs.note_large_results(state, state.slots[it.slot], it.sizes)


def _tasks_returned(state: Cluster, it: slots.TasksReturned, now: Now) -> None:
    slot = state.slots[it.slot]
    attempts.returned(state, slot, it.batch, it.first, now)
    if it.fault:
        attempts.runner_faulted(state, slot, it.fault, now)


def _slot_ended(state: Cluster, it: slots.SlotEnded, now: Now) -> None:
    slot = state.slots[it.slot]
    if it.fault:
        attempts.slot_faulted(state, slot, it.fault, now)
    elif it.refused_because:
        attempts.slot_refused(state, slot, it.refused_because, now)
    else:
        attempts.slot_ended(state, slot, it.lost_because, now)


def _journal_read(state: Cluster, it: slots.JournalRead, now: Now) -> None:
    slot = state.slots[it.slot]
    record = slot.record
    state.change_slot(
        slot,
        received=it.offset,
        tasks=record.tasks + it.tasks,
        busy_s=record.busy_s + it.busy_s,
        sent_bytes=record.sent_bytes + slot.sent_bytes,
        returned_bytes=record.returned_bytes + it.returned_bytes,
    )
    slot.sent_bytes = 0


def _bytes_sent(state: Cluster, it: slots.BytesSent, now: Now) -> None:
    state.slots[it.slot].sent_bytes += it.size_bytes


def _output_cut(state: Cluster, it: slots.OutputCut, now: Now) -> None:
    state.slots[it.slot].cut_task = it.task


def _resend_credential(state: Cluster, it: slots.ResendCredential, now: Now) -> None:
    state.update_slots(state.slots[key] for key in it.slots)


def _node_joined(state: Cluster, it: nodes.NodeJoined, now: Now) -> None:
    membership.join(state, it.node, it.info, it.grant, set(it.slots), now, outdated=it.outdated)
    node = state.nodes[it.node]
    node.looking.clear()
    for key in it.outdated_slots:
        if key in node.slots:
            membership.retire_slot(state, node.slots[key])
    is_new = node.record.lease is None
    machines.joined(state, node, now)
    if is_new:
        listings.take_end_from_agent(state, node, now)
    state.set_busy_gpus(node, frozenset(it.busy_gpus))
    unbooked_memory.report(state, node, it.used_bytes)
    scratch_disk.report(state, node, it.info.bookable_disk_bytes)


def _status_reported(state: Cluster, it: nodes.StatusReported, now: Now) -> None:
    node = state.nodes[it.node]
    membership.report(state, node, it.status)
    scratch_disk.report(state, node, it.status.bookable_disk_bytes)
    if it.status.reclaimed_in_s is not None:
        spot_notices.take(state, node, it.status.reclaimed_in_s, now)


def _memory_measured(state: Cluster, it: nodes.MemoryMeasured, now: Now) -> None:
    unbooked_memory.report(state, state.nodes[it.node], it.used_bytes)


def _look_ended(state: Cluster, it: nodes.LookEnded, now: Now) -> None:
    node = state.nodes[it.node]
    node.looking.difference_update(it.keys)
    state.change_node(node, info=replace(node.record.info, site=it.site))
    # Its pool's next machine is expected to be like this one.
    pool = state.pools.get(node.record.grant.pool or "")
    if pool and pool.record.info and not it.failed:
        site = replace(pool.record.info.site, has=it.site.has, lacks=it.site.lacks)
        state.change_pool(pool, info=replace(pool.record.info, site=site))


def _give_back_machines(state: Cluster, it: autoscaler.GiveBackMachines, now: Now) -> None:
    scaling.give_back(state, now, busy_too=it.busy_too)
    for pool in state.pools.values():
        if it.busy_too and not pool.record.spec.is_standing:
            # A fresh listing will show those without a record too.
            pool.strays = None
            pool.trouble = None


def _restore_machines(state: Cluster, it: autoscaler.RestoreMachines, now: Now) -> None:
    state.pools[it.pool].machines.update((machine.id, machine) for machine in it.machines)


def _bar_pool(state: Cluster, it: autoscaler.BarPool, now: Now) -> None:
    state.bar_pool(state.pools[it.pool], it.because)


def _types_described(state: Cluster, it: autoscaler.TypesDescribed, now: Now) -> None:
    pool = state.pools[it.pool]
    state.change_pool(pool, described=pool.record.described | {each.name: each for each in it.types})


def _longest_life_learnt(state: Cluster, it: autoscaler.LongestLifeLearnt, now: Now) -> None:
    state.change_pool(state.pools[it.pool], longest_s=it.longest_s)


def _machines_listed(state: Cluster, it: autoscaler.MachinesListed, now: Now) -> None:
    listings.observe(state, state.pools[it.pool], it.seen, it.last_words, it.listed_at, now)


def _strays_listed(state: Cluster, it: autoscaler.StraysListed, now: Now) -> None:
    state.pools[it.pool].strays = it.names


def _pool_trouble_seen(state: Cluster, it: autoscaler.PoolTroubleSeen, now: Now) -> None:
    state.pools[it.pool].trouble = it.trouble


def _hosts_counted(state: Cluster, it: autoscaler.HostsCounted, now: Now) -> None:
    state.pools[it.pool].hosts = it.hosts


def _start_trial_machine(state: Cluster, it: autoscaler.StartTrialMachine, now: Now) -> Machine:
    pool = state.pools[it.pool]
    supply = Supply(state, pool, Funds(state, now.wall), now)
    started = supply.start_usual(it.user, on_trial=True, key=it.key)
    if isinstance(started, str):
        raise RefusedError(f"pool {it.pool} {pool.trouble or started}")
    return started


def _launch_machine(state: Cluster, it: autoscaler.LaunchMachine, now: Now) -> Machine:
    return machines.ask(state, state.pools[it.pool].machines[it.machine], now)


def _launch_answered(state: Cluster, it: autoscaler.LaunchAnswered, now: Now) -> None:
    machine = state.pools[it.pool].machines[it.machine]
    machines.answered(
        state, machine, it.message, now, refused=it.refused, again=it.again, engine_id=it.engine_id
    )


def _launch_found_full(state: Cluster, it: autoscaler.LaunchFoundFull, now: Now) -> None:
    machines.found_full(state, state.pools[it.pool].machines[it.machine], it.message, now, again=it.again)


def _stop_machine(state: Cluster, it: autoscaler.StopMachine, now: Now) -> None:
    machine = state.pools[it.pool].machines[it.machine]
    machines.stop(state, machine, now, it.failure, blameless=it.blameless)


def _termination_answered(state: Cluster, it: autoscaler.TerminationAnswered, now: Now) -> None:
    pool = state.pools[it.pool]
    for machine in pool.together_with(pool.machines[it.machine]):
        machines.change(state, machine, cannot_stop=it.refusal)
    pool.watches[it.machine].is_cancelled = pool.record.spec.is_batch and not it.refusal


def _expire_machine(state: Cluster, it: autoscaler.ExpireMachine, now: Now) -> None:
    machines.change(state, state.pools[it.pool].machines[it.machine], expires_at=it.at)


def _condor_queue_read(state: Cluster, it: autoscaler.CondorQueueRead, now: Now) -> None:
    condor_demand.observe(state, it.condor, it.needs, it.loads, now)


def _condor_denied(state: Cluster, it: autoscaler.CondorDenied, now: Now) -> None:
    for pool in condor_demand.pools_of(state, it.condor):
        pool.denied = it.message


def _forget_condor(state: Cluster, it: autoscaler.ForgetCondor, now: Now) -> None:
    state.queue_demands.pop(it.condor, None)


_on(cluster.Tick, lambda state, it, now: step(state, now))
_on(cluster.Restore, _restore)
_on(cluster.SetTuning, lambda state, it, now: state.set_tuning(it.tuning))
_on(
    cluster.PutQueue,
    lambda state, it, now: queues_and_users.put_queue(state, it.queue, now, assigns_nodes=it.assigns_nodes),
)
_on(cluster.RemoveQueue, lambda state, it, now: queues_and_users.remove_queue(state, it.name))
_on(cluster.PutUser, lambda state, it, now: queues_and_users.put_user(state, it.user))
_on(cluster.PutProject, lambda state, it, now: state.put_project(it.project, now))
_on(cluster.AddUser, lambda state, it, now: state.user(it.name).record)

_on(jobs.SubmitJob, _submit)
_on(jobs.RowsStored, lambda state, it, now: batching.weigh(state.jobs[it.job], it.stop, it.weight_bytes))
_on(jobs.AddCalls, _add_calls)
_on(jobs.AwaitInputs, _await_inputs)
_on(jobs.TakeLookups, lambda state, it, now: cached_calls.take_lookups(state, it.most))
_on(jobs.CacheAnswered, lambda state, it, now: cached_calls.answered(state, state.jobs[it.job], it.hits))
_on(jobs.AwaitCounterparts, _await_counterparts)
_on(jobs.CloseJob, lambda state, it, now: lifecycle.close(state, state.jobs[it.job]))
_on(jobs.HoldJob, lambda state, it, now: lifecycle.hold(state, state.jobs[it.job], it.because))
_on(jobs.ReleaseJob, _release)
_on(jobs.AlterJob, lambda state, it, now: lifecycle.alter(state, state.jobs[it.job], it.policy, it.name, now))
_on(jobs.CancelJob, lambda state, it, now: cancellation.cancel(state, state.jobs[it.job], it.because))
_on(jobs.CancelTasks, _cancel_tasks)
_on(jobs.RequeueTasks, lambda state, it, now: retries.requeue(state, state.jobs[it.job], it.spans))
_on(jobs.ReviveJob, lambda state, it, now: recovery.revive(state, it.saved, now).record)
_on(jobs.RetryTasks, lambda state, it, now: retries.retry(state, state.jobs[it.job], it.spans, it.finished))
_on(jobs.UseNode, lambda state, it, now: node_uses.change(state, state.jobs[it.job], it.use, stop=it.stop))
_on(jobs.RequestsAnswered, lambda state, it, now: state.change_job(state.jobs[it.job], answered=it.answered))
_on(jobs.UpstreamGrew, lambda state, it, now: state.change_job(state.jobs[it.job], upstream=it.upstream))
_on(jobs.SpecReplaced, _spec_replaced)
_on(jobs.AwaitFiles, _await_files)
_on(jobs.FilesDelayed, _files_delayed)
_on(jobs.FilesArrived, _files_arrived)
_on(jobs.TaskFilesArrived, _task_files_arrived)
_on(jobs.CredentialChanged, _credential_changed)

_on(slots.TaskStarted, _task_started)
_on(slots.TasksEnded, _tasks_ended)
_on(slots.LargeResultsMade, _large_results_made)
_on(slots.TasksReturned, _tasks_returned)
_on(slots.NoteArrived, lambda state, it, now: attempts.noted(state, state.slots[it.slot], it.batch, it.note))
_on(slots.SlotEnded, _slot_ended)
_on(slots.JournalRead, _journal_read)
_on(slots.BytesSent, _bytes_sent)
_on(slots.FilesLost, lambda state, it, now: state.change_slot(state.slots[it.slot], unstored=it.because))
_on(slots.OutputCut, _output_cut)
_on(slots.WaitsChanged, lambda state, it, now: cpu_loans.set_waits(state, state.slots[it.slot], it.jobs))
_on(slots.ResendCredential, _resend_credential)

_on(nodes.NodeJoined, _node_joined)
_on(nodes.NodeFellSilent, lambda state, it, now: membership.fall_silent(state, state.nodes[it.node], now))
_on(nodes.StatusReported, _status_reported)
_on(nodes.MemoryMeasured, _memory_measured)
_on(nodes.LookStarted, lambda state, it, now: state.nodes[it.node].looking.update(it.keys))
_on(nodes.LookEnded, _look_ended)
_on(nodes.DrainNode, lambda state, it, now: membership.drain(state, state.nodes[it.node], it.how, it.reason))
_on(
    nodes.AdjustNode,
    lambda state, it, now: membership.adjust(state, state.nodes[it.node], it.cpus, it.labels),
)
_on(nodes.MoveNode, lambda state, it, now: membership.move(state, state.nodes[it.node], it.queues))
_on(
    nodes.KeepForShells,
    lambda state, it, now: membership.keep_for_shells(state, state.nodes[it.node], it.cpus),
)
_on(
    nodes.SetWindows,
    lambda state, it, now: maintenance.set_windows(state, state.nodes[it.node], it.windows, now),
)
_on(nodes.RewriteNode, lambda state, it, now: state.change_node(state.nodes[it.node]))
_on(nodes.RemoveNode, lambda state, it, now: membership.remove(state, state.nodes[it.node], now))

_on(autoscaler.Scale, lambda state, it, now: scaling.decide(state, now))
_on(autoscaler.GiveBackMachines, _give_back_machines)
_on(autoscaler.PutPool, lambda state, it, now: pools.put(state, it.spec, in_file=it.in_file))
_on(autoscaler.RestoreMachines, _restore_machines)
_on(autoscaler.PausePool, lambda state, it, now: state.change_pool(state.pools[it.pool], paused=True))
_on(autoscaler.ResumePool, lambda state, it, now: pools.resume(state, state.pools[it.pool]))
_on(autoscaler.RemovePool, lambda state, it, now: state.change_pool(state.pools[it.pool], removed=True))
_on(autoscaler.BarPool, _bar_pool)
_on(autoscaler.LiftBans, lambda state, it, now: bans.lift(state, state.pools[it.pool], it.bans))
_on(autoscaler.TypesDescribed, _types_described)
_on(autoscaler.LongestLifeLearnt, _longest_life_learnt)
_on(autoscaler.MachinesListed, _machines_listed)
_on(autoscaler.StraysListed, _strays_listed)
_on(autoscaler.PoolTroubleSeen, _pool_trouble_seen)
_on(autoscaler.HostsCounted, _hosts_counted)
_on(autoscaler.StartTrialMachine, _start_trial_machine)
_on(autoscaler.LaunchMachine, _launch_machine)
_on(autoscaler.LaunchAnswered, _launch_answered)
_on(autoscaler.LaunchFoundFull, _launch_found_full)
_on(autoscaler.StopMachine, _stop_machine)
_on(autoscaler.TerminationAnswered, _termination_answered)
_on(autoscaler.ExpireMachine, _expire_machine)
_on(autoscaler.ExpireNode, lambda state, it, now: pools.lend(state, state.nodes[it.node], ends_at=it.at))
_on(autoscaler.CondorQueueRead, _condor_queue_read)
_on(autoscaler.CondorQueueFailed, lambda state, it, now: condor_demand.fail(state, it.condor, it.because))
_on(autoscaler.CondorDenied, _condor_denied)
_on(autoscaler.TakeCondorHolds, lambda state, it, now: state.to_hold.pop(it.condor, []))
_on(autoscaler.ForgetCondor, _forget_condor)
