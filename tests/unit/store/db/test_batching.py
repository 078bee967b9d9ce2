"""Error isolation in batched writes."""

from hookctl.core.errors import CommitInDoubt, KeyConflict, StoreUnavailable
from hookctl.store.db.batching import write_each


def test_commit_in_doubt_affects_only_its_batch_and_stops_further_writes():
    attempted_batches = []

    def write_batch(batch):
        attempted_batches.append(batch)
        if "b" in batch:
            raise KeyConflict("rejected")
        if "c" in batch:
            raise CommitInDoubt("lost")
        return batch.upper()

    results = write_each("abcdefgh", write_batch)

    assert [type(result) for result in results] == [str, KeyConflict] + [CommitInDoubt] * 2 + [StoreUnavailable] * 4
    assert attempted_batches[-1] == "cd"
