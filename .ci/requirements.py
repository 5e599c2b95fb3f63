"""Prints coopmat's dependencies, and those of the extras named. With --oldest, each is pinned to its floor."""

import sys
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text(encoding="utf-8"))["project"]
extras = [project["optional-dependencies"][name] for name in sys.argv[1:] if name != "--oldest"]
for group in (project["dependencies"], *extras):
    for requirement in group:
        if "--oldest" in sys.argv and ">=" not in requirement:
            sys.exit(f"{requirement} has no floor")
        print(requirement.replace(">=", "==") if "--oldest" in sys.argv else requirement)
