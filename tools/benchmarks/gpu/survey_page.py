"""Writes survey.py's verdicts as the page docs/reference/tried.md."""

import collections

from survey_verdicts import OPTIMIZER, REFUSED, WORKS, Verdict, without_folders

METHOD = """\
## Method

Each architecture is built by transformers from its default configuration, with only its sizes made
tiny: mostly two layers of width 64, and 256 tokens. It runs eager in f32, unless its name or family
says otherwise. It takes six steps of SGD with clipping, since SGD shows a wrong gradient in
proportion where Adam would amplify rounding. Where its inputs have lengths, three of the six
batches are padded. Each optimizer takes eight steps of a small network, with the schedule that
`optimizer_cases.py` gives it.

Each case makes these runs:

1. Plain runs: two for each of two sets of starting weights.
2. A plain run with a seeded fault, which the rule below must reject. Each update of a matrix is too
   long, by 25% for an architecture and by 5% for an optimizer.
3. A miss, with an empty cache. If it leaves calls [to run plainly](../guide/shapes.md),
   `megaaot record` then records those.
4. A hit in another interpreter, with another hash seed, the other weights and
   `MEGAAOT_ON_MISS=error`. Every call must run a bundle, and nothing may call the function or
   compile.

A run's results are its losses, the model's final tensors, and the next draws of the random
generators. They are judged by [verification's rule](verification.md#the-comparison). If the plain
runs agree bit for bit, so must the others. Otherwise each tensor may be three times the plain runs'
gap away. Two runs can agree by chance, so a result that is too far away is judged again, against 14
plain runs.

An optimizer in the graph may round differently from the plain one. So in all but the first of its
plain runs, each weight's last bit is changed at random after each update, and the gap shows what
rounding can do. A tensor may also be 0.1% of its whole update away.

| Verdict | Meaning |
|---|---|
| works | The miss and the hit are equal to the plain run |
| refused | The step raised an error that names the line which can't be recorded |
| WRONG | The step ran, and its results differ |
| failed | Anything else: a crash, a miss in the new process, a refusal that names no line |
"""


def summary(verdicts: list[Verdict]) -> str:
    """Such as "57 of 60 work (95%); 3 refused"."""
    counts = collections.Counter(one.word for one in verdicts)
    working = counts.pop(WORKS, 0)
    others = "".join(f"; {count} {word}" for word, count in sorted(counts.items()))
    return f"{working} of {len(verdicts)} work ({100 * working // len(verdicts)}%){others}"


def halves(verdicts: list[Verdict]) -> dict[str, list[Verdict]]:
    """The verdicts under their headings, without a heading that has none."""
    both = {
        "Architectures": [one for one in verdicts if one.family != OPTIMIZER],
        "Optimizers": [one for one in verdicts if one.family == OPTIMIZER],
    }
    return {heading: half for heading, half in both.items() if half}


def agreement(verdict: Verdict) -> str:
    return "bit for bit" if verdict.is_exact else "within the gap"


def row(verdict: Verdict) -> str:
    cells = [verdict.name, verdict.place if verdict.family == OPTIMIZER else verdict.family]
    if verdict.word == WORKS:
        cells += [WORKS, str(verdict.recordings), str(verdict.plain_calls), agreement(verdict)]
    elif verdict.word == REFUSED:
        cells += [REFUSED, "", "", f"`{verdict.line}`"]
    else:
        cause = " ".join(without_folders(verdict.cause).split())[:160]
        cells += [verdict.word, "", "", cause.replace("|", r"\|")]
    return f"| {' | '.join(cells)} |"


def page(verdicts: list[Verdict], card: str, versions: str) -> str:
    lines = [
        "# Architectures and optimizers that were tried",
        "",
        "`.gpu/run survey.py` [writes this page](../development.md#on-a-gpu).",
        f"It ran on one {card}, with {versions}.",
    ]
    for heading, half in halves(verdicts).items():
        second = "Its update runs" if half[0].family == OPTIMIZER else "Family"
        lines += [
            *("", f"## {heading}", "", f"{summary(half)}.", ""),
            f"| Name | {second} | Verdict | Recordings | Plain calls | Agreement, or the cause |",
            "|---|---|---|---|---|---|",
            *map(row, half),
        ]
    return "\n".join([*lines, "", METHOD])
