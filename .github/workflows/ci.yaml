name: ci
on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:
    inputs:
      kubernetes:
        description: A version of Kubernetes that conda-forge has, such as 1.36
        type: string
permissions:
  contents: read
concurrency:
  group: ci-${{ github.ref }}-${{ inputs.kubernetes }}
  cancel-in-progress: true
jobs:
  check:
    name: ${{ matrix.name }}
    strategy:
      fail-fast: false
      matrix:
        include:
          - {name: check, targets: lint test}
          - {name: system, targets: test-system}
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        # The test of upgrades builds the last release from its commit.
        with: {fetch-depth: 0}
      # The tests fetch Debian's packages. The test node needs root, cgroups of its own, and a
      # folder that is not on the container's overlay.
      - name: Run .ci/run on Debian
        env:
          GPUSLICE_KUBERNETES: ${{ inputs.kubernetes }}
        run: |
          docker run --rm --privileged --init --cgroupns private \
            --volume "$PWD:/source:ro" --volume /var/tmp --env TMPDIR=/var/tmp \
            --env XDG_CACHE_HOME=/var/tmp/cache --env GPUSLICE_KUBERNETES debian:bookworm sh -ec '
              apt-get update
              apt-get install -y --no-install-recommends \
                ca-certificates gcc git libc6-dev make perl python3-dev python3-venv
              git config --global safe.directory "*"
              git clone /source /gpuslice
              /gpuslice/.ci/run ${{ matrix.targets }}'
