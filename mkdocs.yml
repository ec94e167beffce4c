site_name: edgesched
strict: true
use_directory_urls: false  # so that site/index.html also works when opened as a file
theme:
  name: readthedocs
  highlightjs: false  # it would be fetched from a CDN
hooks:
  - scripts/cli_reference.py
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
