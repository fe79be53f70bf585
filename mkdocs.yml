site_name: optzero
site_description: A configuration-driven optimizer factory for PyTorch.
strict: true
hooks: [scripts/site_pages.py]
watch: [README.md, examples, optzero]

# The site has the repository's layout, so that the same links work there and here.
nav:
  - Home: README.md
  - docs/tutorial.md
  - How to:
      - docs/drop-in.md
      - docs/choosing.md
      - docs/tuning.md
      - docs/sweeps.md
      - docs/training.md
      - docs/hydra.md
      - docs/monitoring.md
      - docs/checkpoints.md
      - docs/precision.md
      - docs/gpu.md
      - docs/distributed.md
      - docs/solvers.md
      - docs/constraints.md
      - docs/writing-a-node.md
      - docs/migrating.md
  - Reference:
      - docs/config.md
      - docs/models.md
      - docs/presets.md
      - docs/nodes.md
      - docs/recipes.md
      - docs/api.md
      - docs/performance.md
  - Design:
      - docs/architecture.md
      - CONTRIBUTING.md
      - CHANGELOG.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # Its fonts would come from another host.
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default, primary: white}
    - {media: "(prefers-color-scheme: dark)", scheme: slate, primary: black}

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3
      # The anchors that GitHub makes.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            merge_init_into_class: true
            members_order: source
            docstring_section_style: list
            docstring_options: {warn_missing_types: false}
