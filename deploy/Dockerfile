# From the repository's root: docker build --file deploy/Dockerfile --tag frostline .
FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/source/target \
    cargo build --locked --release --bin frostline && cp target/release/frostline /frostline

FROM debian:bookworm-slim
# Only a file's owner can be sure to hard-link it, and 1000 is the broker in apache/kafka.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 1000 --user-group --create-home --home-dir /var/lib/frostline frostline
COPY --from=build /frostline /usr/local/bin/frostline
USER 1000:1000
WORKDIR /var/lib/frostline
ENTRYPOINT ["frostline"]
CMD ["--help"]
