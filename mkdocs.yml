site_name: nbprof
site_description: A PyTorch profiler that lives in the notebook
strict: true
# The built site also opens from a folder, with no server.
use_directory_urls: false
exclude_docs: tools/
hooks: [docs/tools/hooks.py]
watch: [README.md, CHANGELOG.md]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }

markdown_extensions:
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            # Reads the `#:` comments on attributes.
            extensions: [griffe_sphinx]
            filters: ["!^_"]
            heading_level: 3
            inherited_members: true
            members_order: source
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false

nav:
  - Overview: index.md
  - The ten-minute guide: guide.md
  - Questions:
      - slow.md
      - memory.md
      - forecasts.md
      - comparing.md
  - Going further:
      - explorer.md
      - tuning.md
      - dry-runs.md
      - steps.md
      - pipeline.md
      - throughput.md
      - lines.md
      - roofline.md
      - compiled.md
      - gpu.md
      - devices.md
      - integrations.md
      - traces.md
      - files.md
  - Reference:
      - magic.md
      - reference/commands.md
      - reference/api.md
      - reference/columns.md
      - findings.md
      - reference/formats.md
      - reference/glossary.md
  - Methods and figures:
      - measurement.md
      - recorder.md
      - reference/steps.md
      - reference/memory.md
      - reference/forecasts.md
      - reference/dry-runs.md
      - reference/comparisons.md
      - reference/tuning.md
      - reference/roofline.md
      - reference/compiled.md
      - reference/accuracy.md
      - performance.md
  - The project:
      - development.md
      - CHANGELOG.md
