site_name: hyperinit
site_dir: build/site
use_directory_urls: false
strict: true
hooks: [docs/site.py]
exclude_docs: site.py
extra_css: [site.css]

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: { icon: material/weather-night, name: Dark }
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: { icon: material/weather-sunny, name: Light }

plugins:
  - search:
      separator: '[\s\-.,=()"]+'  # so that "share" finds share=True
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.snippets:
      base_path: !relative $config_dir
      check_paths: true
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } }  # as on GitHub

validation:
  anchors: warn
  omitted_files: warn

nav:
  - Start: index.md
  - concepts.md
  - Frameworks: [torch.md, paddle.md, mindspore.md, versions.md]
  - Guides:
      - libraries.md
      - training.md
      - checkpoints.md
      - sharding.md
      - troubleshooting.md
  - Reference:
      - api.md
      - reference.md
      - cli.md
      - formats.md
      - stores.md
      - reproducibility.md
      - stream.md
  - Figures: [performance.md, fidelity.md]
  - Project: [plugins.md, architecture.md, CHANGELOG.md, CONTRIBUTING.md]
