"""The command line's verbs and their flags."""

import argparse
import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from absl.flags import argparse_flags

from mhr.config import shipped, suggest
from mhr.errors import UserError
from mhr.launch import options as launch_options

OVERRIDE = "--config."
SHORTHANDS = {
    "beams": "decode.beams",
    "max_new_tokens": "decode.max_new_tokens",
    "samples": "decode.samples",
    "dtype": "model.dtype",
}


def _positive(kind: type) -> Callable[[str], Any]:
    def positive_number(text: str) -> Any:
        if not 0 < kind(text) < math.inf:
            raise ValueError(text)
        return kind(text)

    return positive_number


_AXIS = {"action": "append", "default": [], "metavar": "KEY=A,B"}
_UNSET = {"default": argparse.SUPPRESS}  # The verb's function has the default.
_FLAGS: dict[str, dict[str, Any]] = {
    "config": {"help": f"a .py file or one of {', '.join(shipped())}; then an optional :argument"},
    "workdir": {"help": "the run folder"},
    "step": {"default": "best", "help": "best (the default), latest, all or a number"},
    "model": {"help": "a hub id, a model's folder or a run folder"},
    "input": {"help": "the file to read"},
    "output": {"help": "where to write"},
    "overwrite": _UNSET
    | {"action": "store_true", "help": "replace files that mhr did not write, but never an input"},
    "adapter": _UNSET
    | {"action": "store_true", "help": "write a LoRA run's PEFT adapter, not merged weights"},
    "reader": _UNSET | {"help": "the model that must answer each question (google/flan-t5-small)"},
    "rejected": {"help": "where to write the questions that a filter removed"},
    "exclude": {"nargs": "+", "action": "extend", "default": [], "metavar": "FILE"}
    | {"help": "datasets whose questions and gold paragraphs must stay out"},
    "limit": _UNSET | {"type": _positive(int), "help": "ask about only so many candidate answers"},
    "chunk": _UNSET | {"type": _positive(int), "help": "records or candidates between two saves"},
    "predictions": {"help": "lines of text, or JSON lines with `id` and `prediction`"},
    "references": {"help": "lines of text, or a dataset file"},
    "tokenized": {"action": "store_true", "help": "the text is already split into words"},
    "meteor": {"action": "store_true", "help": "also compare METEOR, which is slow"},
    "finish": _UNSET
    | {"action": "store_true", "help": "end a stopped run at the step that it reached"},
    "profile": {"action": "store_true", "help": "write a trace of three steps for TensorBoard"},
    "runs": {"nargs": "+", "default": (), "metavar": "RUN", "help": "run folders to evaluate"},
    "grid": _AXIS | {"help": "an axis of the sweep; give it once for each"},
    "eval_grid": _AXIS | {"help": "an axis along which each trained run is evaluated"},
    "shard": {"default": "0/1", "metavar": "I/N", "help": "do only this share of the work"},
    "follow": {"nargs": "?", "type": _positive(float), "const": 3600.0, "default": 0.0}
    | {"metavar": "SECONDS", "help": "wait for a running job's checkpoints, so long for each"},
    "devices": {"type": _positive(int), "default": 1, "help": "how many the job will have"},
    "device_memory": {"type": _positive(float), "default": 32.0, "help": "GB on each (32)"},
    "input_length": {"type": _positive(int), "default": 512, "help": "tokens an example (512)"},
    "target_length": {"type": _positive(int), "default": 128, "help": "tokens an example (128)"},
    "steps": _UNSET | {"type": _positive(int), "help": "how many training steps to time (20)"},
    "records": _UNSET | {"type": _positive(int), "help": "how many to predict for (four batches)"},
    "compile": {"action": "store_true", "help": "also compile the step for simulated devices"},
    **{name: {"help": f"short for {OVERRIDE}{key}"} for name, key in SHORTHANDS.items()},
}

