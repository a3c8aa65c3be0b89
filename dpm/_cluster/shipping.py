"""What goes between the caller's ``__main__`` and the members' namespace.

A *parcel* has a value and the script's variables that it uses, and is opened again for each
newcomer. The variables of modules go in an Update instead, of which only the latest counts.
"""

import functools
import pickle
import sys
from collections.abc import Callable
from types import CodeType, ModuleType
from typing import Any

from dpm._base.errors import UsageError, refusal
from dpm._base.warning import warn
from dpm._cluster import wire
from dpm._cluster.messages import Update
from dpm._cluster.wire import Packed
from dpm._fingerprint import sources
from dpm._fingerprint.nodes import ABSENT, ATOMS
from dpm._newcomers.arguments import Arguments
from dpm._shipping import modules, own_changes, results, scopes
from dpm._shipping.definitions import gather
from dpm._shipping.receiver import Receiver
from dpm._shipping.scopes import Need
from dpm._shipping.sender import Sender, State


def _refuse_call(problem: str, /, *args: Any, **kwargs: Any) -> None:
    raise TypeError(problem)


class Shipper:
    def __init__(self, initializer: Callable[[], object] | None) -> None:
        self._sender = Sender(has_initializer=initializer is not None)
        self._needs: dict[Need, None] = {}  # of modules, by any code so far
        self._latest: tuple[State | None, bytes] = None, b""
        self._initializer = b""
        self._initializer = self.pack("the initializer", initializer) if initializer else b""

    def _pack(self, values: dict[str, Any], keywords: Any = None) -> Packed:
        with self._sender.lock:
            try:
                definition, _, state = self._sender.ship(values, is_whole=False)
                for problem in (
                    () if self._initializer else state.reach.list_refusals(is_whole=False)
                ):
                    raise problem
            except (TypeError, pickle.PicklingError) as error:
                what = next(iter(values)) + ", or an argument," * (keywords is not None)
                raise TypeError(f"{what} cannot be pickled for the members: {error}") from error
            self._needs |= dict.fromkeys(state.reach.list_needs_of_modules())
            data = gather([definition, state.definition])
            return wire.dumps((data, state.definition.number, definition.number, keywords))

    def pack(self, what: str, value: Any) -> bytes:
        return bytes(self._pack({what: value}))

    def pack_variable(self, name: str, value: Any) -> Packed:
        return self._pack({f"the value of {name}": value})

    def pack_call(self, fn: Callable[..., Any], arguments: Arguments) -> Packed:
        return self._pack({"the function": fn, **arguments.labelled()}, list(arguments.kwargs))

    def pack_definitions(self, code: CodeType) -> dict[str, bytes]:
        """Pack the functions and classes of the caller's ``__main__`` that a cell names."""
        main, parcels, names = vars(sys.modules["__main__"]), {}, sources.names_in(code)
        late = ((None, (scopes.LATE, it, names)) for it in scopes.list_imports(code, None))
        self._needs |= dict.fromkeys(late)
        for name in {name for name, _ in names.loads}:
            value = main.get(name)
            # An instance has no __qualname__.
            if hasattr(value, "__qualname__") and getattr(value, "__module__", None) == "__main__":
                try:
                    parcels[name] = self.pack(name, value)
                except (TypeError, UsageError) as error:  # the members may have their own
                    parcels[name] = self.pack(name, functools.partial(_refuse_call, str(error)))
        return parcels

    def pack_update(self) -> bytes:
        """Return a pickled Update, which is the same object while nothing has changed."""
        with self._sender.lock:
            sender, needs = self._sender, [(None, (scopes.PERHAPS, it)) for it in self._needs]
            edits = sender.list_edits((state := sender.state_for(needs)).reach)
            for text in edits:  # each time, since the answer is stale
                warn(text)
            if state.reach.modules:  # looking for edits may have found a reload
                state = sender.state_for(needs)
            if state is not self._latest[0]:
                parcel = pickle.dumps((gather([state.definition]), state.definition.number), 5)
                update = Update(parcel, self._initializer, sender.versions)
                self._latest = state, pickle.dumps(update, 5)
            return self._latest[1]


class Unpacker:
    """A member's side: puts the caller's definitions into the namespace."""

    def __init__(self, variables: dict[str, Any]) -> None:
        self._variables = variables
        self._callers: dict[str, Any] = {}
        self._receiver = Receiver(has_own_modules=False)
        self._receiver.own.heeds_cells, modules.signer = True, own_changes.sign

    def update(self, parcel: bytes) -> None:
        receiver, (data, state) = self._receiver, pickle.loads(parcel)
        for number in receiver.data.keys() - data.keys():
            receiver.forget(number)
        receiver.data, receiver.replaced = data | receiver.data, []
        receiver.adopt(state)
        # As after `from module import name` in a cell.
        pairs = (it for it in receiver.replaced if type(it[0]) not in ATOMS and it[1] is not ABSENT)
        successors = {id(old): new for old, new in pairs}
        self._variables |= {
            k: successors[id(v)] for k, v in self._variables.items() if id(v) in successors
        }
        receiver.replaced = None

    def _open(self, parcel: Packed) -> tuple[Receiver, tuple[Any, ...], Any]:
        receiver = Receiver(has_own_modules=False, parent=self._receiver)
        receiver.data, state, number, keywords = wire.loads(parcel, is_kept=True)
        receiver.adopt(state)
        values = receiver.load(number)
        classes = (it for it in receiver.list_holders().values() if isinstance(it, type))
        self.define(
            {
                it.__name__: it
                for it in classes
                if (it.__module__, it.__qualname__) == ("__main__", it.__name__)
            }
        )
        return receiver, values, keywords

    def initialise(self, parcel: bytes) -> None:
        receiver, (initializer,), _ = self._open(parcel)
        receiver.initialise(initializer)
        for number, it in receiver.list_holders().items():
            if isinstance(it, ModuleType) and it.__name__ == "__main__":
                self._variables |= {
                    k: v for k, v in vars(it).items() if receiver.own.covers((number, k))
                }

    def define(self, definitions: dict[str, Any]) -> None:
        """What the members have defined themselves wins."""
        for name, value in definitions.items():
            if name not in self._variables or self._variables[name] is self._callers.get(name):
                self._variables[name] = self._callers[name] = value

    def _take(self, parcel: Packed) -> tuple[tuple[Any, ...], Any]:
        receiver, values, keywords = self._open(parcel)
        receiver.loaded.clear()  # a cycle, which would keep large values until a collection
        return values, keywords

    def unpack(self, parcel: Packed) -> Any:
        return self._take(parcel)[0][0]

    def unpack_call(self, parcel: Packed) -> tuple[Any, Arguments]:
        (fn, *values), keywords = self._take(parcel)
        return fn, Arguments.from_labelled(values, keywords)

    def pack(self, what: str, value: Any) -> Packed:
        """Pickle a value for the caller."""
        try:
            return wire.pack(lambda take: results.Pickler(take).dumps(value))
        except Exception as error:
            raise refusal(TypeError(f"{what} cannot be pickled for the caller: {error}")) from None
