"""`xlatrain predict RUN_DIR INPUT`."""

from argparse import Namespace
from collections import Counter
from pathlib import Path
from typing import Any

from xlatrain.commands._arguments import Commands, add_checkpoint, add_overrides
from xlatrain.commands._files import output_file, records_with_ids
from xlatrain.errors import InputError


def add_to(commands: Commands) -> None:
    parser = commands.add_parser("predict", help="label a folder of pictures or a file of text")
    parser.add_argument("run_dir", metavar="RUN_DIR")
    parser.add_argument("input", metavar="INPUT", help="a folder of pictures, or a file of text")
    add_overrides(parser)
    add = parser.add_argument
    add("--output", metavar="FILE.csv", default="predictions.csv", help="default: %(default)s")
    add_checkpoint(parser, default="best")
    add(
        "--passes", type=int, default=1, metavar="N", help="average N passes, all but one augmented"
    )
    add(
        "--with",
        dest="others",
        action="append",
        default=[],
        metavar="RUN_DIR",
        help="average with another run, such as another fold; may be repeated",
    )
    add("--probabilities", action="store_true", help="add a column for each class")
    add("--keep-extension", action="store_true", help="write each picture's id as NAME.jpg")
    parser.set_defaults(run=_predict)


def _predict(arguments: Namespace) -> None:
    from xlatrain import jobs
    from xlatrain.reporting.predictions import Labelling, write_table
    from xlatrain.runs.reopening import reopen
    from xlatrain.runs.resuming import require_same_classes

    first, *_ = models = [
        reopen(run_dir, arguments.checkpoint, print, arguments.overrides)
        for run_dir in (arguments.run_dir, *arguments.others)
    ]
    for model in models:
        require_same_classes(first.summary.get("classes"), model.summary.get("classes"))
    source = Path(arguments.input).expanduser()
    output = output_file(arguments.output, source)
    if first.recipe.data.name == "text":
        ids, inputs = records_with_ids(source, first.recipe.data.fields or ["text"])
    else:
        ids, inputs = _pictures(source, arguments.keep_extension)
    columns = first.summary.get("label_columns")
    labelling = Labelling(first.recipe.label_type(), first.summary.get("classes"), columns)
    values = [labelling.values(jobs.predict(m, inputs, arguments.passes)) for m in models]
    mean: Any = sum(values) / len(values)
    write_table(output, labelling.table([*map(str, ids)], mean, arguments.probabilities), print)
    sources = " and ".join(model.weights.description for model in models)
    print(f"Wrote {len(ids):,} predictions to {output}, from {sources}.")


def _pictures(source: Path, keep_extension: bool) -> tuple[list[str], list[Any]]:
    """Each picture's id and path. An id is its name, or its path if names repeat."""
    from xlatrain.data.sources.vision.listing import images_in, without_suffix

    folder = source.parent if source.is_file() else source
    names = [source.name] if source.is_file() else images_in(source, lambda text: None)
    if not names:
        raise InputError(f"{source} has no images.")
    paths = names if keep_extension else list(map(without_suffix, names))
    for ids in ([path.rpartition("/")[2] for path in paths], paths):
        ((commonest, count),) = Counter(ids).most_common(1)
        if count == 1:
            return ids, [folder.absolute() / name for name in names]
    raise InputError(f"{source} has {count} images named {commonest}. Add --keep-extension.")
