site_name: spikerig
site_dir: build/site
strict: true
use_directory_urls: false  # so that the site opens from a folder, with no server

theme:
  name: readthedocs
  highlightjs: false  # it would be fetched from another site, so Pygments colours the code instead
  navigation_depth: 3
extra_css: [style.css]

markdown_extensions:
  - pymdownx.highlight:
      noclasses: true
  - pymdownx.superfences
  - toc:
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}  # the anchors that GitHub makes

hooks: [docs/tools/outside_links.py]
exclude_docs: /tools/

# In strict mode, each of these warnings fails the build.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Start here: index.md
  - Tutorials:
      - Pictures to Lava: tutorials/pictures.md
      - Your own model: tutorials/own-model.md
      - Sound to a board: tutorials/sound.md
      - A closed loop: tutorials/closed-loop.md
  - Train:
      - Pictures: training.md
      - Recurrent networks: sequences.md
      - Sounds, events and signals: data.md
      - Fine-tuning: fine-tuning.md
      - Evolving: evolution.md
  - Import:
      - Torch models: torch.md
      - Checkpoints, NIR and ONNX: interchange.md
      - Quantising: quantising.md
  - Run and check:
      - Predicting: predict.md
      - Conformance: conformance.md
      - Notebooks: notebooks.md
      - Fit and energy: fit.md
      - Lava and Loihi: lava.md
      - Microcontrollers: boards.md
      - The serial link: serial.md
  - Cultures:
      - Gates and pools: mea.md
      - Rigs and safety: mea-rigs.md
      - The closed loop: mea-loop.md
      - Your own protocols: mea-protocols.md
      - Recordings: recordings.md
      - Reports: mea-report.md
  - Logic and features:
      - Spiking logic: logic.md
      - Features: features.md
  - Reference:
      - Commands: reference/commands.md
      - Python API: reference/python.md
      - Glossary: glossary.md
      - Papers: papers.md
      - Semantics: semantics.md
      - Backends: backends.md
      - Formats: formats.md
      - Performance: performance.md
      - Architecture: architecture.md
