"""Writing several items in one transaction, with a separate result for each."""

from collections.abc import Callable, Sequence

from hookctl.core.errors import CommitInDoubt, HookctlError, InvalidInput, KeyConflict, StoreUnavailable


def write_each[T, R](items: Sequence[T], write: Callable[[Sequence[T]], Sequence[R]]) -> list[R | HookctlError]:
    """Return each item's result or error, in order. `write` must be atomic, and return one result for each item.

    A rejected batch is bisected to find the rejected item. Any other error stops the loop; earlier commits remain.
    """
    results: list[R | HookctlError] = []
    batches = [items] if items else []
    while batches:
        batch = batches.pop()
        try:
            results += write(batch)
        except (KeyConflict, InvalidInput) as rejection:
            if len(batch) == 1:
                results.append(rejection)
            else:
                batches += batch[len(batch) // 2 :], batch[: len(batch) // 2]
        except HookctlError as error:
            results += [error] * len(batch)
            remaining_error = StoreUnavailable(error.cause, "try again") if isinstance(error, CommitInDoubt) else error
            return results + [remaining_error] * (len(items) - len(results))
    return results
