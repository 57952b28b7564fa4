# From the root of a clone: docker build -f deploy/Dockerfile -t floodmark .

FROM python:3.11-slim-bookworm AS build
WORKDIR /source
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY src src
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
