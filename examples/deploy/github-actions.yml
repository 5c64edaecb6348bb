# Builds, signs and publishes a manifest's bundles, on a runner that mounts the shared cache.
name: bundles
on:
  push:
    branches: [main]
jobs:
  build:
    runs-on: [self-hosted, linux]
    env:
      MEGAAOT_SHARED: /projects/megaaot
    steps:
      - uses: actions/checkout@v4
      - name: Install
        env:
          WHEEL: ${{ vars.MEGAAOT_WHEEL }} # its path
        # The release of CUDA is in every key, so it is pinned.
        run: |
          python3 -m venv "$RUNNER_TEMP/venv"
          "$RUNNER_TEMP/venv/bin/pip" install "${WHEEL}[cuda13]" cuda-toolkit==13.0.2
      - name: Build
        env:
          KEY: ${{ secrets.MEGAAOT_SECRET_KEY }}
        run: |
          (umask 077 && printenv KEY >"$RUNNER_TEMP/ci.key")
          "$RUNNER_TEMP/venv/bin/megaaot" build regression.yaml --sign "$RUNNER_TEMP/ci.key"
      - uses: actions/upload-artifact@v4
        with:
          name: lock
          path: regression.lock
