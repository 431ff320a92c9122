# This workflow has been linted with actionlint, but has never run.
name: ci

on:
  pull_request:
  push:
    branches: [main]
    tags: ["v*"]

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    # The tests need Debian 12, and run a kubelet and systemd in namespaces of their own.
    container:
      image: debian:12
      options: --privileged --init --volume /tmp
    steps:
      - run: apt-get update && apt-get install -y bzip2 ca-certificates curl git python3
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # the compatibility tests install earlier releases from git
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: git config --global --add safe.directory '*' && .ci/run

  release:
    if: github.ref_type == 'tag'
    needs: test
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    permissions:
      contents: write
      packages: write
      id-token: write # cosign signs with the workflow's own identity
    env:
      GH_TOKEN: ${{ github.token }}
    steps:
      - uses: actions/checkout@v4
      - uses: docker/setup-qemu-action@v3
      - uses: azure/setup-helm@v4
      - uses: anchore/sbom-action/download-syft@v0
      - uses: sigstore/cosign-installer@v3
      - uses: docker/login-action@v3
        with:
          registry: ghcr.io
          username: ${{ github.actor }}
          password: ${{ github.token }}
      - name: Check that the tag is the version
        run: grep -qxF "__version__ = \"${GITHUB_REF_NAME#v}\"" mps_agent/__init__.py
      - name: Build and publish
        run: |
          export REGISTRY="ghcr.io/${GITHUB_REPOSITORY,,}"
          echo "REGISTRY=$REGISTRY" >>"$GITHUB_ENV"
          make release PLATFORMS=linux/amd64,linux/arm64
          make publish
      - name: Sign the image, the chart and the checksums
        run: |
          for name in mps-agent charts/mps-agent; do
            digest=$(skopeo inspect --raw "docker://$REGISTRY/$name:${GITHUB_REF_NAME#v}" | sha256sum)
            cosign sign --yes "$REGISTRY/$name@sha256:${digest%% *}"
          done
          cosign sign-blob --yes --bundle dist/SHA256SUMS.sigstore.json dist/SHA256SUMS
      - run: gh release create "$GITHUB_REF_NAME" --generate-notes dist/*
