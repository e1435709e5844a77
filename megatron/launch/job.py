"""The launcher: it runs a validated command line on the job's hosts, and returns the status."""

import os
import signal
import socket
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from megatron.config import (
    LaunchConfig,
    ParallelConfig,
    ReportingConfig,
    Settings,
    build_section,
)
from megatron.config.launch import RankInfo
from megatron.errors import USER_ERROR_STATUS, UserError
from megatron.launch.cluster import rendezvous
from megatron.launch.cluster.agent_pool import AgentListener, HostsMissing, JobFailed
from megatron.launch.cluster.hosts import Host, available_hosts, chosen, this_host
from megatron.launch.cluster.rendezvous import JobKeys
from megatron.launch.cluster.starters import Route
from megatron.launch.commands import COMMANDS, USERS_SCRIPT, run_command
from megatron.launch.coordinator import Coordinator, RankPlacement, Regroup
from megatron.launch.early_checks import check_early
from megatron.launch.environment import forwarded
from megatron.launch.fault_tolerance.alerts import Alerts
from megatron.launch.fault_tolerance.restarts import Requeuer, Restarts
from megatron.launch.ipc.channel import Channel
from megatron.launch.ipc.messages import Failure, JobRequest, JobResult
from megatron.launch.ipc.signals import forward_signals
from megatron.launch.node.agent import Agent
from megatron.launch.rank import as_rank
from megatron.runtime import network, slurm
from megatron.runtime.launch_arguments import LaunchArguments

_FILES_PER_HOST = 3  # a connection, and its starter's input and output


def launch(
    command: str, arguments: list[str], settings: Settings, options: Mapping[str, Any]
) -> int:
    """Run a built-in command, or the script at an absolute path, on every rank."""
    return run_job(command, arguments, settings, options).status


def run_job(
    command: str, arguments: list[str], settings: Settings, options: Mapping[str, Any]
) -> JobResult:
    given = LaunchArguments(arguments, settings.values, settings.origins)
    launcher = Launcher(command, given, options)
    if RankInfo.from_environment().world_size > 1 and launcher.keys.launcher != "rendezvous":
        with as_rank():  # `srun deepy.py`: this is a rank already
            run_command(command, given, options)
        return JobResult()
    try:
        result = launcher.run()
    except KeyboardInterrupt:  # while no agent is at work
        result = JobResult(128 + signal.SIGINT, "stopped by SIGINT")
    except UserError as error:
        result = JobResult(USER_ERROR_STATUS, str(error))
    except JobFailed as failed:
        result = failed.failure.result()
    launcher.finish(result)
    return result


