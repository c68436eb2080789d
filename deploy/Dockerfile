# From the repository's root: docker build -f deploy/Dockerfile -t refrain .

FROM rust:1.95-slim-bookworm AS build
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/src/target \
    cargo build --release --locked --bin refrain \
    && install -D target/release/refrain /out/refrain \
    && mkdir /out/data

# This base image has glibc and the root certificates, but no shell.
FROM gcr.io/distroless/cc-debian12:nonroot
COPY --from=build /out/refrain /usr/local/bin/refrain
# A new volume inherits its owner from this directory.
COPY --from=build --chown=65532:65532 /out/data /data
USER 65532:65532
ENV REFRAIN_LISTEN=0.0.0.0:8484 \
    REFRAIN_ADMIN_LISTEN=0.0.0.0:8485 \
    REFRAIN_DATA_DIR=/data
VOLUME /data
EXPOSE 8484 8485
ENTRYPOINT ["/usr/local/bin/refrain"]
CMD ["serve"]
