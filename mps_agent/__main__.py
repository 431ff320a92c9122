"""The program starts here, and blocks signals before any slow import so that none is lost."""

import signal
import sys

SERVICES = ("run", "reserve", "webhook", "node", "device-plugin")


def main() -> None:
    if sys.argv[1:2] and sys.argv[1] in SERVICES:
        # PID 1 drops signals that have no handler yet, but blocked ones wait for the loop.
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGINT, signal.SIGHUP})

    from mps_agent.cli.app import dispatch

    dispatch(sys.argv[1:])


if __name__ == "__main__":
    main()
