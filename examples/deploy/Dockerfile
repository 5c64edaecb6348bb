# An image that holds a manifest's bundles and no compiler. Its build needs no GPU.
#
#   ./dev package dist
#   docker build -f examples/deploy/Dockerfile .
FROM python:3.12-slim AS build
COPY dist/megaaot-*.whl /wheels/
RUN pip install --no-cache-dir "$(echo /wheels/*.whl)[cuda13]" cuda-toolkit==13.0.2
COPY examples/regression /source
RUN megaaot build /source/regression.yaml --shared /bundles --lock /regression.lock

# Start from your trainer's image instead.
FROM python:3.12-slim
COPY dist/megaaot-*.whl /wheels/
RUN pip install --no-cache-dir /wheels/*.whl
COPY --from=build /bundles /bundles
COPY --from=build /regression.lock /regression.lock
ENV MEGAAOT_SHARED=/bundles
RUN megaaot fetch /regression.lock --cache /tmp/check && rm -r /tmp/check
