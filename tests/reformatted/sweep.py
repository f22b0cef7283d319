"""Lays out each module under some paths anew, and checks that it gets the same rewrite.

It also checks that the screen hides no finding. Exits with 1 if anything fails.
"""

import argparse
import sys
import tokenize
import traceback
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import transpile  # noqa: E402
from reformatted.check import fault_in, unscreened  # noqa: E402
from reformatted.layouts import reformatted, with_accent  # noqa: E402


def modules_under(paths):
    for path in paths:
        for file in sorted(path.rglob("*.py")) if path.is_dir() else [path]:
            try:
                with tokenize.open(file) as stream:
                    source = stream.read().rstrip("\n") + "\n"
                yield file, source, transpile.rewrite(source)
            except (OSError, SyntaxError, UnicodeError, transpile.RewriteError) as error:
                print(f"{file}: passed over: {error}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="+", type=Path, metavar="PATH")
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=10, help="layouts of each file with a repair")
    parser.add_argument("--plain", action="store_true", help="rewrite in the plain style")
    parser.add_argument("--save", type=Path, metavar="DIR", help="keep each layout that fails")
    arguments = parser.parse_args()
    modules = layouts = faults = 0
    for file, source, result in modules_under(arguments.paths):
        modules += 1
        if unscreened(source) != result:
            faults += 1
            print(f"{file}: the screen hides a finding")
        if result.code == source:
            continue
        source = with_accent(source)
        expected = transpile.rewrite(source, plain=arguments.plain)
        for number in range(arguments.start, arguments.start + arguments.count):
            layouts += 1
            seed = f"{number}-{file.parent.name}-{file.stem}"
            try:
                fault = fault_in(source, expected, seed, plain=arguments.plain)
            except Exception:
                fault = traceback.format_exc(limit=-2)
            if fault:
                faults += 1
                print(f"{file}: seed {number}: {fault}")
                if arguments.save:
                    arguments.save.mkdir(parents=True, exist_ok=True)
                    (arguments.save / f"{seed}.py").write_bytes(reformatted(source, seed).encode())
    print(f"{modules} modules, {layouts} layouts, {faults} faults")
    return int(faults > 0)


if __name__ == "__main__":
    sys.exit(main())
