site_name: pyjdiff
site_description: Exact, fast gradients of ordinary NumPy code
site_dir: build/site
strict: true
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
      - reference/api.md
      - reference/conventions.md
      - reference/control-flow.md
      - reference/numpy.md
      - reference/linalg.md
      - reference/complex.md
      - reference/subclasses.md
      - reference/coverage.md
      - reference/scipy.md
      - reference/special-functions.md
      - reference/solvers.md
      - reference/sparse.md
      - reference/recurrent.md
      - reference/vision.md
      - reference/saved-programs.md
      - reference/runtime.md
      - reference/packages.md
      - reference/performance.md
  - Internals:
      - internals/architecture.md
      - internals/tracing.md
      - internals/nests.md
      - internals/ir.md
      - internals/executor.md
      - internals/gpu-kernels.md
      - internals/julia.md
      - internals/extending.md
