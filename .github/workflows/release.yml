# Builds wheels and an sdist, and attaches them to a release for each version tag.
name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheels:
    name: ${{ matrix.os }} ${{ matrix.build }}
    runs-on: ${{ matrix.os }}
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-24.04, build: manylinux_x86_64 }
          - { os: ubuntu-24.04, build: musllinux_x86_64 }
          - { os: ubuntu-24.04-arm, build: manylinux_aarch64 }
          - { os: ubuntu-24.04-arm, build: musllinux_aarch64 }
          - { os: macos-15, build: macosx_arm64 }
          - { os: macos-15-intel, build: macosx_x86_64 }
          - { os: windows-2025, build: win_amd64 }
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: pypa/cibuildwheel@v3.2.1
        env:
          # One wheel for each interpreter, since the stable ABI makes every call slower.
          CIBW_BUILD: cp3{10,11,12,13,14,14t}-${{ matrix.build }}
          CIBW_BEFORE_ALL_LINUX: curl --proto '=https' -sSf https://sh.rustup.rs | sh -s -- -y --profile minimal
          CIBW_ENVIRONMENT_LINUX: PATH=$HOME/.cargo/bin:$PATH
          CIBW_ENVIRONMENT_MACOS: MACOSX_DEPLOYMENT_TARGET=11.0
          CIBW_TEST_REQUIRES: pytest pytest-timeout redis
          CIBW_TEST_COMMAND: >-
            pytest -q -k "not redis and not valkey and not cluster" {project}/tests/limiter/test_rates.py {project}/tests/limiter/test_limiter.py
            {project}/tests/stores/test_conformance.py {project}/tests/stores/test_local_stores.py
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.build }}
          path: wheelhouse/*.whl

  sdist:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: pipx run build --outdir dist # This also builds a wheel from the sdist, as a check.
      - uses: actions/upload-artifact@v4
        with:
          name: sdist
          path: dist/*.tar.gz

  release:
    if: github.ref_type == 'tag'
    needs: [wheels, sdist]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          path: dist
          merge-multiple: true
      - run: gh release create "$GITHUB_REF_NAME" dist/* --repo "$GITHUB_REPOSITORY" --generate-notes
        env:
          GH_TOKEN: ${{ github.token }}
