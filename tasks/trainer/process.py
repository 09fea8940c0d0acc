"""The trainer's entry point. It answers requests on the socket that it is given, until that closes."""

import logging
import os
import queue
import sys
import threading
import traceback
from multiprocessing.connection import Connection

from ...core.errors import MilepostError, OutOfMemoryError, TrainerError
from ..control.children import die_with_parent
from .protocol import Halt, Note, Reply, Request


def main() -> None:
    die_with_parent()
    from .worker import Worker  # torch takes seconds to import, and the parent may die meanwhile

    connection, sending = Connection(int(sys.argv[1])), threading.Lock()
    requests: queue.SimpleQueue[Request] = queue.SimpleQueue()

    def send(message: object) -> None:
        with sending:
            connection.send(message)

    def listen() -> None:
        try:
            while True:
                message = connection.recv()
                worker.halted.set() if isinstance(message, Halt) else requests.put(message)
        finally:
            os._exit(0)

    class Forward(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            send(Note(record.levelno, record.getMessage()))

    logging.getLogger("milepost").addHandler(Forward())
    logging.getLogger("milepost").setLevel(logging.INFO)
    worker = Worker(send)
    threading.Thread(target=listen, daemon=True).start()
    while True:
        try:
            result = worker.handle(requests.get())
        except Exception as error:
            result = _expected(error)
        send(Reply(result))


def _expected(error: Exception) -> MilepostError:
    if isinstance(error, MilepostError):
        return error
    if isinstance(error, MemoryError) or any(text in str(error) for text in ("out of memory", "can't allocate memory")):
        return OutOfMemoryError(
            f"The trainer ran out of memory: {str(error).partition('. ')[0]}",
            "Lower hardware.micro_batch_rows or train.seq_len, or use a machine with more memory.",
        )
    return TrainerError(
        f"The trainer failed:\n{''.join(traceback.format_exception(error, limit=-8)).rstrip()}",
        "Run again to continue from the latest commit.",
    )


if __name__ == "__main__":
    main()
