"""The commands and their options. Each imports what it needs, so that `--help` and `show` start at once."""

import io
import sys
import warnings
from pathlib import Path
from typing import Annotated

import typer

import lanista
from lanista.cli.outputs import check_outputs
from lanista.errors import LanistaError
from lanista.markup import printable_lines
from lanista.runtime.startup import collect_rarely, importing

app = typer.Typer(
    context_settings={"help_option_names": ["-h", "--help"]},
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")]


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"lanista {lanista.__version__}")
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Exploratory training for PyTorch."""


@app.command()
def demo(
    name: Annotated[str | None, typer.Argument(help="A recipe of lanista.zoo, such as nasnet or spos.")] = None,
    path: Annotated[
        Path | None, typer.Option(help="Where to keep the study. By default, a new folder in runs/.")
    ] = None,
    trials: Annotated[int | None, typer.Option(min=1, help="How many candidates to try.")] = None,
    listing: Annotated[bool, typer.Option("--list", help="Print the recipes and their demos' tasks.")] = False,
    as_json: AsJson = False,
) -> None:
    """Run a published search on a small task, offline. With no name, search MLPs for handwritten digits."""
    from lanista.cli.demo import list_recipes, run_demo, run_recipe

    if listing:
        list_recipes(as_json)
    elif name is None:
        run_demo(path, trials or 100, as_json)
    else:
        run_recipe(name, path, trials, as_json)


@app.command()
def show(
    path: Annotated[Path, typer.Argument(help="The folder of a study, finished or running.")],
    top: Annotated[int, typer.Option(min=1, help="How many trials the table lists.")] = 10,
    as_json: AsJson = False,
) -> None:
    """Print a study: its leaderboard, its failures, and what ran unfused and why."""
    from lanista.cli.printing import print_json
    from lanista.cli.show import print_study, study_as_dict
    from lanista.study.study import load

    with importing():  # the garbage collector would scan a large study again and again
        study = load(path)
        if as_json:
            print_json(study_as_dict(study))
        else:
            print_study(study, top)


@app.command()
def report(
    path: Annotated[Path, typer.Argument(help="The folder of a study, finished or running, or a plan's JSON file.")],
    out: Annotated[
        Path | None,
        typer.Option("--out", "-o", help="An .html file, or .csv for the trials. By default, in or beside PATH."),
    ] = None,
    space: Annotated[str | None, typer.Option(help="The space, as file.py:name, to draw the winner's graph.")] = None,
    inputs: Annotated[
        list[str] | None, typer.Option("--input", help="Each input of the winner, if the study does not know them.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Draw a study or a plan in one HTML file that opens offline."""
    from lanista.cli.report import run_report

    run_report(path, out, space, inputs or [], as_json)


