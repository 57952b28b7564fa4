"""A broker as a process: its listeners, signals and log, and a short message for each failure."""

import asyncio
import contextlib
import errno
import gc
import importlib
import logging
import os
import signal

import click

from floodmark.controller.membership import MembershipError
from floodmark.metadata.settings import Endpoint, StaticSettings
from floodmark.metadata.stores.interface import StoreUnavailable
from floodmark.metadata.view import ForeignStore
from floodmark.runtime import system
from floodmark.runtime.disk import SyncError, is_out_of_space
from floodmark.runtime.environment import Environment
from floodmark.runtime.network import Listener
from floodmark.server.broker import Broker, BrokerOptions
from floodmark.storage.errors import DirectoryError

logger = logging.getLogger("floodmark")

#: Above what the requests in flight hold, so that they are freed before a collection sees them.
_YOUNG_OBJECTS_MAX = 20_000
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_STOP_TIMEOUT_S = 60


def run_broker(static: StaticSettings) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.WARNING)
    logger.setLevel(logging.INFO)
    for notice in static.notices:
        logger.warning("%s", notice)
    system.raise_file_limit()
    try:
        system.run(_serve(static))
    except (DirectoryError, MembershipError) as error:
        raise click.ClickException(str(error)) from None
    except StoreUnavailable as error:
        raise click.ClickException(
            f"Cannot use the metadata store: {error}. Check --metadata, or restore the store from"
            " a backup. No data was removed."
        ) from None
    except ForeignStore as error:
        raise click.ClickException(f"Stopped, because {error}. No data was removed.") from None
    except OSError as error:
        raise click.ClickException(_describe(error)) from None
    finally:
        # The loop has given the signals back, and a repeated one must not change the exit code.
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)


async def _serve(static: StaticSettings) -> None:
    settings = static.broker()
    environment = system.system_environment()
    data_dir = os.path.abspath(os.path.expanduser(settings.log_dirs))
    if os.path.lexists(data_dir) and not os.path.isdir(data_dir):
        raise DirectoryError(f"{data_dir} is not a directory. Choose another with --data-dir.")
    options = BrokerOptions.of(environment, static, data_dir)
    # Bind first, so that a port in use is reported before any data is touched.
    listener = _listen(environment, settings.listener, "--listen")
    http = settings.http_endpoint
    http_listener = _listen(environment, http, "--http") if http else None
    broker = Broker(environment, options, listener)
    places = f"Kafka on {settings.listener._replace(port=listener.port)}"
    if http and http_listener:
        places += f", HTTP on {http._replace(port=http_listener.port)}"
    _stop_on_signals(broker)

    async def announce() -> None:
        await broker.ready.wait()
        gc.freeze()  # What start-up made lives on, and need not be looked at by every collection.
        gc.set_threshold(_YOUNG_OBJECTS_MAX)
        click.echo(f"Floodmark node {broker.node_id} is ready: {places}, data in {data_dir}")

    announcing = asyncio.create_task(announce())
    running = asyncio.create_task(broker.run())
    async with contextlib.AsyncExitStack() as stack:
        stack.callback(announcing.cancel)
        if http_listener:
            # aiohttp is slow to import, so let the broker get going first.
            await asyncio.wait([announcing, running], timeout=1, return_when="FIRST_COMPLETED")
            if not running.done():
                await asyncio.to_thread(importlib.import_module, "floodmark.console.http")
                from floodmark.console.http import serving_http

                await stack.enter_async_context(serving_http(broker, http_listener))
        await running
    logger.info("Stopped")


def _listen(environment: Environment, address: Endpoint, flag: str) -> Listener:
    try:
        return environment.network.listen(*address)
    except OSError as error:
        cause = "the port is in use" if error.errno == errno.EADDRINUSE else error.strerror
        raise click.ClickException(
            f"Cannot listen on {address}: {cause}. Choose another address with {flag}."
        ) from None


def _stop_on_signals(broker: Broker) -> None:
    loop = asyncio.get_running_loop()

    def stop() -> None:
        logger.info("Stopping")
        broker.stop()
        loop.call_later(_STOP_TIMEOUT_S, give_up)

    def give_up() -> None:
        logger.error("The disk did not finish in time. The next start will recover the data")
        os._exit(1)

    for number in _STOP_SIGNALS:
        loop.add_signal_handler(number, stop)


def _describe(error: OSError) -> str:
    cause = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    if isinstance(error, SyncError):
        return f"Stopped, because a sync failed ({cause}). Check the disk before starting again."
    if is_out_of_space(error):
        return f"The disk is full ({cause}). Make room, or lower journal.bytes."
    return f"Cannot use the data directory ({cause}). Check its path, permissions and disk."
