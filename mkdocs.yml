# `make docs` copies the pages to docs_dir, and builds them.
site_name: mmavg
docs_dir: build/pages
site_dir: build/site
use_directory_urls: false  # So that the site also opens from a disk.

theme:
  name: material
  font: false  # It would be fetched from another host.
  features: [content.code.copy, navigation.sections, navigation.footer]

nav:
  - Home: README.md
  - Guide:
      - docs/hooks.md
      - docs/methods.md
      - docs/choosing.md
      - docs/finished-runs.md
      - docs/trainers.md
      - docs/without-validation.md
      - docs/many-gpus.md
      - docs/installing.md
      - docs/migration.md
  - Look up:
      - docs/reference.md
      - docs/api.md
      - docs/guarantees.md
      - docs/files.md
      - configs/README.md
      - CHANGELOG.md
  - Background:
      - docs/accuracy.md
      - docs/speed.md
      - docs/architecture.md

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            members: false
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            docstring_section_style: list
