site_name: edgesched
strict: true
use_directory_urls: false  # so that site/index.html also works when opened as a file
theme:
  name: readthedocs
  highlightjs: false  # it would be fetched from a CDN
extra_css:
  - tables.css
hooks:
  - scripts/cli_reference.py
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - index.md
  - Guides:
      - guides/first-mesh.md
      - guides/install.md
      - guides/kernels.md
      - guides/functions.md
      - guides/commands.md
      - guides/pipelines.md
      - guides/models.md
      - guides/mqtt.md
      - guides/http.md
      - guides/tls.md
      - guides/budgets.md
      - guides/simulate.md
      - guides/monitor.md
      - guides/drain.md
      - guides/rotate.md
      - guides/upgrade.md
      - guides/site-broker.md
      - guides/etcd.md
      - guides/fpga.md
      - guides/troubleshoot.md
  - Concepts:
      - concepts/mesh.md
      - concepts/tasks.md
      - concepts/results.md
      - concepts/placement.md
      - concepts/data.md
      - concepts/workers.md
      - concepts/inference.md
      - concepts/fair-share.md
      - concepts/security.md
      - concepts/confinement.md
  - Reference:
      - reference/cli.md
      - reference/settings.md
      - reference/tasks.md
      - reference/python.md
      - reference/kernels.md
      - reference/manifests.md
      - reference/functions.md
      - reference/commands.md
      - reference/models.md
      - reference/gpus.md
      - reference/mqtt.md
      - reference/http.md
      - reference/policy.md
      - reference/forecasts.md
      - reference/usage.md
      - reference/simulate.md
      - reference/metrics.md
      - reference/node.md
      - reference/errors.md
      - reference/limits.md
      - performance.md
      - glossary.md
  - Development:
      - architecture.md
      - contributing.md