VERBS = {
    "train": (
        "train, evaluate and checkpoint; run it again, or with --workdir alone, to resume",
        "workdir",
        "config finish profile",
    ),
    "eval": ("score a run's checkpoint, or a pretrained model", "", "workdir config step"),
    "sweep": (
        "a grid of evaluations or of runs, in one table",
        "workdir",
        "config runs grid eval_grid step shard follow overwrite",
    ),
    "predict": (
        "answer questions, write questions or continue text; run it again to resume",
        "model input output",
        "step beams max_new_tokens samples dtype chunk overwrite",
    ),
    "synthesize": (
        "write and filter multi-hop questions about unlabelled paragraphs; run it again to resume",
        "model input output",
        "reader rejected exclude limit chunk shard overwrite "
        "step beams max_new_tokens samples dtype",
    ),
    "prepare": ("write the examples as the model will see them", "config output", "overwrite"),
    "score": ("score any system's output", "predictions references", "tokenized"),
    "compare": (
        "paired differences between two systems, with intervals and p",
        "",
        "references meteor",
    ),
    "export": (
        "write a folder that transformers loads",
        "workdir output",
        "step adapter overwrite",
    ),
    "report": ("tables and figures for runs and sweeps", "output", "overwrite"),
    "plan": (
        "the layout and the memory on each device, from shapes alone",
        "config",
        "devices device_memory input_length target_length compile",
    ),
    "bench": (
        "time a config's training steps and predictions on this hardware",
        "config",
        "steps records",
    ),
    "launch": ("start any other verb on many hosts: launch FLAGS -- VERB FLAGS", "", ""),
}
"""Each verb's summary, its required flags and its optional ones."""

CONFIGURED = (
    "train",
    "eval",
    "sweep",
    "predict",
    "synthesize",
    "prepare",
    "score",
    "compare",
    "plan",
    "bench",
)


class _Parser(argparse_flags.ArgumentParser):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(inherited_absl_flags=None, allow_abbrev=False, **kwargs)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see `{self.prog} --help`)")


def _parsers() -> tuple[_Parser, dict[str, argparse.ArgumentParser]]:
    top = _Parser(prog="mhr", description="Multi-hop reasoning with T5 and BART.")
    verbs = top.add_subparsers(dest="verb", required=True, metavar="VERB")
    parsers: dict[str, argparse.ArgumentParser] = {}
    for verb, (summary, required, optional) in VERBS.items():
        epilog = f"{OVERRIDE}KEY=VALUE sets any config key." if verb in CONFIGURED else None
        parsers[verb] = verbs.add_parser(verb, help=summary, description=summary, epilog=epilog)
        for name in f"{required} {optional}".split():
            parsers[verb].add_argument(
                f"--{name}", required=name in required.split(), **_FLAGS[name]
            )
    parsers["predict"].add_argument("--task", required=True, choices=("qa", "qg", "text"))
    parsers["predict"].add_argument(
        "--format",
        choices=("jsonl", "hotpotqa"),
        default="jsonl",
        help="a JSON line for each record, or HotpotQA's submission file",
    )
    parsers["score"].add_argument("--task", required=True, choices=("qa", "qg"))
    parsers["compare"].add_argument("--task", choices=("qa", "qg"), help="with --references")
    for side in ("a", "b"):
        about = "a run, one of its evaluations, or a file of predictions"
        parsers["compare"].add_argument(side, metavar=side.upper(), help=about)
    parsers["report"].add_argument("workdirs", nargs="+", metavar="W", help="runs and sweeps")
    parsers["sweep"].set_defaults(step=None)  # All of a run's steps; the best of a sweep's own.
    launch_options.add_arguments(parsers["launch"])
    return top, parsers


def parse(arguments: Sequence[str]) -> tuple[str, dict[str, Any], dict[str, str]]:
    """The verb, its flags, and the config keys that are overridden."""
    plain, overrides = [], {}
    extra: dict[str, Any] = {}
    words = iter(arguments)
    for word in words:
        if word == "--" and arguments[0] == "launch":
            extra["command"] = list(words)
        elif word.startswith(OVERRIDE) and arguments[0] in CONFIGURED:
            key, equals, value = word.removeprefix(OVERRIDE).partition("=")
            overrides[key] = value if equals else next(words, "--")
            if not equals and overrides[key].startswith("--"):
                raise UserError(f"{word} needs a value, as in {word}=VALUE")
        else:
            plain.append(word)
    top, parsers = _parsers()
    # A misspelt flag is named before the one that it leaves missing.
    if plain and plain[0] in parsers:
        known = parsers[plain[0]]._option_string_actions
        for name in (word.partition("=")[0] for word in plain if word.startswith("--")):
            if name not in known and " " not in name:
                raise UserError(f"mhr {plain[0]} has no flag {name}{suggest(name, known)}")
    flags = vars(top.parse_args(plain)) | extra
    for name, key in SHORTHANDS.items():
        if (value := flags.pop(name, None)) is not None:
            overrides[key] = value
    return flags.pop("verb"), flags, overrides
