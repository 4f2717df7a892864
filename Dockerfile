ARG BUILD_IMAGE=rust:1.95-bookworm
ARG RUNTIME_IMAGE=debian:bookworm-slim

FROM ${BUILD_IMAGE} AS build
WORKDIR /src
COPY . .
RUN cargo build --locked --release

FROM ${RUNTIME_IMAGE}
# curl is for health checks.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates curl \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --no-create-home leat \
    && install --directory --owner leat --mode 700 /var/lib/leat
COPY --from=build /src/target/release/leat /usr/local/bin/leat
USER 10001
WORKDIR /var/lib/leat
# The API stays on the container's loopback; reach it with `exec CONTAINER leat get all`.
ENV LEAT_DATA_DIR=/var/lib/leat/data LEAT_LISTEN=0.0.0.0:8080 LEAT_ADMIN_LISTEN=0.0.0.0:8081
EXPOSE 8080 8081
ENTRYPOINT ["leat"]
CMD ["serve"]
