"""The commands. Each parses, calls the library and prints."""

import contextlib
import dataclasses
import json
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import click

import distavg
from distavg import options as declared
from distavg.cli import terminal
from distavg.cli.process import Process
from distavg.errors import spelled

if TYPE_CHECKING:
    from distavg.report import Report
    from distavg.run import Progress

_GROUPS = {
    "Selection": declared.SelectionOptions.__annotations__.keys(),
    "Coefficients": declared.MethodOptions.__annotations__.keys(),
    "Entries": {"only", "like", "max_shard_size", *declared.ContentOptions.__annotations__},
}
_OF_ONE_PROCESS = [name for name in declared.FLAGS if name not in ("backend", "parallel")]
_SETTINGS = {"help_option_names": ["-h", "--help"], "max_content_width": 110}


class _Command(click.Command):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        groups: dict[str, list[tuple[str, str]]] = {title: [] for title in ("Options", *_GROUPS)}
        for parameter in self.get_params(ctx):
            if isinstance(parameter, click.Option) and (row := parameter.get_help_record(ctx)):
                titles = (title for title, names in _GROUPS.items() if parameter.name in names)
                groups[next(titles, "Options")].append(row)
        for title, rows in groups.items():
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows, col_max=26)


def _command(names: Iterable[str] = ()) -> Callable[[Callable[..., None]], click.Command]:
    """A command with these options of the library's. The library checks their values."""

    def decorate(function: Callable[..., None]) -> click.Command:
        command = click.command(cls=_Command, context_settings=_SETTINGS)(click.pass_obj(function))
        for name in names:
            flag = declared.FLAGS[name]
            kind: dict[str, Any] = (
                {"is_flag": True} if flag.kind is bool else {"multiple": flag.many == "repeats"}
            )
            text = flag.help + (f" Default: {flag.default}." if flag.default else "")
            metavar = flag.metavar or "|".join(declared.CHOICES[name])
            command.params.append(click.Option([spelled(name)], help=text, metavar=metavar, **kind))
        return command

    return decorate


_inputs = click.argument("inputs", nargs=-1, required=True, metavar="INPUT...")
_output = click.option(
    "-o", "--output", metavar="PATH", help="Default: averaged, with the reference's suffix."
)
_json = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON on stdout.")


def _print_json(value: Any) -> None:
    """JSON has no NaN and no infinity, so those become null."""
    fields = json.loads(json.dumps(dataclasses.asdict(value)), parse_constant=lambda _: None)
    terminal.answer(*json.dumps(fields, indent=2).split("\n"))


def _run(
    process: Process, call: Callable[["Progress"], "Report"], as_json: bool, may_divide_tensors: bool = False
) -> None:
    from distavg.cli import render

    process.catch_signals()
    with contextlib.closing(terminal.Progress()) as bar:

        def progress(done: int, total: int) -> None:
            process.collect_garbage()  # The headers are read by now.
            if process.speaks:
                bar(done, total)

        report = call(progress)
    if process.speaks:
        terminal.say(*render.report(report, may_divide_tensors))
        if as_json:
            _print_json(report)
        else:
            terminal.answer(*(output.path for output in report.outputs))


