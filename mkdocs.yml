site_name: lightning_mi
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
extra_css: [tables.css]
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
  - Guides:
      - watching.md
      - language.md
      - self-supervised.md
      - attributes.md
      - trained.md
      - figures.md
      - loops.md
      - analysis.md
  - Reference:
      - callback.md
      - estimators.md
      - choosing.md
      - findings.md
      - supported.md
      - performance.md
      - formats.md
      - discrete.md
      - api.md
  - Studies:
      - results.md
      - pixels.md
  - architecture.md
