"""`tokenmill serve --headless`: a machine that lends its GPUs to a server on another."""

import signal
import threading

from tokenmill.core.log import configure_logging
from tokenmill.executor.nodes.headless import HeadlessNode
from tokenmill.settings.args import EngineArgs
from tokenmill.settings.server import ServerArgs, check_values
from tokenmill.settings.translate import translate


def serve_headless(engine_args: EngineArgs, args: ServerArgs) -> None:
    """The server's flags are the head's business, so that every node can be given the same ones."""
    configure_logging()
    args = check_values(args)
    node = HeadlessNode(translate(engine_args, is_headless=True).engine)
    if threading.current_thread() is threading.main_thread():  # a trainer calls from another
        signal.signal(signal.SIGTERM, lambda *_: node.drain(args.shutdown_timeout))
    node.serve()
