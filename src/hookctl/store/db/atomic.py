"""The context manager that `atomic()` returns."""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, ContextDecorator
from functools import partial
from types import TracebackType
from typing import Any

from hookctl.store.db.sessions import Scope, enclosing_scope, run_api_call


class _ExitDescriptor:
    """Binds `__exit__` so that the block is rolled back if a `with` statement ends without completing it.

    A signal handler can raise at the first instruction of `__exit__`, where no `try` applies. The block would stay
    open, and later calls would join it and never commit. The `with` statement holds the only reference to the bound
    method, so a weak reference detects the statement's end even while a traceback keeps the block alive.
    """

    def __get__(self, block: AtomicBlock | None, block_type: type[AtomicBlock]) -> Callable[..., Any]:
        if block is None:
            return block_type._end_block
        bound_exit = partial(block._end_block)
        if block._scope is None:
            block._exit_reference = weakref.ref(bound_exit, block._abort_block)
        return bound_exit


class AtomicBlock(ContextDecorator):
    _scope: Scope | None = None
    _exit_reference: object = None

    def __init__(self, open_transaction: Callable[[Scope], AbstractContextManager[object]]) -> None:
        self._open_transaction = open_transaction

    def __enter__(self) -> None:
        run_api_call(self._begin_block)

    __exit__ = _ExitDescriptor()

    def _begin_block(self) -> None:
        if self._scope:
            raise RuntimeError("an atomic block cannot be entered twice; call atomic() again")
        self._scope = Scope()
        self._transaction = self._open_transaction(self._scope)
        self._transaction.__enter__()
        self._outer_scope = enclosing_scope.get()
        enclosing_scope.set(self._scope)
        self._scope.is_atomic = True

    def _end_block(
        self, error_type: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        assert self._scope
        self._scope.is_atomic = False
        enclosing_scope.set(self._outer_scope)
        self._transaction.__exit__(error_type, error, traceback)
        self._exit_reference = None

    def _abort_block(self, reference: object) -> None:
        if self._scope:
            self._scope.abort_transaction()

    def _recreate_cm(self) -> AtomicBlock:
        """Return a new block. `ContextDecorator` calls this for each call of the decorated function."""
        return AtomicBlock(self._open_transaction)
