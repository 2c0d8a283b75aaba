"""Benchmark ops and training steps against stock PyTorch."""

import importlib.util
import random
from argparse import ArgumentParser, Namespace
from pathlib import Path

import torch

from ..bench import cases, jobs, models, sweep, workers
from ..bench.implementations import BASELINES, RUNTIMES
from ..bench.report import Report
from . import argument_types

_EPILOG = """\
A custom case is OP:SHAPE[,KEY=VALUE...][,nhwc][,infer], with the shape in NCHW order:
  fastcnn bench --case conv:64x3x96x96,out=24,k=5,pool=max --case step:50x3x64x48,net=lenet

The suite models is slow, and runs only if it or one of its models is named:
  fastcnn bench models --batch 32;  fastcnn bench resnet18;  fastcnn bench --model my.nets:build
  fastcnn bench --architectures 30;  fastcnn bench --case model:8x3x96x96,net=timm/regnety_002

The ops, with their defaults (dx: the input needs a gradient; soft: probability targets):
"""


def configure_parser(parser: ArgumentParser) -> None:
    parser.epilog = _EPILOG + "\n".join(
        f"  {op:11}" + ",".join(f"{key}={value}" for key, value in options.items())
        for op, options in cases.DEFAULT_OPTIONS.items()
    )
    add = parser.add_argument
    add("words", nargs="*", metavar="WORD", help="run the cases whose suite/name has a WORD")
    add("--case", action="append", default=[], help="a custom case (see below)")
    add("--model", metavar="MODULE:FACTORY", help="accelerate the model that FACTORY() returns")
    add("--image", default="3x224x224", metavar="CxHxW", help="its input (default: %(default)s)")
    add(
        "--batch",
        type=argument_types.parse_count,
        help="for --model, and the suites models and handwritten",
    )
    add(
        "--sweep",
        type=argument_types.parse_count,
        nargs="?",
        const=8,
        metavar="N",
        help="run N random cases of each kind instead of the built-in ones (default: %(const)s)",
    )
    add(
        "--architectures",
        type=argument_types.parse_count,
        metavar="N",
        help="run N random convolutional models from timm, in training and inference",
    )
    add("--seed", type=int, help="repeat the --sweep or --architectures that printed this seed")
    add("--inference", action="store_true", help="time only the forward pass, in eval mode")
    add("--list", action="store_true", help="list the cases and exit")
    add(
        "--device",
        type=argument_types.parse_device,
        default="auto",
        help="default: the GPU if there is one",
    )
    add(
        "--dtype",
        choices=("float32", "float16", "bfloat16"),
        default="float32",
        help="training steps use float16 and bfloat16 through autocast",
    )
    add("--threads", type=argument_types.parse_count, default=torch.get_num_threads())
    add(
        "--peers",
        type=argument_types.make_list_parser(BASELINES),
        help=f"from {','.join(BASELINES)} (default: the first three; two with --architectures)",
    )
    add(
        "--modes",
        type=argument_types.make_list_parser(("eager", "graph")),
        help="eager, or graph to replay CUDA graphs (default on a GPU: eager,graph)",
    )
    add(
        "--budget",
        type=argument_types.parse_positive_float,
        metavar="SECONDS",
        help="measurement time for each implementation (default: 0.5, or 0.06 on a GPU)",
    )
    add(
        "--warm",
        type=argument_types.parse_count,
        metavar="N",
        help="first compile all cases in N processes",
    )
    add(
        "--warm-limit",
        type=argument_types.parse_positive_float,
        default=120,
        metavar="SECONDS",
        help="the timeout of --warm (default: %(default)s)",
    )
    add("--profile", action="store_true", help="also list fastcnn's slowest kernels in each case")
    add("--json", type=Path, metavar="FILE", help="write the results to FILE after each case")