@app.command()
def export(
    path: Annotated[Path, typer.Argument(help="The folder of a study.")],
    space: Annotated[str, typer.Option(help="The space that was searched, as file.py:name.")],
    out: Annotated[Path, typer.Option("--out", "-o", help="The file to write: .safetensors, .pt2 or .onnx.")],
    trial: Annotated[int | None, typer.Option(min=0, help="A trial's number. By default, the best.")] = None,
    inputs: Annotated[
        list[str] | None,
        typer.Option("--input", help="Each input, if the study does not know them, such as 1x3x224x224:float32."),
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the file if it exists.")] = False,
    as_json: AsJson = False,
) -> None:
    """Write a trained model to a file that loads without Lanista."""
    from lanista.cli.export import run_export

    run_export(path, space, out, trial, inputs or [], overwrite, as_json)


@app.command()
def preflight(
    space: Annotated[str, typer.Option(help="A builder or a Space, as file.py:name.")],
    task: Annotated[str | None, typer.Option(help="A Task, as file.py:name, to run each candidate on a batch.")] = None,
    samples: Annotated[int, typer.Option(min=1, help="The most candidates to build.")] = 32,
    as_json: AsJson = False,
) -> None:
    """Print a space's decisions, its size, and which sampled candidates fail. The exit status is 1 if any does."""
    from lanista.cli.preflight import run_preflight

    raise typer.Exit(run_preflight(space, task, samples, as_json))


@app.command()
def profile(
    model: Annotated[
        str | None, typer.Argument(help="A module, or a function without arguments that builds one, as file.py:name.")
    ] = None,
    task: Annotated[
        str | None, typer.Option(help="A Task, as file.py:name, for the batch, loss and optimizer.")
    ] = None,
    inputs: Annotated[
        list[str] | None, typer.Option("--input", help="Without a task, each input, such as 32x3x224x224:float32.")
    ] = None,
    batch_size: Annotated[int | None, typer.Option(min=1, help="Profile this many rows of the batch.")] = None,
    meta: Annotated[
        bool | None,
        typer.Option("--meta/--no-meta", help="Estimate from FLOPs. By default, if it is too large to run."),
    ] = None,
    flops: Annotated[float | None, typer.Option(help="FLOPs a second, for estimates. By default, measured.")] = None,
    out: Annotated[Path | None, typer.Option("--out", "-o", help="Write the profile to this JSON file.")] = None,
    links: Annotated[Path | None, typer.Option(help="Measure this machine's links, and write this TOML file.")] = None,
    devices: Annotated[int | None, typer.Option(min=1, help="For --links. By default, every GPU or core.")] = None,
    as_json: AsJson = False,
) -> None:
    """Measure the time and memory of each node of a model's training step, or this machine's links."""
    from lanista.cli.profile import run_profile

    check_outputs([out, links], [Path(spec.rpartition(":")[0]) for spec in (model, task) if spec])
    run_profile(model, task, inputs or [], out, links, devices, as_json, batch_size=batch_size, meta=meta, flops=flops)


@app.command()
def plan(
    profile: Annotated[Path, typer.Argument(help="From `lanista profile`, or a PipeDream graph.txt.")],
    devices: Annotated[int | None, typer.Option(min=1, help="How many like devices there are.")] = None,
    memory: Annotated[str | None, typer.Option(help="Of each device, such as 16e9, 16GB or 16GiB.")] = None,
    bandwidth: Annotated[str | None, typer.Option(help="Between two devices, such as 1e10 or 10GB/s.")] = None,
    host_bandwidth: Annotated[str | None, typer.Option(help="For offloading. By default, --bandwidth.")] = None,
    cluster: Annotated[Path | None, typer.Option(help="A TOML file, in place of the four options above.")] = None,
    recompute: Annotated[bool, typer.Option(help="Let stages recompute their activations.")] = True,
    replicate: Annotated[bool, typer.Option(help="Let a stage run on several devices.")] = True,
    offload: Annotated[bool, typer.Option(help="Let stages keep their activations on the host.")] = True,
    schedule: Annotated[
        str | None,
        typer.Option(
            help="With stale weights: periodic (the default), 1f1b*, stash. Without: flush, gpipe, 1f1b, interleaved, "
            "zero-bubble."
        ),
    ] = None,
    method: Annotated[str, typer.Option(help="search, contiguous, pipedream, special or ilp.")] = "search",
    microbatches: Annotated[int | None, typer.Option(min=1, help="Between flushes. By default, 4 a device.")] = None,
    batches: Annotated[int | None, typer.Option(min=1, help="In a period. By default, the best of 1 to 3.")] = None,
    time_limit: Annotated[float, typer.Option(help="For the search, in seconds.")] = 6.0,
    out: Annotated[Path | None, typer.Option("--out", "-o", help="Write the plan to this JSON file.")] = None,
    as_json: AsJson = False,
) -> None:
    """Split a profiled model into a pipeline that fits in memory. The exit status is 1 if none does."""
    from lanista.cli.plan import cluster_from, run_plan

    check_outputs([out], [profile, cluster])
    rules = {"recompute": recompute, "replicate": replicate, "offload": offload, "method": method}
    machines = cluster_from(cluster, devices, memory, bandwidth, host_bandwidth)
    run_plan(
        profile,
        machines,
        out,
        as_json,
        schedule,
        **rules,
        microbatches=microbatches,
        batches=batches,
        time_limit=time_limit,
    )


@app.command()
def place(
    file: Annotated[Path, typer.Argument(help="A workload, or a profile as for `lanista plan`.")],
    objective: Annotated[
        str | None, typer.Option(help="throughput (a workload's default), latency, or step (a profile's).")
    ] = None,
    method: Annotated[
        str | None,
        typer.Option(
            help="search (the default), exact, chain, list, scotch, mincut, single, hand, rl, hierarchical or graph."
        ),
    ] = None,
    devices: Annotated[int | None, typer.Option(min=1, help="How many like accelerators there are.")] = None,
    memory: Annotated[str | None, typer.Option(help="Of each, such as 16e9, 16GB or 16GiB.")] = None,
    bandwidth: Annotated[str | None, typer.Option(help="For a profile: between two, such as 10GB/s.")] = None,
    cluster: Annotated[Path | None, typer.Option(help="For a profile: a TOML file, in place of those three.")] = None,
    assignment: Annotated[Path | None, typer.Option(help="A placement by hand, as JSON, to be scored.")] = None,
    network: Annotated[Path | None, typer.Option(help="A trained network, for the method graph.")] = None,
    time_limit: Annotated[float | None, typer.Option(help="In seconds. By default 6, or 60 to learn.")] = None,
    samples: Annotated[int | None, typer.Option(min=1, help="How many placements a learned method may try.")] = None,
    workers: Annotated[int | None, typer.Option(min=1, help="Threads that evaluate placements.")] = None,
    seed: Annotated[int, typer.Option(min=0, help="For the random choices.")] = 0,
    out: Annotated[Path | None, typer.Option("--out", "-o", help="Write the plan or placement as JSON.")] = None,
    picture: Annotated[Path | None, typer.Option(help="Draw the graph, coloured by device, as SVG.")] = None,
    as_json: AsJson = False,
) -> None:
    """Choose a device for each operation of a graph. The exit status is 1 if no placement fits in memory."""
    from lanista.cli.place import run_place

    check_outputs([out, picture], [file, cluster, assignment, network])
    budget = {"time_limit": time_limit, "samples": samples, "workers": workers, "seed": seed}
    how = {"method": method, "assignment": assignment, "network": network}
    run_place(file, objective, (cluster, devices, memory, bandwidth), out, picture, as_json, **how, **budget)


def _worded(message: object, category: type[Warning], filename: str, lineno: int, line: str | None = None) -> str:
    """A warning. A line of our own source would tell the user nothing."""
    is_ours = Path(filename).is_relative_to(Path(lanista.__file__).parent)
    return printable_lines(f"{'lanista' if is_ours else f'{filename}:{lineno}'}: {category.__name__}: {message}\n")


def main() -> None:
    collect_rarely()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for names that the terminal's encoding lacks
    warnings.formatwarning = _worded
    try:
        app()
    except LanistaError as error:
        sys.exit(printable_lines(f"lanista: {error}"))
