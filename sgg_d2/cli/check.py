"""sgg-d2 check."""

import argparse
import json
from collections import Counter
from collections.abc import Iterator, Sequence

from ..datasets.check import Audit, audit
from ..utils.errors import InputError
from ..vocabulary import KINDS


def main(argv: Sequence[str], prog: str) -> None:
    parser = argparse.ArgumentParser(prog, description="Count datasets, and list their problems.")
    add = parser.add_argument
    add("datasets", metavar="DATASET", nargs="+", help="the training set first, then other splits")
    add("--no-images", action="store_true", help="check the labels alone")
    add("--json", action="store_true", help="print the counts of all names and the problems, alone")
    args = parser.parse_args(argv)
    audits = audit(args.datasets, pictures=not args.no_images)
    if args.json:
        print(json.dumps({"datasets": [x.to_dict() for x in audits]}, indent=2))
    else:
        # Problems first, so that the counts are still on the screen after a long list.
        problems = [f"{kind}: {message}" for x in audits for kind, message in x.problems]
        print("\n\n".join(filter(None, map("\n".join, [problems, *map(_summary, audits)]))))
    kinds = Counter(problem.kind for x in audits for problem in x.problems)
    if kinds:
        counts = ", ".join(f"{kind} ({count:,})" for kind, count in kinds.most_common())
        hint = "; --no-images checks the labels alone" if "missing image" in kinds else ""
        raise InputError(f"{kinds.total():,} problem{'s' * (kinds.total() > 1)}: {counts}{hint}")
    if not args.json:
        print("\nNo problems.")


def _summary(result: Audit) -> Iterator[str]:
    counts = [f"{count:,} {what}" for what, count in result.counts.items()]
    yield f"{result.source}: {', '.join(counts[:4])}"
    if notes := [text for text in counts[4:] if not text.startswith("0 ")]:
        yield f"  {', '.join(notes)}"
    for kind in filter(result.names.get, KINDS):
        tail = result.long_tail(kind)
        ends = {key: tail.pop(key) for key in ("commonest", "rarest")}
        yield f"  names of {kind}: " + ", ".join(f"{n:,} {what}" for what, n in tail.items())
        for title, ranked in filter(lambda item: item[1], ends.items()):
            yield f"    {title}: " + ", ".join(f"{name!r} {count:,}" for name, count in ranked)
