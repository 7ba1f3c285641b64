"""The flags that make this process one of several, which train on one mesh."""

import argparse

import jax


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(add_help=False)
    group = parser.add_argument_group("several processes", "start each with the same other flags")
    group.add_argument("--coordinator", metavar="HOST:PORT", help="where process 0 listens")
    group.add_argument("--processes", type=int, metavar="N", help="how many there are")
    group.add_argument("--process", type=int, metavar="I", help="which this is, from 0")
    return parser


def join() -> None:
    """Waits for the other processes, if the command line names any. Call it before using JAX."""
    parser = make_parser()
    args, _ = parser.parse_known_args()
    missing = [f"--{name}" for name, value in vars(args).items() if value is None]
    if len(missing) == len(vars(args)):
        return
    if missing:
        parser.error(f"several processes need {' and '.join(missing)} too")
    if not 0 <= args.process < args.processes:
        parser.error(f"--process is {args.process}; count from 0 to below {args.processes}")
    host, _, port = args.coordinator.rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 2**16:
        parser.error(f"--coordinator is {args.coordinator!r}; give a host and a port, as HOST:PORT")
    jax.distributed.initialize(
        args.coordinator, args.processes, args.process, cluster_detection_method="deactivate"
    )


def is_first() -> bool:
    """Whether this is the process that prints and writes."""
    return jax.process_index() == 0
