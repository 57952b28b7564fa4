# Three brokers and an etcd on one machine, for development: nothing is encrypted or authenticated.
#
#   docker compose -f deploy/compose.yaml up --build --wait
#
# Clients on this machine use 127.0.0.1:9092, and those in the Compose network broker-1:29092.

x-confined: &confined
  restart: unless-stopped
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-broker: &broker
  <<: *confined
  build: {context: .., dockerfile: deploy/Dockerfile, target: broker}
  depends_on:
    etcd: {condition: service_healthy}
  # The broker gives up on a clean stop by itself after 60 s.
  stop_grace_period: 70s

x-settings: &settings
  FLOODMARK_METADATA_STORE: etcd://etcd:2379
  FLOODMARK_LISTENERS: INTERNAL://0.0.0.0:29092,EXTERNAL://0.0.0.0:9092
  FLOODMARK_LISTENER_SECURITY_PROTOCOL_MAP: INTERNAL:PLAINTEXT,EXTERNAL:PLAINTEXT
  FLOODMARK_INTER_BROKER_LISTENER_NAME: INTERNAL

services:
  etcd:
    <<: *confined
    build: {context: .., dockerfile: deploy/Dockerfile, target: etcd}
    environment:
      ETCD_NAME: etcd
      ETCD_DATA_DIR: /data/etcd
      ETCD_LISTEN_CLIENT_URLS: http://0.0.0.0:2379
      ETCD_ADVERTISE_CLIENT_URLS: http://etcd:2379
      ETCD_LISTEN_PEER_URLS: http://127.0.0.1:2380
      ETCD_INITIAL_ADVERTISE_PEER_URLS: http://127.0.0.1:2380
      ETCD_INITIAL_CLUSTER: etcd=http://127.0.0.1:2380
      ETCD_AUTO_COMPACTION_MODE: periodic
      ETCD_AUTO_COMPACTION_RETENTION: 1h
      # Without it, etcd 3.4 refuses to start on Arm. It is ignored elsewhere.
      ETCD_UNSUPPORTED_ARCH: arm64
    healthcheck:
      test: [CMD, etcdctl, "--endpoints=127.0.0.1:2379", endpoint, health]
      interval: 5s
      retries: 12
    volumes: ["etcd:/data"]

  broker-1:
    <<: *broker
    environment:
      <<: *settings
      FLOODMARK_NODE_ID: "1"
      FLOODMARK_ADVERTISED_LISTENERS: INTERNAL://broker-1:29092,EXTERNAL://127.0.0.1:9092
    ports: ["127.0.0.1:9092:9092", "127.0.0.1:9080:9080"]
    volumes: ["broker-1:/var/lib/floodmark"]

  broker-2:
    <<: *broker
    environment:
      <<: *settings
      FLOODMARK_NODE_ID: "2"
      FLOODMARK_ADVERTISED_LISTENERS: INTERNAL://broker-2:29092,EXTERNAL://127.0.0.1:9093
    ports: ["127.0.0.1:9093:9092", "127.0.0.1:9081:9080"]
    volumes: ["broker-2:/var/lib/floodmark"]

  broker-3:
    <<: *broker
    environment:
      <<: *settings
      FLOODMARK_NODE_ID: "3"
      FLOODMARK_ADVERTISED_LISTENERS: INTERNAL://broker-3:29092,EXTERNAL://127.0.0.1:9094
    ports: ["127.0.0.1:9094:9092", "127.0.0.1:9082:9080"]
    volumes: ["broker-3:/var/lib/floodmark"]

volumes:
  etcd: {}
  broker-1: {}
  broker-2: {}
  broker-3: {}
