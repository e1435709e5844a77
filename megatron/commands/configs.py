"""List the configs that come with deepy, or print one. Any command takes them by these names."""

import argparse
from collections.abc import Sequence

from megatron.installation import shipped_configs


def main(argv: Sequence[str]) -> None:
    configs = shipped_configs()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", nargs="?", choices=configs, metavar="NAME", help="the one to print")
    if chosen := parser.parse_args(argv).name:
        print(configs[chosen].read_text("utf-8"), end="")
        return
    width = max(map(len, configs))
    for name, path in configs.items():
        heading = path.read_text("utf-8").partition("\n")[0].removeprefix("# ")
        print(f"{name:<{width}}  {heading}")
