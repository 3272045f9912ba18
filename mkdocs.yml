site_name: Sandyard
site_description: Run untrusted code, and the agents that write it, in sandboxes.

strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

# So that links also work when site/index.html is opened as a file.
use_directory_urls: false

nav:
  - Home: index.md
  - Guides:
      - guides/first-sandbox.md
      - guides/analysing-data.md
      - guides/working-on-a-repository.md
      - guides/bringing-your-own-image.md
      - guides/grading-code.md
      - guides/agent-with-data.md
      - guides/local-models.md
      - guides/web-application.md
      - guides/running-a-server.md
      - guides/other-frameworks.md
      - guides/swapping-providers.md
      - guides/coming-from-e2b-or-modal.md
      - guides/troubleshooting.md
      - guides/writing-a-provider.md
  - Reference:
      - reference/sandboxes.md
      - reference/python.md
      - reference/environments.md
      - reference/mounts.md
      - reference/network.md
      - reference/agents.md
      - reference/backends.md
      - reference/adapters.md
      - reference/configuration.md
      - reference/command-line.md
      - reference/providers.md
      - reference/server.md
      - reference/e2b.md
      - reference/deploying.md
      - reference/compatibility.md
      - reference/security.md
      - reference/scaling.md
      - reference/grading.md
      - reference/performance.md
      - reference/api.md
      - reference/api-agents.md
      - reference/api-providers.md
  - Internals:
      - internals/architecture.md
      - internals/contributing.md

theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy]

extra_css: [site.css]

hooks: [scripts/docs/repository_links.py]

markdown_extensions:
  - toc:
      permalink: true
      # The same anchors as on GitHub, so that one link works in both places.
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } }
  - pymdownx.highlight
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [scripts/docs/blocking_methods.py, scripts/docs/file_methods.py]
            filters: ["!^_", "!^model_"]
            heading_level: 3
            line_length: 88
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
