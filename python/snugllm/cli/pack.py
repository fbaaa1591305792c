"""`snugllm pack`: writes a model in the kernels' layout, already quantized or split over ranks."""

import argparse
import signal
import threading

from snugllm.cli.engine_flags import add_engine_flags, engine_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output", required=True, metavar="DIR", help="The folder to create.")
    parser.add_argument(
        "--max-file-size", metavar="SIZE", help="The largest file to write. The default is 5GiB."
    )
    parser.add_argument(
        "--overwrite", action="store_true", help="Replace a packed model that is already in DIR."
    )
    add_engine_flags(parser)


def run(options: argparse.Namespace) -> int:
    from snugllm.config import EngineArgs, load_model_config
    from snugllm.engine.packing import pack_model
    from snugllm.heap import resident_bytes
    from snugllm.memory.probe.machine import probe_machine
    from snugllm.memory.probe.threads import assign_threads

    args = EngineArgs.create(**engine_arguments(options))
    (threads,) = assign_threads(probe_machine(), args.replace(tensor_parallel_size=1), on_cuda=True)
    if threading.current_thread() is threading.main_thread():
        # Like Ctrl-C, this then removes what was half written.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
    pack_model(
        args,
        load_model_config(args),
        options.output,
        max_file_size=options.max_file_size,
        overwrite=options.overwrite,
        num_threads=threads.count,
        held_bytes=resident_bytes(),
    )
    return 0