class Launcher:
    def __init__(self, command: str, given: LaunchArguments, options: Mapping[str, Any]) -> None:
        self._command = COMMANDS.get(command, USERS_SCRIPT)
        self._settings = settings = Settings(given.values, given.origins)
        self._parallel = build_section(ParallelConfig, settings)
        self._reporting = build_section(ReportingConfig, settings)
        self.keys = rendezvous.with_schedulers_hosts(build_section(LaunchConfig, settings))
        self.job = JobRequest(
            command=command,
            options=dict(options),
            launch_arguments=asdict(given),
            folder=str(Path.cwd()),
            environment={},
            device=self._parallel.device,
            log_dir=self._reporting.log_dir if self._command.trains else None,
            terminal=list(os.get_terminal_size()) if sys.stdout.isatty() else None,
            modules=self._command.modules,
        )
        self._alerts = Alerts(self.keys, self._command.trains, self.job.log_dir)
        saves = bool(settings.values.get("save")) if command == "train" else None
        self._restarts = Restarts(self.keys.max_restarts, saves)
        self._requeuer: Requeuer | None = None
        self._leads = True
        self._job_keys: JobKeys | None = None
        self._stray_signals: list[Failure] = []

    def run(self) -> JobResult:
        hosts = None if self.keys.launcher == "rendezvous" else available_hosts(self.keys)
        if hosts is None and self.keys.num_nodes > 1:
            return self._rendezvous()
        hosts = hosts or chosen([this_host()], self.keys)
        used = hosts[: self.keys.num_nodes] if self.keys.num_nodes > 0 else hosts
        check_early(self._command, self._settings, self.keys, used)
        return self._lead_hosts(hosts)

    def finish(self, result: JobResult) -> None:
        def interrupt(failure: Failure) -> None:
            """Stop waiting on Ctrl-C only, so that Slurm's SIGTERM does not cancel an alert."""
            if failure.signal in (signal.SIGINT, signal.SIGQUIT) or not self._command.trains:
                raise KeyboardInterrupt

        with suppress(KeyboardInterrupt), forward_signals(interrupt):
            self._alerts.ended(result, self._leads)
            if self._requeuer:
                self._requeuer.finish(result)
                self._alerts.flush()

    def _lead_hosts(self, hosts: list[Host]) -> JobResult:
        """Run on listed hosts. A lost one is retried, then replaced by a spare or dropped."""
        coordinator, first = self._new_coordinator(), hosts[0]
        wanted = self.keys.num_nodes if self.keys.num_nodes > 0 else None
        suspects: list[Host] | None = None
        while True:
            route = Route.to(hosts[:wanted], self.keys)
            if route.remote:
                self._add_environment()
            address = route.own_address()
            try:
                listener = network.listen_or_explain(address, 0)
                spares, own = len(hosts) - len(route.hosts), address or this_host().name
                return self._lead(coordinator, route, listener, own, spares=spares)
            except Regroup as regroup:
                suspects = regroup.lost[:1]
                hosts = [host for host in hosts if host != regroup.bad]
            except HostsMissing as missing:
                if suspects is None:
                    raise
                # srun and mpirun fail for all hosts at once.
                gone = missing.hosts if len(missing.hosts) < len(route.hosts) else suspects
                hosts, suspects = self._without(gone, hosts, missing), []
            if first not in hosts:
                coordinator.forget_master_addr()

    def _without(self, gone: Sequence[Host], hosts: list[Host], why: HostsMissing) -> list[Host]:
        left = [host for host in hosts if host not in gone]
        if not (gone and left):
            raise JobFailed(Failure(str(why), 1))
        names = ", ".join(host.name for host in gone)
        self._alerts.log(f"warning: continuing without {names}: {why}")
        return left

    def _new_coordinator(self) -> Coordinator:
        if self._command.trains and self.keys.requeue and (job := slurm.job_id()):
            self._requeuer = Requeuer(job, self._restarts, self._alerts.log)
        placement = RankPlacement(self.keys, self._parallel, self._command.cpu_ranks)
        return Coordinator(self.keys, placement, self._restarts, self._alerts)

    def _add_environment(self) -> None:
        trackers = {"WANDB_*": self._reporting.use_wandb, "COMET_*": self._reporting.use_comet}
        patterns = [*self.keys.forward_env, *filter(trackers.get, trackers)]
        self.job = replace(self.job, environment=forwarded(patterns))

    def _rendezvous(self) -> JobResult:
        if self.keys.include or self.keys.exclude:
            raise UserError(
                "include and exclude need a hostfile or a Slurm allocation. In a rendezvous, "
                "choose a host's GPUs with CUDA_VISIBLE_DEVICES."
            )
        self._add_environment()
        self._job_keys = JobKeys(self.job.command, self._settings, self._command.trains)
        met = rendezvous.meet(self.keys, self._job_keys)
        while isinstance(met, Channel):
            self._leads = False
            lost = "lost the first host: it is down or cut off, or its launcher was killed"
            result = Agent(met, self.job).serve() or JobResult(1, lost)
            if not result.is_regrouping:
                return result
            met = rendezvous.meet(self.keys, self._job_keys, may_lead=False)
        return self._lead_peers(met)

    def _lead_peers(self, listener: socket.socket) -> JobResult:
        """Run as a rendezvous's first host. A lost host has `launch_timeout` to reconnect."""
        bound, port = network.local_address(listener), listener.getsockname()[1]
        own = bound if network.is_loopback(bound) else None
        # The address may be a service's, which leads to this one port. The store takes another.
        self.keys = self.keys.model_copy(update={"master_addr": None, "master_port": None})
        coordinator, route = self._new_coordinator(), Route([this_host()])
        peers = self.keys.num_nodes - 1
        while True:
            try:
                return self._lead(coordinator, route, listener, own or network.LOOPBACK, peers)
            except Regroup:
                listener = network.listen_or_explain(own, port)

    def _lead(
        self,
        coordinator: Coordinator,
        route: Route,
        listener: socket.socket,
        address: str,
        peers: int = 0,
        spares: int = 0,
    ) -> JobResult:
        """Start one set of agents, and run the job on them."""
        hosts = len(route.hosts) + peers
        network.allow_open_files(_FILES_PER_HOST * hosts, f"a job on {hosts} hosts")
        is_interactive = str(self._settings.values.get("text_gen_type")).lower() == "interactive"
        admitting = ExitStack()
        keys = admitting.enter_context(self._job_keys.offered()) if self._job_keys else []
        agent_listener = AgentListener(listener, address, self.job, keys)
        result = JobResult(1, "the launcher failed")
        try:
            with forward_signals(agent_listener.events.put), admitting:
                if self._stray_signals:
                    raise JobFailed(self._stray_signals[0])
                for starter in route.starters(self.keys):
                    has_rank_0 = route.hosts[0] in starter.hosts
                    agent_listener.start(starter, is_interactive and has_rank_0)
                seconds, is_first = self.keys.launch_timeout, not coordinator.active_hosts
                links = agent_listener.gather(route.hosts, peers, seconds, needs_all_peers=is_first)
            result = coordinator.run(links, self.keys.hang_timeout * self._command.trains, spares)
        except Regroup:
            result = JobResult(is_regrouping=True)
            raise
        except UserError as error:
            result = JobResult(USER_ERROR_STATUS, str(error))
            raise
        except JobFailed as failed:
            result = failed.failure.result()
        finally:
            with forward_signals(self._stray_signals.append):
                agent_listener.close(result)
        return result
