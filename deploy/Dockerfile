# A broker in a container. From the root of a clone:
#
#   docker build -f deploy/Dockerfile -t floodmark .
#   docker run -d --name floodmark --stop-timeout 70 -v floodmark:/var/lib/floodmark \
#     -p 127.0.0.1:9092:9092 -p 127.0.0.1:9080:9080 \
#     -e FLOODMARK_ADVERTISED_LISTENERS=SASL_PLAINTEXT://127.0.0.1:9092 floodmark
#   docker exec -it floodmark floodmark users add admin --data-dir /var/lib/floodmark
#
# Clients log in as that user, with SASL_PLAINTEXT and SCRAM-SHA-512. Nothing is encrypted, so add
# TLS before you publish a port beyond loopback.
#
# Give settings as FLOODMARK_ variables, or mount a file at /etc/floodmark/server.properties.
# Replace the health check if you change http.listener or set http.tls. The volume must belong to
# user 10001, and must honour a sync, which Docker Desktop's virtual disk may not.
#
# Docker has not built or run this file. The tests run its command and its health check as plain
# processes.

FROM python:3.11-slim-bookworm AS build
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
WORKDIR /source
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY tools/compile.py tools/hatch_build.py tools/
COPY src src
ENV FLOODMARK_REQUIRE_COMPILED=1
RUN python -m venv /opt/floodmark \
    && /opt/floodmark/bin/pip install --no-cache-dir --constraint constraints.txt '.[zookeeper]'

# Only for compose.yaml: Debian's etcd, which is the one that the tests use.
FROM debian:bookworm-slim AS etcd
RUN apt-get update \
    && apt-get install -y --no-install-recommends etcd-server etcd-client \
    && rm -rf /var/lib/apt/lists/* \
    && install -d -o etcd -g etcd -m 0700 /data
USER etcd
VOLUME /data
CMD ["etcd"]

FROM python:3.11-slim-bookworm AS broker
RUN groupadd --gid 10001 floodmark \
    && useradd --uid 10001 --gid 10001 --no-create-home --shell /usr/sbin/nologin floodmark \
    && install -d -o floodmark -g floodmark -m 0700 /var/lib/floodmark
COPY --from=build /opt/floodmark /opt/floodmark
COPY deploy/container.properties /etc/floodmark/server.properties
ENV PATH=/opt/floodmark/bin:$PATH
USER 10001:10001
VOLUME /var/lib/floodmark
EXPOSE 9092 9080
HEALTHCHECK --interval=10s --timeout=5s --start-period=60s \
    CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1:9080'); c.request('GET', '/readyz'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["floodmark"]
CMD ["serve", "--data-dir", "/var/lib/floodmark", "--config", "/etc/floodmark/server.properties"]
