site_name: voxloom
theme: readthedocs
validation:
  anchors: warn
  omitted_files: warn
markdown_extensions: [tables, fenced_code]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            heading_level: 3
            members_order: source
            filters: ["!^_"]
            docstring_options: { warn_missing_types: false, warn_unknown_params: false }
nav:
  - index.md
  - tutorial.md
  - conventions.md
  - Operators: [sparse.md, csr.md, voxels.md, segments.md, neighbors.md, boxes.md]
  - Networks: [networks.md, export.md]
  - Aligning scans: [registration.md, merging.md]
  - Files and commands: [files.md, commands.md, segmentation.md, model-file.md]
  - Migrating:
      - migrating/index.md
      - migrating/spconv.md
      - migrating/minkowski.md
      - migrating/openpcdet.md
      - migrating/mmdetection3d.md
      - migrating/pointcept.md
      - migrating/open3d.md
      - migrating/open3d-models.md
      - migrating/open3d-search.md
      - migrating/open3d-voxels.md
      - migrating/open3d-registration.md
      - migrating/mmcv.md
      - migrating/paddle.md
  - frameworks.md
  - devices.md
  - performance.md
  - api.md
  - architecture.md
  - extending.md
