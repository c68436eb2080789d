# refrain, Prometheus and Grafana, for one machine. See docs/deployment.md.
name: refrain

x-hardened: &hardened
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  refrain:
    <<: *hardened
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    environment:
      # The password for the admin pages and API. The image has no shell to read a generated one with.
      REFRAIN_ADMIN_TOKEN: ${REFRAIN_ADMIN_TOKEN:?choose a password for the admin pages}
      REFRAIN_DRAIN_TIMEOUT: 120s
      # These variables are passed from the shell if they are set there.
      REFRAIN_MODE:
      REFRAIN_PROFILE:
      REFRAIN_UPSTREAM:
    stop_grace_period: 135s
    read_only: true
    tmpfs: [/tmp]
    extra_hosts: ["host.docker.internal:host-gateway"]
    ports: ["127.0.0.1:8484:8484", "127.0.0.1:8485:8485"]
    volumes: ["sessions:/data"]

  prometheus:
    <<: *hardened
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["./prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]

  grafana:
    <<: *hardened
    image: grafana/grafana:12.0.2
    environment:
      # Anyone who can reach the port can view the dashboard. Grafana has no user account, and so no default password.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/refrain.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro

volumes:
  sessions:
  prometheus:
