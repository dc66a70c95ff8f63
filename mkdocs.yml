site_name: regrad
use_directory_urls: false  # so that site/index.html opens from disk
hooks: [docs/site_files.py]

theme:
  name: material
  font: false  # it would come from the network
  features: [navigation.sections, content.code.copy]

# Paths are the repository's: see the hook.
nav:
  - Home: README.md
  - The library:
      - docs/how-to.md
      - docs/advise.md
      - docs/rules.md
      - docs/editing.md
      - docs/capture.md
      - docs/pruning.md
      - docs/memory.md
      - docs/methods.md
      - docs/gpu.md
      - docs/support.md
  - The suite:
      - docs/suite.md
      - docs/data.md
      - docs/tasks.md
      - docs/plugins.md
      - docs/long-runs.md
      - docs/reports.md
      - docs/measuring.md
      - docs/results.md
      - docs/leaderboard.md
      - docs/papers.md
  - API reference:
      - docs/reference/applying.md
      - docs/reference/advice.md
      - docs/reference/rules.md
      - docs/reference/published.md
      - docs/reference/gradients.md
      - docs/reference/pruning.md
      - docs/reference/extending.md
      - docs/reference/records.md
  - The project:
      - docs/architecture.md
      - CHANGELOG.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [methods, suite]
          options:
            docstring_options: {returns_multiple_items: false, returns_named_value: false}
            docstring_section_style: list
            filters: ["!^_", "!^test_", "!^pytest_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
