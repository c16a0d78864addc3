site_name: pyjdiff
site_description: Exact, fast gradients of ordinary NumPy code
site_dir: build/site
strict: true
exclude_docs: generate.py
# Plain file names, so that the site also opens from a folder.
use_directory_urls: false

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: mkdocs
  color_mode: auto

markdown_extensions:
  - toc:
      permalink: "#"

plugins:
  - search

nav:
  - Home: index.md
  - Start:
      - start/installation.md
      - start/tutorial.md
      - start/tracing.md
      - start/julia.md
  - Guides:
      - guides/speed.md
      - guides/errors.md
      - guides/packages.md
      - guides/rules.md
      - guides/odes.md
      - guides/networks.md
      - guides/gpu.md
      - guides/cluster.md
      - guides/frameworks.md
      - guides/migrating.md
      - guides/julia.md
      - guides/crossing.md
  - Reference:
      - reference/api/pyjdiff.md
      - reference/api/tree.md
      - reference/api/nn.md
      - reference/api/optim.md
      - reference/api/interop.md
      - reference/api/julia.md
      - reference/api/distributed.md
      - reference/api/julia-package.md
      - reference/conventions.md
      - reference/loops.md
      - reference/numpy.md
      - reference/coverage.md
      - reference/scipy.md
      - reference/scipy-coverage.md
      - reference/solvers.md
      - reference/pandas.md
      - reference/packages.md
      - reference/runtime.md
      - reference/performance.md
  - Internals:
      - architecture.md
      - internals/tracing.md
      - internals/ir.md
      - internals/primitives.md
      - internals/executors.md
      - internals/julia.md
      - internals/formats.md
      - internals/extending.md
