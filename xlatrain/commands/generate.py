"""`xlatrain generate RUN_DIR INPUT`."""

from argparse import Namespace
from pathlib import Path

from xlatrain.commands._arguments import Commands, add_checkpoint, add_overrides
from xlatrain.commands._files import output_file, records_with_ids
from xlatrain.errors import InputError

_SETTINGS = {
    "max_new_tokens": "the longest answer; default: 256",
    "do_sample": "true or false; default: as the model's generation_config says",
    "temperature": "sample at this temperature; 0 is greedy",
    "top_k": "sample from this many of the likeliest tokens",
    "top_p": "sample from the likeliest tokens that hold this much probability",
    "min_p": "sample from tokens at least this likely, as a share of the likeliest",
    "repetition_penalty": "above 1, it discourages tokens that came before",
    "batch_size": "prompts that a core answers at once; default: the recipe's",
}


def add_to(commands: Commands) -> None:
    parser = commands.add_parser("generate", help="answer a file of prompts")
    add = parser.add_argument
    add("run_dir", metavar="RUN_DIR")
    add("input", metavar="INPUT", help="a file like the training data, or a .txt of prompts")
    add_overrides(parser)
    add(
        "--output",
        metavar="FILE",
        default="answers.jsonl",
        help=".csv or .jsonl; default: %(default)s",
    )
    add_checkpoint(parser, default="best")
    for name, meaning in _SETTINGS.items():
        add(f"--{name.replace('_', '-')}", metavar="VALUE", help=meaning)
    add("--num-return-sequences", type=int, default=1, metavar="N", help="answers to each prompt")
    add(
        "--set",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="another setting of generation, such as num_beams=1; may be repeated",
    )
    parser.set_defaults(run=_generate)


def _generate(arguments: Namespace) -> None:
    from xlatrain import jobs
    from xlatrain.recipe.reading import meaning
    from xlatrain.recipe.schema import Generate
    from xlatrain.reporting.predictions import write_lines, write_table
    from xlatrain.runs.reopening import reopen

    model = reopen(arguments.run_dir, arguments.checkpoint, print, arguments.overrides)
    source = Path(arguments.input).expanduser()
    output = output_file(arguments.output, source)
    if (suffix := output.suffix.lower()) not in (".csv", ".jsonl"):
        raise InputError(f"--output: {output} must end in .csv or .jsonl.")
    pairs = (word.partition("=") for word in arguments.set)
    given = {name: vars(arguments)[name] for name in _SETTINGS}
    settings = Generate.of(given | {name: meaning(value) for name, _, value in pairs})
    if settings.return_tensors:
        raise InputError("--set: the command writes text. For token ids, use Trainer.generate.")
    ids, records = records_with_ids(source, model.recipe.data.fields)
    each = arguments.num_return_sequences
    found = jobs.generate(model, records, settings, each)
    header = ["id", "prompt", "answer"]
    rows = [[ids[i // each], found.prompts[i // each], a] for i, a in enumerate(found.answers)]
    if suffix == ".csv":
        write_table(output, iter([header, *rows]), print, quote_all=True)
    else:
        write_lines(output, (dict(zip(header, row, strict=True)) for row in rows))
    print(f"Wrote {len(rows):,} answers to {output}, from {model.weights.description}.")