def _make_settings(arguments: Namespace) -> jobs.Settings:
    on_gpu = arguments.device.type == "cuda"
    modes = arguments.modes or (("eager", "graph") if on_gpu else ("eager",))
    if "graph" in modes and not on_gpu:
        raise ValueError("--modes graph needs a GPU")
    peers = arguments.peers or BASELINES[: 2 if arguments.architectures else 3]
    for runtime in RUNTIMES.keys() & peers:
        if on_gpu or arguments.dtype != "float32":
            raise ValueError(f"--peers {runtime} needs --device cpu and float32")
        if not all(map(importlib.util.find_spec, ("onnx", runtime))):
            raise ValueError(f'--peers {runtime} needs `pip install ".[{runtime}]"`')
    return jobs.Settings(
        device=arguments.device,
        dtype=getattr(torch, arguments.dtype),
        threads=arguments.threads,
        peers=peers,
        modes=modes,
        budget=arguments.budget or (0.06 if on_gpu else 0.5),
    )


def _generate_random_cases(arguments: Namespace) -> list[cases.Case]:
    if arguments.architectures and not importlib.util.find_spec("timm"):
        raise ValueError('--architectures needs `pip install ".[models]"`')
    seed = random.randrange(10**6) if arguments.seed is None else arguments.seed
    print(f"Repeat this sweep with --seed {seed}", flush=True)
    generated = sweep.generate_cases(arguments.sweep, seed) if arguments.sweep else []
    if arguments.architectures:
        generated += sweep.generate_architecture_cases(arguments.architectures, seed)
    return cases.select_cases(generated, arguments.words)


def _select_cases(arguments: Namespace) -> list[cases.Case]:
    selected_cases = [cases.parse_case(text) for text in arguments.case]
    if arguments.model:
        batch_size = arguments.batch or models.DEFAULT_BATCH_SIZE
        selected_cases.append(
            cases.parse_case(f"model:{batch_size}x{arguments.image},net={arguments.model}")
        )
    if arguments.sweep or arguments.architectures:
        selected_cases = _generate_random_cases(arguments) + selected_cases
    elif arguments.seed is not None:
        raise ValueError("--seed needs --sweep or --architectures")
    elif arguments.words or not selected_cases:
        model_cases = cases.list_model_cases(arguments.words, arguments.batch)
        selected_cases = (
            cases.select_cases(
                cases.list_standard_cases(arguments.device) + model_cases, arguments.words
            )
            + selected_cases
        )
    if arguments.inference:
        selected_cases = list(
            {case.name: case for case in map(cases.make_inference_case, selected_cases)}.values()
        )
    runtimes = RUNTIMES.keys() & (arguments.peers or ())
    if runtimes and not any(case.inference for case in selected_cases):
        raise ValueError(f"--peers {min(runtimes)} needs --inference")
    return selected_cases


def run_command(arguments: Namespace) -> int:
    settings, selected_cases = _make_settings(arguments), _select_cases(arguments)
    if arguments.list:
        print(*(f"{case.suite}/{case.name}" for case in selected_cases), sep="\n")
        return 0
    if arguments.json:
        arguments.json.parent.mkdir(parents=True, exist_ok=True)
    if arguments.warm:
        completed_count, total_count = workers.precompile_cases(
            selected_cases, settings, arguments.warm, arguments.warm_limit
        )
        print(
            f"Compiled {completed_count} of {total_count} implementations ahead of time.",
            flush=True,
        )

    with workers.Worker(settings) as worker:
        machine = worker.run("survey", jobs.collect_machine_info)
        if "errors" in machine:
            raise OSError(f"cannot measure this machine: {machine['errors']['survey']}")
        report = Report(machine, settings, arguments.json)
        for case in selected_cases:
            report.add_result(case, worker.run("measure", jobs.run_benchmark, case))
        report.print_means()
        if arguments.sweep or arguments.architectures:
            report.print_worst()
        # Profile last, because kernel launches stay slower after the GPU profiler has run.
        for case in selected_cases if arguments.profile else ():
            report.add_profile(case, worker.run("profile", jobs.profile_case, case))
    return int(report.failed)
