"""Checks two rules of the source tree: no modules import each other in a circle, and no folder is a long list."""

import graphlib
import sys
from collections import Counter

import grimp

MOST_MODULES = 15


def main() -> None:
    # It counts the imports inside functions and under TYPE_CHECKING too.
    graph = grimp.build_graph("rota", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    faults = []
    try:
        graphlib.TopologicalSorter(imports).prepare()
    except graphlib.CycleError as error:
        circle = reversed(error.args[1])
        faults.append(f"a circle of imports: {' -> '.join(circle)}")
    files = (module for module in graph.modules if not graph.find_children(module))
    for folder, count in Counter(module.rpartition(".")[0] for module in files).items():
        if count > MOST_MODULES:
            faults.append(f"{folder} has {count} modules, more than {MOST_MODULES}: give some a folder")
    sys.exit("\n".join(faults) or 0)


if __name__ == "__main__":
    main()
