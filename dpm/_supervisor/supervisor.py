"""The supervisor: a job's name, its status, and the requests of those outside it.

It is `dpm run`, the process that holds a cluster, or under plain mpiexec a thread of the owner. The
first two give it ``handovers``, and so launches.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import queue
import socket
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from multiprocessing.connection import Connection, Pipe
from typing import Any, NamedTuple

from dpm import _core
from dpm._base import connections, host_lists, networks, request_forms, usage
from dpm._base.connections import Request, send_json
from dpm._base.errors import Error, UsageError, to_code
from dpm._base.host_lists import Hosts
from dpm._link import messages
from dpm._link.link import Link
from dpm._link.messages import Answer, Begin, Brief, Claim, Claimed, Done, Frame, ResizeRequest
from dpm._supervisor import routing
from dpm._supervisor.events import Events
from dpm._supervisor.handovers import Handovers, Reply, Waiting
from dpm._supervisor.link_end import ConnectedEnd, LinkEnd
from dpm._supervisor.registry import Registration
from dpm._supervisor.status import JobStatus, Outcome

Hear = Callable[[Waiting | Answer | BaseException], object]  # until it gets other than Waiting

_USAGE_SECONDS = 2.0  # for the owner to measure its host's processes
_PARTING_SECONDS = 1.0  # for the last answers to leave this process


class Resize(NamedTuple):
    """From outside the job."""

    size: int
    refit: int
    hosts: Hosts
    hear: Hear
    events: Any = None  # as a PendingRequest's

    def conclude(self, outcome: Outcome) -> None:
        self.hear(outcome if isinstance(outcome, BaseException) else Answer(None, outcome))


class Supervisor:
    """One thread makes the calls, but for ``serve`` and ``attend``. Others post to ``events``."""

    def __init__(self, listen: str | None) -> None:
        self.status = JobStatus()
        self.handovers: Handovers[Any] | None = None
        self._claim: Claim | None = None
        self._name: Registration | None = None
        self._is_replay = False  # whether a relaunch is on its way back to the run of that claim
        self._stop_obstacle: str | None = None
        self._asker: LinkEnd | None = None  # by which the last report came
        self._unrouted: list[Resize] = []  # until the run that they are for has reported
        self._questions: dict[int, Callable[[Frame], object]] = {}
        self._question_ids = itertools.count(1)
        self._clients = 0  # in the middle of a request
        self._answering = threading.Condition()
        self.events = Events()
        try:
            self.server = connections.Server(self.serve, listen)
        except BaseException:
            self.events.close()
            raise

    def turn(self, seconds: float | None) -> None:
        """Wait that long for news, and do what has become due."""
        self.events.listen(seconds)
        self.events.run_posted()
        self.tend()
        if self._asker and (request := self.status.take_request()):
            self._asker.send(_core.REQUESTS, request)

    def tend(self) -> None:
        if self.handovers:
            self.handovers.turn()
        unrouted, self._unrouted = self._unrouted, []
        for resize in unrouted:
            self.resize(resize)

    def close(self, reason: str = "the job has ended") -> None:
        """A run that has not said how it ended was killed, and leaves no status."""
        self.end_run(None, reason)
        self.server.close()
        self.events.close()
        with self._answering:
            self._answering.wait_for(lambda: self._clients == 0, _PARTING_SECONDS)

    # ---- The name ----

    def claim(self, claim: Claim) -> None:
        """A relaunch keeps the name, with the status and the requests."""
        held = self._claim
        if self._name and held and claim[:2] == held[:2] and claim.run <= held.run:
            self._is_replay = claim.run < held.run
            return
        self.end_run(None)
        self._name = Registration(claim.name, self.server.address, claim.must_match)
        self._claim, self.status = claim, JobStatus(self._name.name)
        if self.handovers:
            self.status.may_queue = self.handovers.current.terms.may_queue

    def end_run(self, state: str | None, reason: str = "the job has ended") -> None:
        if self._name and state:
            self._name.leave_status(self.status.describe(), state)
        if self._name:
            self._name.close()
        self._name = self._asker = self._stop_obstacle = None
        self._is_replay = False
        self.status.end(reason)
        while self._unrouted:
            self.resize(self._unrouted.pop(0))

    def listen_for_other_hosts(self, where: str) -> None:
        self.server.listen(where)
        if self._name:
            self._name.move(self.server.address)

    def follow_new_launch(self) -> None:
        """What was to be made in place in the old one may take a handover now."""
        self._asker = None
        for pending in self.status.follow_new_launch():
            if pending.origin:
                self.status.withdraw(pending)
                self._unrouted.append(pending.origin)

    # ---- Links ----

    def attend(self, end: ConnectedEnd) -> None:
        """Return once the link has ended."""
        for frame in end.read():
            self.events.post(self.hear, end, frame)

    def hear(self, end: LinkEnd, frame: Frame) -> None:
        message, reply, handovers = (
            frame.message,
            functools.partial(end.send, frame.id),
            self.handovers,
        )
        launch = handovers.find(end.launch) if handovers else None
        has_the_job = not handovers or launch is handovers.current
        if isinstance(message, messages.Report):
            if has_the_job:
                self._asker = end
                self.status.hear(message)
        elif isinstance(message, Claim):
            reply(self._grant(message))
        elif isinstance(message, Begin):
            self._stop_obstacle, self.status.cores = message.stop_obstacle, message.cores
            if launch:
                launch.run = message
            if has_the_job:
                self.status.waiting = None
        elif isinstance(message, messages.End):
            if handovers and has_the_job:
                handovers.end_run()
            if has_the_job and self._is_replay and message.state == "finished":
                self.follow_new_launch()
            elif has_the_job:
                self.end_run(message.state)
            reply(Done())
        elif isinstance(message, (Brief, messages.Usage)):
            self._questions.pop(frame.id)(frame)
        elif isinstance(message, messages.Stopping):
            reply(*self.find_way())
        elif handovers and isinstance(message, messages.Started):
            if handovers.admit_successor(end.launch):
                self._brief(reply)
        elif handovers:
            handovers.hear(end.launch, frame, reply)

    def _grant(self, claim: Claim) -> Claimed:
        try:
            self.claim(claim)
        except (ValueError, UsageError, OSError) as error:
            return Claimed("", to_code(error))
        return Claimed(self.status.name)

    def find_way(self) -> tuple[messages.Way, bytes]:
        if not (tcp := self.server.address.tcp):
            return messages.Way(None), b""
        endpoint = networks.Endpoint(*tcp)
        return messages.Way(networks.EVERYWHERE if endpoint.others else endpoint.host), b""

    def _ask_owner(self, members: Any, hear: Callable[[Frame], object]) -> bool:
        """Return whether there will be an answer."""
        run = self.handovers.current.run if self.handovers else None
        if not (run and run.takes_questions and self._asker):
            return False
        self._questions[id_ := next(self._question_ids)] = hear
        self._asker.send(_core.QUESTIONS, messages.Question(id_, members))
        return True

    def _brief(self, reply: Reply) -> None:
        def pass_on(frame: Frame) -> None:
            reply(frame.message._replace(outline=self.status.position.outline), frame.data)

        if not self._ask_owner(None, pass_on):
            pass_on(Frame(0, Brief(time.monotonic() + self.status.clock_ahead, time.time())))

    # ---- Requests from outside ----

    def resize(self, resize: Resize) -> None:
        status, (size, refit, hosts) = self.status, resize[:3]
        run = self.handovers.current.run if self.handovers else None
        is_soon_over = self._is_replay and run and run.saves  # it resumes near its end
        if (status.view.generation < 0 or is_soon_over) and not status.ended:
            self._unrouted.append(resize)
            return
        try:
            is_diverted = not status.ended and self._divert(resize)
        except (Error, ValueError) as error:
            resize.hear(error)
            return
        if not is_diverted:
            request = ResizeRequest(size, refit, hosts=host_lists.spell(hosts))
            pending = status.ask(request, resize.conclude)
            pending.events, pending.origin = resize.events, resize

    def _divert(self, resize: Resize) -> bool:
        """Return whether it takes a handover."""
        view, handovers = self.status.view, self.handovers
        if not (handovers and (run := handovers.current.run) and run.may_hand_over):
            routing.require_in_place(view, resize.refit, resize.hosts)
            return False
        if not routing.needs_a_launch(view, handovers.current.terms, *resize[:3]):
            handovers.withdraw(is_from_outside=True)
            return False
        if run.obstacle:
            raise Error(f"the job goes on as it is, because {run.obstacle}")
        wish = routing.make_wish(view, self.status.cores, *resize[:3])
        resize.hear(Waiting(None))
        handovers.ask(wish, resize.hear)
        return True

    def stop(self, hear: Hear) -> None:
        if self._stop_obstacle:
            hear(Error(f"the job goes on as it is, because {self._stop_obstacle}"))
            return
        self.status.ask(
            ResizeRequest(0, messages.STOP),
            lambda outcome: hear(outcome if isinstance(outcome, Exception) else Answer(None)),
        )

    def serve(self, connection: Connection[Any, Any], request: Request) -> None:
        """Attend to a connection, in a thread of its own."""
        if request["ask"] == "link":
            self.attend(ConnectedEnd(request["launch"], connection))
            return
        with connection, self._counting_client():
            try:
                is_status = request["ask"] == "status"
                answer = self._describe(request) if is_status else self._change(connection, request)
            except (Error, ValueError, TypeError, CancelledError) as error:
                send_json(connection, {"error": str(error)})
            else:
                send_json(connection, {"answer": answer})

    @contextlib.contextmanager
    def _counting_client(self) -> Iterator[None]:
        with self._answering:
            self._clients += 1
        try:
            yield
        finally:
            with self._answering:
                self._clients -= 1
                self._answering.notify_all()

    def _describe(self, request: Request) -> dict[str, Any]:
        facts, answers = self.status.describe(), queue.SimpleQueue[Frame | None]()
        if not request.get("with_usage"):
            return facts
        members = facts["members"]
        host = next((it["host"] for it in members if it["id"] == 0), facts["host"])
        far = [it for it in members if it["host"] == host != facts["host"]]

        def ask() -> None:
            if not self._ask_owner(far, answers.put):
                answers.put(None)

        is_asked = far and self.events.post(ask)
        usage.add_usage(members)
        with contextlib.suppress(queue.Empty):
            if is_asked and (frame := answers.get(timeout=_USAGE_SECONDS)):
                for member, measured in zip(far, frame.message.members, strict=True):
                    member.update(measured)
        return facts

    def _change(self, connection: Connection[Any, Any], request: Request) -> dict[str, Any]:
        news = queue.SimpleQueue[Waiting | Answer | BaseException]()
        if request["ask"] == "stop":
            is_posted = self.events.post(self.stop, news.put)
        else:
            resize = Resize(*request_forms.read_resize(request), news.put)
            is_posted = self.events.post(self.resize, resize)
        if not is_posted:
            raise Error(f"the request came too late: {self.status.ended}")
        while isinstance(outcome := news.get(), Waiting):
            send_json(connection, {"waiting": outcome.text})
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome._asdict() | {"supervisor": socket.gethostname()}


@contextlib.contextmanager
def in_this_process() -> Iterator[Link]:
    """Supervise one run from a thread of its owner."""
    supervisor, is_over = Supervisor(networks.chosen()), threading.Event()

    def loop() -> None:
        with contextlib.closing(supervisor):
            while not is_over.is_set():
                supervisor.turn(None)

    with contextlib.ExitStack() as undo:
        (thread := threading.Thread(target=loop, name="dpm supervisor", daemon=True)).start()
        undo.callback(thread.join)
        undo.callback(supervisor.events.post, is_over.set)
        own, its = Pipe()
        arguments = [ConnectedEnd(0, its)]
        threading.Thread(target=supervisor.attend, args=arguments, daemon=True).start()
        with own:
            link = Link(own.fileno(), own.fileno())
        undo.callback(link.core.hang_up)
        yield link
