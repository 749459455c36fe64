site_name: lightning_mi
theme:
  name: material
  font: false
  features: [content.code.copy]
markdown_extensions:
  - pymdownx.superfences
  - pymdownx.highlight
validation:
  omitted_files: warn
  anchors: warn
exclude_docs: doctests.py
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/doctests.py]
            show_root_heading: true
            show_source: false
            docstring_options: {returns_multiple_items: false, returns_named_value: false}
            merge_init_into_class: true
            filters: ["!^_", "!^on_"]
nav:
  - Quick start: index.md
  - reading.md
  - callback.md
  - loops.md
  - supported.md
  - choosing.md
  - estimators.md
  - figures.md
  - analysis.md
  - discrete.md
  - pixels.md
  - results.md
  - performance.md
  - formats.md
  - api.md
  - architecture.md
