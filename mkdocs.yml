site_name: fastdg
site_description: A GPU trainer for domain generalization
site_dir: build/site
strict: true
exclude_docs: "*.py"

theme:
  name: material
  font: false # so that a page asks no other host for anything
  features: [navigation.sections, navigation.footer, content.code.copy]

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
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_bases: false
            show_source: false
            separate_signature: true
            merge_init_into_class: true
            members_order: source
            docstring_section_style: list

nav:
  - index.md
  - tutorial.md
  - notebook.md
  - machines.md
  - Your own images:
      - data.md
      - tuning.md
      - models.md
      - new-domain.md
      - python.md
  - Research:
      - methods.md
      - baselines.md
      - extending.md
      - domainbed.md
      - benchmarks.md
      - wilds.md
      - sweeps.md
      - search.md
      - reports.md
      - clusters.md
  - Measurements:
      - results.md
      - performance.md
  - Reference:
      - config.md
      - runs.md
      - formats.md
      - reference.md
      - development.md
