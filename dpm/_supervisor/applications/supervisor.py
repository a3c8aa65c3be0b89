"""``dpm run`` for an application: it asks for saves, and judges how each launch has ended."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path
from typing import Any, NamedTuple

from dpm._base import host_lists, networks, time_limits, usage
from dpm._base.errors import Error
from dpm._base.stderr import say
from dpm._link.frames import Frame
from dpm._link.messages import Answer, Position, Terms, View, Wish
from dpm._supervisor import formatting, launcher, launching, routing
from dpm._supervisor.applications import state
from dpm._supervisor.applications.application import Application
from dpm._supervisor.applications.launch import ApplicationLaunch
from dpm._supervisor.applications.outputs import Outputs
from dpm._supervisor.applications.progress import Progress
from dpm._supervisor.applications.restarts import Restarts
from dpm._supervisor.applications.saves import Save, Saves, find_time
from dpm._supervisor.host_source import HostSource
from dpm._supervisor.link_end import LinkEnd
from dpm._supervisor.policy import JobPolicy
from dpm._supervisor.reaper_start import wrap_in_reaper
from dpm._supervisor.sizing import Target
from dpm._supervisor.status import JobStatus
from dpm._supervisor.supervisor import Hear, Resize, Supervisor, Waiting

_TURN_SECONDS, _EAGER_SECONDS = 0.1, 0.01
_LOOK_SHARE = 0.05  # of the time, that looking at files may take
_START_SECONDS = 2.0  # that a launch must last, if nothing shows its progress
_SLOW_START_FACTOR = 5
_SCHEDULER_SECONDS = 1.0  # within which a scheduler's SIGTERM has reached every host


class ApplicationPlan(NamedTuple):
    application: Application
    target: Target
    name: str
    must_have_name: bool
    route: launcher.Route
    source: HostSource | None
    relaunches: int | None  # None without --recover
    policy: Any  # as _policies/flags.py gives it


def supervise_application(plan: ApplicationPlan) -> int:
    """Run the program until it has finished, stopped or failed, and return the exit status."""

    def run(site: launching.Site, undo: contextlib.ExitStack) -> int:
        home = undo.enter_context(state.locked_folder(plan.application.restart_files))
        if stop_file := plan.application.stop_file:
            undo.enter_context(state.claimed_stop_file(stop_file))
        return _ApplicationSupervisor(plan, site, home, undo).run()

    try:
        return launching.supervise(plan.route, plan.source, run)
    except OSError as error:
        raise Error(f"cannot keep the program's files safe: {error}") from None


class _ApplicationSupervisor(Supervisor):
    _restarts: Restarts

    def __init__(
        self, plan: ApplicationPlan, site: launching.Site, home: Path, undo: contextlib.ExitStack
    ) -> None:
        self._plan, self._site, self._home, self._undo = plan, site, home, undo
        self._program = program = plan.application
        self.status = JobStatus()
        self.status.may_queue = site.queues
        spans_hosts = plan.source is not None or bool(host_lists.far(plan.target.hosts))
        super().__init__(networks.chosen(spans_hosts))
        undo.callback(self.close)
        self._markers = [it for it in (program.stop_file, program.done_file) if it]
        self._saves = Saves(program.restart_files, self._markers, home)
        self._outputs = Outputs(home, find_time(self._saves.latest))
        self._progress = Progress(program.progress) if program.progress else None
        self._policy = JobPolicy(plan.policy, self, say, 0.0) if plan.policy else None
        self._numbers, self._state = itertools.count(), "stopped"
        self._relaunches = launching.Relaunches(plan.relaunches or 0)
        self._has_saved = False  # since the last relaunch
        self._signal: int | None = None  # the first
        self._stoppers: list[Hear] = []
        self._worked: Target | None = None  # the last launch that did
        self._seconds_to_progress: float | None = None  # that its start took
        self._origin = self._saves.latest  # of the current launch
        self._doubted: Save | None = None  # a save instead of which an older one was tried

    # ---- Requests ----

    def hear(self, end: LinkEnd, frame: Frame) -> None:
        """No process of the program has a link."""

    def describe(self, with_usage: bool) -> dict[str, Any]:
        facts = self.status.describe()
        facts["restart_files"] = self._program.restart_files
        if with_usage:
            usage.add_usage(facts["members"])
        return facts

    def resize(self, resize: Resize) -> None:
        def hear(news: Any) -> None:
            is_refused = isinstance(news, Answer) and news.refusal and resize.is_from_outside
            resize.hear(Error(f"no resize: {news.refusal}") if is_refused else news)

        size, refit, hosts = resize[:3]
        try:
            if self.status.ended or self._signal or self._stoppers:
                raise Error(
                    f"the resize came too late: {self.status.ended or 'the job is stopping'}"
                )
            wish = routing.make_wish(self.status.view, self.status.cores, size, refit, hosts)
        except (Error, ValueError) as error:
            resize.hear(error)
            return
        resize.hear(Waiting(None))
        self._restarts.ask(wish, hear)

    def withdraw(self, resize: Resize) -> None:
        """A wish for another launch stands until the next replaces it."""

    def stop(self, hear: Hear) -> None:
        if self.status.ended:
            hear(Answer(None))
        else:
            self._stoppers.append(hear)

    def _answer_stoppers(self, answer: Answer | Error) -> None:
        while self._stoppers:
            self._stoppers.pop()(answer)

    # ---- Launches ----

    def _start(self, target: Target) -> ApplicationLaunch:
        terms = Terms(self.server.address, next(self._numbers), can_spawn=False)
        return ApplicationLaunch(terms, target, self._site.route(), self._home)

    def follow_new_launch(self) -> None:
        target, view = self._restarts.current.target, self.status.view
        self.status.view = View(
            view.generation + 1, target.size, [], target.hosts, 0, 2**31 - 1, view.history
        )

    def run(self) -> int:
        plan = self._plan
        first = self._start(self._site.await_hosts(plan.target))
        self._restarts = Restarts(self, first, self._start, plan.source, say)
        self._undo.callback(self._end_all)
        self.follow_new_launch()
        self.status.name = self.take_name(plan.name, plan.must_have_name)
        if first.target.size < plan.target.size:
            say(f"starting with {first.target.size} of {plan.target.size}, until the rest come")
            self._restarts.ask(Wish(plan.target.size))
        status = None
        while status is None:
            launch = self._restarts.current
            self._heed_signals()
            self._begin(launch)
            self._follow(launch)
            status = self._conclude(launch)
        return status

    def _heed_signals(self) -> None:
        """End the job if a signal has come between two launches."""
        self._state = "stopped"
        self._site.heed_signals()
        self._state = "failed"  # unless it is found to be otherwise

    def _end_all(self) -> None:
        reason = self.status.ended = f"the job has {self._state}"
        self._restarts.close(reason)
        for launch in (launches := self._restarts.launches()):
            launch.end()
        for launch in launches:
            launch.wait()
        self._remove_stop_file()
        self._outputs.close()
        self._remove_launch_folders([])
        if self._state == "finished":
            self._saves.discard()
        elif self._saves.find() == self._origin != self._saves.latest:  # an older one was no better
            self._saves.restore(self._saves.latest)
        self.give_up_name(self._state, self.status.describe)
        self._answer_stoppers(Error(reason) if self._state == "failed" else Answer(None))

    def _remove_launch_folders(self, kept: list[ApplicationLaunch]) -> None:
        for folder in set(self._home.glob("launch-*")) - {it.folder for it in kept}:
            shutil.rmtree(folder, ignore_errors=True)

    def _remove_stop_file(self) -> bool:
        """Return whether there was one."""
        path = self._program.stop_file
        if path and (existed := os.path.lexists(path)):
            os.unlink(path)
            return existed
        return False

    def _begin(self, launch: ApplicationLaunch) -> None:
        program, saves = self._program, self._saves
        self._remove_stop_file()
        if not program.guards_output:
            origin = state.digest(self._origin) if self._origin else None
            self._outputs.protect(origin, [*self._markers, *saves.find()])
        self._remove_launch_folders(self._restarts.launches())
        self._done_before = state.signature(program.done_file) if program.done_file else None
        self._was_asked = False
        self._asked_at, self._ask_from = math.inf, 0.0
        self._opened: tuple[int, float] | None = None
        is_prepared = not program.before_launch or self._run_before_launch(launch)
        self._files_before = saves.find()  # of the next save
        self._save_at_request = saves.latest
        if self._progress:
            self._progress.follow_new_launch()
        self._began_at = time.monotonic()
        if is_prepared:
            command = [*program.command, *(program.resume_args if self._origin else ())]
            launch.begin(command, program.stop_signal, saves.absolute_patterns())

    def _run_before_launch(self, launch: ApplicationLaunch) -> bool:
        facts = {"DPM_SIZE": launch.target.size, "DPM_LAUNCH": self._restarts.generation}
        environment = os.environ | {name: str(value) for name, value in facts.items()}
        command = wrap_in_reaper(list(self._program.before_launch))
        self.status.waiting = "running the command of --before-launch"
        with subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL) as hook:
            while hook.poll() is None:
                self.turn(_EAGER_SECONDS)
                if self._site.signals:
                    hook.terminate()
        if self._site.signals:
            self._saves.restore(self._origin)
            self._heed_signals()
        if hook.returncode:
            launch.fail(f"did not begin, as --before-launch ended with status {hook.returncode}")
        return not hook.returncode

    def _follow(self, launch: ApplicationLaunch) -> None:
        look_at = 0.0
        while not launch.has_ended():
            is_eager = self._program.saves_on_request and self._asked_at < math.inf
            self.turn(_EAGER_SECONDS if is_eager else _TURN_SECONDS)
            self._hear_signals(launch)
            must_stop = bool(self._signal or self._stoppers or launch.is_warned)
            if self._signal or self._stoppers:
                self._restarts.call_off("the job is stopping")
            if (now := time.monotonic()) >= look_at:
                self._look(launch, must_stop or self._restarts.is_due)
                self._restarts.turn(may_move=launch.is_ready and not must_stop)
                look_at = now + max(_TURN_SECONDS / 2, (time.monotonic() - now) / _LOOK_SHARE)
            self._seek_save(launch, must_stop or self._restarts.is_due)
        self._ended_at, self._restarts.doing = time.monotonic(), None
        launch.read_notes()
        self._hear_signals(launch)
        self._read_progress(launch)

    def _hear_signals(self, launch: ApplicationLaunch) -> None:
        while self._site.signals:
            number = self._site.signals.popleft()
            if number == signal.SIGINT and self._signal:
                launch.fail("was interrupted before it had saved")
            elif number == signal.SIGINT:
                say("waiting for the program to save. Another Ctrl-C ends it at once")
            if number == signal.SIGTERM == self._program.stop_signal:
                self._ask_from = time.monotonic() + _SCHEDULER_SECONDS  # or it could get two
            self._signal = self._signal or number

    # ---- A running program ----

    def _note_work(self, launch: ApplicationLaunch) -> None:
        if not launch.has_worked:
            launch.has_worked, self._worked = True, launch.target
            self._saves.prove(self._origin)

    def _read_progress(self, launch: ApplicationLaunch) -> None:
        progress, now = self._progress, time.monotonic()
        if not (progress and progress.update()) or progress.step is None:
            return
        if progress.step == progress.first:
            self._opened = progress.step, now
        position = Position("step", progress.step, progress.steps, opened=self._opened, clock=now)
        self.status.position = position
        if progress.has_advanced:
            if not launch.is_ready:
                self._seconds_to_progress = now - self._began_at
            self._note_work(launch)
            self._note_ready(launch)
            if self._policy:
                self._policy.hear(position)

    def _note_ready(self, launch: ApplicationLaunch) -> None:
        if launch.is_ready:
            return
        launch.is_ready = True
        step, running_at = self._opened or (formatting.UNKNOWN_STEP, self._began_at)
        saved_bytes = sum(size for size, _ in self._origin.values())
        self._outputs.settle()
        if change := self._restarts.arrive(step, saved_bytes, running_at):
            self.status.view.history.append(change)
            say(f"restarted on {launch.target.where}: {formatting.describe_change(change)}")

    def _judge_start(self, launch: ApplicationLaunch, seconds: float) -> None:
        """No progress means a hang only if the launch before has shown how soon it should come."""
        source, old = self._program.progress, self._restarts.old_target
        patience = time_limits.spawn_seconds() if source else _START_SECONDS
        if old and self._seconds_to_progress:
            expected = self._seconds_to_progress * max(old.size / launch.target.size, 1)
            if seconds > (patience := max(patience, _SLOW_START_FACTOR * expected)):
                launch.fail(f"made no progress within {patience:.0f} s (DPM_SPAWN_TIMEOUT)")
        elif seconds > patience:
            if source:
                say(f"{source.path} shows no progress after {patience:g} s. Is the pattern right?")
            self._seconds_to_progress = None
            self._note_ready(launch)

    def _look(self, launch: ApplicationLaunch, is_save_wanted: bool) -> None:
        launch.read_notes()
        self.status.view = self.status.view._replace(processes=launch.processes())
        self._read_progress(launch)
        if not launch.is_waiting:
            self._began_at = time.monotonic()
        elif not launch.is_ready:
            self._judge_start(launch, time.monotonic() - self._began_at)
        has_saved = launch.is_ready and not launch.is_cut_off and self._keep_periodic_save(launch)
        if has_saved and is_save_wanted and not self._program.saves_on_request:
            launch.cut_off()

    def _keep_periodic_save(self, launch: ApplicationLaunch) -> bool:
        saves, step = self._saves, self.status.position.step
        try:
            if not saves.is_new_and_whole(self._files_before, step, launch.is_writing):
                return False
            if not launch.is_intact():
                return False
            self._note_work(launch)
            if not saves.keep():
                return False
        except OSError as error:
            self._files_before = saves.find()
            say(f"cannot keep a copy of the latest save: {error}")
            return False
        self._files_before, self._has_saved = saves.latest, True
        return True

    def _seek_save(self, launch: ApplicationLaunch, is_wanted: bool) -> None:
        program, now = self._program, time.monotonic()
        can_hear = launch.is_waiting and now >= self._ask_from
        if is_wanted and can_hear and self._asked_at == math.inf:
            self._asked_at, self._save_at_request = now, self._saves.latest
            if program.stop_file:
                Path(program.stop_file).touch()
                self._was_asked = True
            if program.stop_signal:
                launch.send_stop_signal()
        if self._asked_at == math.inf:
            self._restarts.doing = None if launch.is_ready else "waiting for the program to start"
            return
        if program.stop_signal and not launch.is_signalled and now > self._asked_at + 1:
            awaited = f"a handler for {signal.Signals(program.stop_signal).name}"
        else:
            awaited = "a save" if program.saves_on_request else "its next save"
        self._restarts.doing = f"waiting for the program to make {awaited}"
        if now > self._asked_at + program.save_seconds:
            self._give_up_save(launch, awaited)

    def _give_up_save(self, launch: ApplicationLaunch, awaited: str) -> None:
        late = f"did not make {awaited} within {self._program.save_seconds:g} s (--save-limit)"
        self._asked_at = math.inf
        self._remove_stop_file()
        if self._signal or launch.is_warned:
            launch.fail(late)
        self._restarts.refuse(f"the program {late}")
        self._answer_stoppers(Error(f"the job goes on, because the program {late}"))

    # ---- A launch that has ended ----

    def _conclude(self, launch: ApplicationLaunch) -> int | None:
        """Return the job's exit status, or None if it has another launch."""
        program, saves = self._program, self._saves
        is_users_stop = self._remove_stop_file() and not self._was_asked
        was_asked = self._was_asked or is_users_stop or launch.is_signalled
        if launch.is_cut_off:
            saves.restore(saves.latest)
        elif launch.find_status() or self._has_quit_at_start(launch, was_asked):
            saves.restore(saves.latest)
            return self._handle_failure(launch)
        elif self._has_finished(was_asked):
            self._note_ready(launch)
            self._state = "finished"
            return 0
        elif not (was_asked and saves.find()):
            saves.keep()
            if was_asked:
                say(f"the program has ended as asked, but left no {saves.spell()} (--restart-file)")
            else:
                say(f"the program has ended, but left no {program.done_file} (--done-file)")
            return 1
        elif saves.find() == self._save_at_request:
            say("the program has ended without a new save, so the job will go on from the last")
        else:
            self._note_work(launch)
            self._has_saved = True
        saves.keep()
        self._origin = saves.latest
        self._note_ready(launch)
        return self._go_on_after_save(launch, is_users_stop)

    def _has_quit_at_start(self, launch: ApplicationLaunch, was_asked: bool) -> bool:
        """A program may refuse a size with status 0, as Fortran's STOP does."""
        progress = self._progress
        if was_asked or launch.has_worked or not (progress and self._restarts.old_target):
            return False
        return progress.step is not None and (not progress.steps or progress.step < progress.steps)

    def _has_finished(self, was_asked: bool) -> bool:
        if not self._program.done_file:
            return not was_asked
        found = state.signature(self._program.done_file)  # which may be an earlier run's
        return found is not None and (found != self._done_before or not was_asked)

    def _find_lost(self) -> list[str]:
        return self._plan.source.find_lost() if self._plan.source else []

    def _go_on_after_save(self, launch: ApplicationLaunch, is_users_stop: bool) -> int | None:
        is_ordered = self._signal or self._stoppers or is_users_stop
        # Slurm takes a node by SIGTERM.
        lost = self._find_lost() if launch.is_warned and not is_ordered else []
        if is_ordered or (launch.is_warned and not lost):
            self._state = "stopped"
            say(f"stopped. The same command goes on from {self._saves.spell()}")
            return launching.status_after_save(self._signal)
        if lost:
            say(f"Slurm has taken {', '.join(lost)}; launching again")
        if lost or not self._restarts.advance(self._ended_at):
            self._launch_again(launch.target)
        return None

    def _launch_again(self, wanted: Target) -> None:
        self._state = "stopped"  # if a signal comes meanwhile
        target = self._site.await_hosts(wanted)
        self._restarts.launch_again(target)
        if target.size < wanted.size:
            self._restarts.ask(Wish(wanted.size))

    def _handle_failure(self, launch: ApplicationLaunch) -> int | None:
        saves, target, status = self._saves, launch.target, launch.find_status()
        reason = f"the launch of {target.size} {launch.describe_end()}"
        self._origin = saves.latest
        if self._signal or self._stoppers:
            say(reason)
            return 128 + self._signal if self._signal else status
        lost = self._find_lost()
        failed_to_start = not (launch.has_worked or lost)
        back = self._restarts.old_target
        if not back and self._worked and self._worked.size != target.size:
            back = Target(self._worked.size, target.hosts)
        if failed_to_start and back:
            back, self._worked = self._site.await_hosts(back), None
            self._restarts.go_back(back, f"{reason}. It is back on {back.size}")
            return None
        is_programs_own = (
            launch.is_waiting and not launch.verdict and status != 128 + signal.SIGKILL
        )
        has_older = saves.proven and saves.latest not in (saves.proven, self._doubted)
        if failed_to_start and is_programs_own and has_older:
            say(f"{reason} before it made progress; trying the save before the last")
            self._doubted, self._origin = saves.latest, saves.proven
            saves.restore(saves.proven)
            self._launch_again(target)
            return None
        reason = f"Slurm has taken {', '.join(lost)}" if lost else reason
        if self._plan.relaunches is None:
            say(reason)
            return status
        has_saved, self._has_saved = self._has_saved, False
        if not self._relaunches.grant(reason, has_saved):
            return status
        self.status.waiting = f"launching again, because {reason}"
        self._launch_again(self._site.without_silent_hosts(target, target.hosts))
        if self._policy:
            self._policy.note_relaunch()
        return None
