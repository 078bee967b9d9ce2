"""Sending several statements to PostgreSQL in one socket write, and so in one round trip.

psycopg's pipeline mode writes each statement separately. The server's idle-in-transaction timeout does not apply in
the middle of a pipeline, so a process that was suspended or disconnected there would keep its locks indefinitely.
"""

from collections.abc import Sequence

import psycopg
from psycopg import abc, generators
from psycopg.adapt import PyFormat, Transformer
from psycopg.pq import ExecStatus, Format
from psycopg.pq.abc import PGconn, PGresult

from hookctl.store.db.connection import Row


def run_pipeline(
    connection: psycopg.Connection[Row], statements: Sequence[tuple[bytes, Sequence[object]]]
) -> list[list[Row]]:
    """Return each statement's rows, or raise the first error. An interrupt leaves `connection` unusable."""
    transformer = Transformer(connection)
    libpq = connection.pgconn
    # Encode all statements first, so that an unencodable value leaves the connection unchanged.
    encoded_statements = [
        (
            text,
            transformer.dump_sequence(
                parameters, [PyFormat.BINARY if _is_text_list(value) else PyFormat.AUTO for value in parameters]
            ),
            transformer.types,
            transformer.formats,
        )
        for text, parameters in statements
    ]
    libpq.enter_pipeline_mode()
    for statement in encoded_statements:
        libpq.send_query_params(*statement, result_format=Format.BINARY)
    libpq.pipeline_sync()
    results: list[PGresult] = []
    try:
        connection.wait(_exchange_messages(libpq, len(statements), results))
    except psycopg.OperationalError:
        _raise_first_error(results, connection)  # The server may have sent the reason for the disconnect.
        raise
    _raise_first_error(results, connection)
    return [_load_rows(result, transformer) for result in results]


def _is_text_list(value: object) -> bool:
    """Return whether to send `value` as a binary array. In the text format, psycopg runs a regex on each item."""
    return type(value) is list and bool(value) and type(value[0]) is str


def _exchange_messages(libpq: PGconn, statement_count: int, results: list[PGresult]) -> abc.PQGen[None]:
    yield from generators.send(libpq)
    for _ in range(statement_count):
        results += yield from generators.fetch_many(libpq)
    yield from generators.fetch_many(libpq)  # The response to the sync message.
    libpq.exit_pipeline_mode()


def _raise_first_error(results: list[PGresult], connection: psycopg.Connection[Row]) -> None:
    for result in results:
        if result.status == ExecStatus.FATAL_ERROR:
            raise psycopg.errors.error_from_result(result, connection.info.encoding)


def _load_rows(result: PGresult, transformer: abc.Transformer) -> list[Row]:
    if not result.ntuples:
        return []
    transformer.set_pgresult(result)
    return transformer.load_rows(0, result.ntuples, tuple)
