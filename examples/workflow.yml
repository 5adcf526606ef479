# A GitHub Actions workflow for your own repository: copy it to .github/workflows/conform.yml.
# It expects models/net.snn and models/inputs.npy, and a requirements.txt that has spikerig's git URL.
name: conform
on: [push, pull_request]

jobs:
  conform:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
      - run: pip install -r requirements.txt
      - run: spikerig doctor --setup lava
      - run: >
          spikerig conform models/net.snn --input models/inputs.npy --against lava,brian2,nest
          --junit conformance.xml --report conformance.html
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: conformance
          path: conformance.*