@_command(declared.FLAGS)
@_inputs
@_output
@click.option("--dry-run", is_flag=True, help="Show the plan, and read no weights.")
@_json
@click.version_option(package_name="distavg", message="distavg %(version)s")
def average(
    process: Process,
    inputs: tuple[str, ...],
    output: str | None,
    dry_run: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Average PyTorch checkpoints.

    An INPUT is a checkpoint, a list file (- is stdin), a run folder or a glob, local or at an fsspec URL.

    \b
      distavg run/ --last 5 -o averaged.pt
      distavg run/ --best 5 --metric val_loss
      distavg run/ --method step-ema --decay 0.999,0.9999 -o 'ema-{decay}.pt'
      torchrun --nproc_per_node 8 -m distavg paths.txt

    \b
    Further commands, each with its own --help:
      distavg search               find the average that your own evaluation scores best
      distavg watch                keep an average up to date beside a training job
      distavg inspect              describe a checkpoint or a run
      distavg split, part, merge   do one average as independent jobs
    """
    from distavg.cli import render

    if not dry_run:
        comm = process.join(declared.resolve(options))
        _run(
            process,
            lambda progress: distavg.average(inputs, output, group=comm, progress=progress, **options),
            as_json,
            may_divide_tensors=options["parallel"] != "tensors",
        )
    elif process.speaks:
        plan = distavg.plan(inputs, output, **options)
        if as_json:
            _print_json(plan)
        else:
            terminal.show(*render.plan(plan))


@_command([*_GROUPS["Selection"], *_GROUPS["Coefficients"], "section", "only"])
@_inputs
@_json
@click.option("--plot", metavar="FILE", help="Draw score, coefficient and distance against step.")
def inspect(
    process: Process, inputs: tuple[str, ...], as_json: bool, plot: str | None, **options: Any
) -> None:
    """Describe a checkpoint, or compare those of a run, from headers and a small sample of the weights."""
    from distavg.cli import inspection
    from distavg.cli import plot as plots

    if not process.speaks:
        return
    if plot:
        plots.check(plot)
    found = distavg.inspect(inputs, **options)
    if plot:
        process.catch_signals()
        plots.of_run(found, plot)
    if as_json:
        _print_json(found)
    else:
        terminal.show(*inspection.lines(found))


@_command(_OF_ONE_PROCESS)
@_inputs
@click.option("--eval", "command", required=True, metavar="COMMAND", help="Prints the score of the path {}.")
@click.option("--goal", type=click.Choice(["min", "max"]), required=True, help="Which end is best.")
@click.option("-o", "--output", required=True, metavar="PATH", help="For the winner.")
@click.option("--greedy", is_flag=True, help="Build a greedy soup.")
@_json
@click.option("--plot", metavar="FILE", help="Draw the candidates' scores.")
def search(
    process: Process, inputs: tuple[str, ...], command: str, as_json: bool, plot: str | None, **options: Any
) -> None:
    """Evaluate candidate averages with your own command, and keep the winner.

    \b
      distavg search run/ --eval 'python eval.py {}' --goal min -o best.pt

    COMMAND is split as a shell would split it, but no shell runs. Its score is the last line of its stdout.
    The candidates are a sweep's, or else the last 2, 4, 8, ... and all. The newest checkpoint always takes
    part, and with --metric so does the best. A search that was killed goes on where it stopped.
    """
    from distavg.cli import plot as plots
    from distavg.cli import search as render
    from distavg.workflows.search.command import Command

    if not process.speaks:
        return
    if plot:
        plots.check(plot)
    evaluate, heading = Command(command, process.environment), [render.HEADING]
    process.catch_signals()
    process.collect_garbage()

    def progress(trial: "distavg.Trial") -> None:
        terminal.say(*heading, render.row(trial))
        heading.clear()

    found = distavg.search(inputs, evaluate, progress=progress, **options)
    terminal.say(*render.conclusion(found))
    if plot:
        plots.of_search(found, plot)
    if as_json:
        _print_json(found)
    else:
        terminal.answer(str(found.output))


@_command(_OF_ONE_PROCESS)
@click.argument("run", nargs=-1, required=True, metavar="RUN")
@click.option("-o", "--output", required=True, metavar="PATH", help="Its state lies in PATH.state.")
@click.option("--once", is_flag=True, help="Update it, and end.")
@click.option(
    "--interval",
    type=click.FloatRange(0, 1e6),
    default=10,
    metavar="SECONDS",
    help="Between looks at the run. Default: 10.",
)
@click.option("--resumed", is_flag=True, help="The run went back, or on in another folder: keep the average.")
@_json
def watch(
    process: Process, run: tuple[str, ...], once: bool, interval: float, as_json: bool, **options: Any
) -> None:
    """Keep the average of every checkpoint that appears in RUN, also of those that training deletes.

    \b
      distavg watch run/ -o mean.pt
      distavg watch run/ --method step-ema --decay 0.999,0.9999 -o 'ema-{decay}.pt'

    It goes on until it is stopped, and can be killed and started again at any time. With --last or --best
    there is no state, and the output follows that selection.
    """
    from distavg.cli.watch import Log
    from distavg.workflows.watch import steps

    if not process.speaks:
        return
    process.catch_signals()
    process.collect_garbage()
    reports = [steps.update(run, **options)] if once else steps.watch(run, interval=interval, **options)
    process.is_endless = not once
    log = Log()
    for report in reports:
        outputs, lines = log.news(report)
        if lines:
            terminal.say(*lines)
        if as_json and (outputs or once):
            _print_json(report)
        elif outputs:
            terminal.answer(*(output.path for output in outputs))


@_command(declared.FLAGS)
@_inputs
@_output
@click.option(
    "--parts", "count", type=click.IntRange(1), required=True, metavar="K", help="At most this many."
)
def split(process: Process, inputs: tuple[str, ...], output: str | None, count: int, **options: Any) -> None:
    """Fix the plan of one average in K parts, in the folder OUTPUT.parts.

    Prints that folder, and on a second line the parts that are still to do, as in 0,1,2. Prints nothing
    if the output is already done.
    """
    from distavg.cli import render
    from distavg.workflows import parts

    if not process.speaks:
        return
    process.catch_signals()
    done = parts.split(inputs, output, count, options)  # type: ignore[arg-type]
    terminal.say(*render.plan(done.plan))
    if done.pending is not None:
        if options["parallel"] != "tensors" and done.count < count:
            terminal.say(*render.more_with_tensors(done.count, count, "part", done.folder))
        terminal.answer(done.folder, ",".join(map(str, done.pending)))


@_command()
@click.argument("folder")
@click.argument("index", type=int)
@_json
def part(process: Process, folder: str, index: int, as_json: bool) -> None:
    """Do one part of the plan in FOLDER, unless that is done. INDEX counts from 0."""
    from distavg.workflows import parts

    process.is_launched = False  # A scheduler's ranks may do one part each, and each must report its own.
    _run(process, lambda progress: parts.run_part(folder, index, progress), as_json)


@_command(["force"])
@click.argument("folder")
@_json
def merge(process: Process, folder: str, force: bool, as_json: bool) -> None:
    """Merge the parts in FOLDER into the output, and remove them."""
    from distavg.workflows import parts

    if process.speaks:
        _run(process, lambda progress: parts.merge(folder, progress, force), as_json)


OTHERS = {"search": search, "watch": watch, "inspect": inspect, "split": split, "part": part, "merge": merge}
