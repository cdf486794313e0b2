# The example controller.
#
#   docker build -t belay-controller:dev .
#   docker build -t belay-controller:dev --target agents .   # with the fence agents
#
# --build-arg VERSION=v1.2.3 sets what --version prints.

FROM --platform=$BUILDPLATFORM golang:1.26 AS build
ARG TARGETOS TARGETARCH VERSION=dev
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/go/pkg/mod --mount=type=cache,target=/root/.cache/go-build \
    CGO_ENABLED=0 GOOS=$TARGETOS GOARCH=$TARGETARCH \
    go build -C examples -trimpath -ldflags "-X github.com/belay-k8s/belay/examples/internal/version.release=$VERSION" \
    -o /belay-controller ./cmd/belay-controller

FROM debian:bookworm-slim AS agents
RUN apt-get update && \
    apt-get install -y --no-install-recommends ca-certificates fence-agents ipmitool snmp tini && \
    rm -rf /var/lib/apt/lists/*
COPY --from=build /belay-controller /belay-controller
# The SNMP tools read their credentials from a file. This folder is in memory, and
# writable even under a read-only root.
ENV TMPDIR=/dev/shm
USER 65532:65532
# tini reaps the children of an agent that was killed.
ENTRYPOINT ["/usr/bin/tini", "--", "/belay-controller"]

FROM scratch
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /belay-controller /belay-controller
USER 65532:65532
ENTRYPOINT ["/belay-controller"]
