# actionlint checks the workflow file.

if [ ! -x "$TOOLS/actionlint/bin/actionlint" ]; then
  micromamba create --quiet --yes --prefix "$TOOLS/actionlint" --override-channels --channel conda-forge actionlint
fi
